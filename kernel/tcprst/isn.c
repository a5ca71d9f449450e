// SPDX-License-Identifier: GPL-2.0-only
/*
 * A service's SYN-ACK on its way out: clamp its MSS, and move its ISN into the start window, in the
 * packet and in the socket behind it. Connection tracking comes later, and sees only the result.
 *
 * Rejected: a kretprobe on the function that makes ISNs. Its name has changed between kernels, and
 * cookies and the reuse of a port in TIME_WAIT do not pass through it.
 */
#include "tcprst.h"

#define OPTION_AO 29

/* Two copies of a SYN, on two CPUs, can draw their answers at once. */
#define FIRST_ANSWER_US USEC_PER_MSEC

/* Returns false for a segment that is signed, and so must not be changed. */
static bool find_mss(struct tcphdr *th, __be16 **mss)
{
	u8 *at = (u8 *)(th + 1), *end = (u8 *)th + th->doff * 4;

	while (at + 2 <= end && at[0] != TCPOPT_EOL) {
		if (at[0] == TCPOPT_NOP) {
			at++;
			continue;
		}
		if (at[0] == TCPOPT_MD5SIG || at[0] == OPTION_AO)
			return false;
		if (at[1] < 2 || at + at[1] > end)
			break;
		if (at[0] == TCPOPT_MSS && at[1] == TCPOLEN_MSS && IS_ALIGNED(at - (u8 *)th, 2))
			*mss = (__be16 *)(at + 2);
		at += at[1];
	}
	return true;
}

static void clamp_mss(struct tcprst_node *node, struct sk_buff *skb, struct tcphdr *th,
		      __be16 *mss, u8 family)
{
	const struct tcprst_config *config = &tcprst_cluster(node)->config;
	u16 most = family == 4 ? config->mss_ipv4 : config->mss_ipv6;

	if (!mss || ntohs(*mss) <= most || tcprst_observes(node))
		return;
	inet_proto_csum_replace2(&th->check, skb, *mss, htons(most), false);
	*mss = htons(most);
	tcprst_count(node, TCPRST_MSS_CLAMPED);
}

/* For a SYN-ACK that NAT has rewritten. Its sender's numbers are out of our reach. */
unsigned int tcprst_clamp_translated(struct tcprst_node *node, struct sk_buff *skb,
				     const struct tcprst_segment *synack)
{
	__be16 *mss = NULL;
	struct tcphdr *th;

	if (!skb_ensure_writable(skb, synack->l4 + synack->header_length)) {
		th = (struct tcphdr *)(skb->data + synack->l4);
		if (find_mss(th, &mss))
			clamp_mss(node, skb, th, mss, synack->flow.family);
	}
	return tcprst_deliver(node, TCPRST_UNHOMED_TRANSLATED);
}

/* For a socket that has sent nothing, and that nobody else can use yet. */
void tcprst_set_isn(struct sock *sk, u32 isn)
{
	struct tcp_sock *tp = tcp_sk(sk);

	tp->snd_sml = isn + 1;
	tp->snd_up = isn + 1;
	tp->pushed_seq = isn + 1;
	WRITE_ONCE(tp->snd_una, isn + 1);
	WRITE_ONCE(tp->snd_nxt, isn + 1);
	WRITE_ONCE(tp->write_seq, isn + 1);
}

/* CUBIC, DCTCP and others keep the sequence number at which their first round ends. */
static void restart_congestion_control(struct sock *sk)
{
	struct inet_connection_sock *icsk = inet_csk(sk);
	const struct tcp_congestion_ops *ops = icsk->icsk_ca_ops;

	if (!icsk->icsk_ca_initialized || !ops->init)
		return;
	if (ops->release)
		ops->release(sk);
	memset(icsk->icsk_ca_priv, 0, sizeof(icsk->icsk_ca_priv));
	ops->init(sk);
}

static bool is_homing(const struct tcprst_node *node)
{
	return !(READ_ONCE(node->flags) & TCPRST_F_NO_HOMING);
}

/* Each of the next three returns the ISN to send. */
static u32 home_request(struct tcprst_node *node, const struct sk_buff *skb,
			struct tcp_request_sock *request)
{
	u32 isn = READ_ONCE(request->snt_isn), homed = tcprst_fold(tcprst_cluster(node), isn);

	/* The client may have seen the first answer, or a Fast Open socket may hold the number. */
	if (tcp_skb_timestamp_us(skb) - request->snt_synack >= FIRST_ANSWER_US ||
	    request->tfo_listener || !is_homing(node)) {
		if (isn != homed)
			tcprst_count(node, TCPRST_UNHOMED_SYN_UNSEEN);
		return isn;
	}
	WRITE_ONCE(request->snt_isn, homed);
	tcprst_count(node, TCPRST_HOMED);
	return homed;
}

/* Our caller has made the socket, holds its lock, and has yet to put it in the accept queue. */
static u32 home_fast_open(struct tcprst_node *node, struct sock *sk, struct request_sock *request)
{
	u32 isn = tcp_rsk(request)->snt_isn;

	if (READ_ONCE(request->sk) || !is_homing(node)) {
		tcprst_count(node, TCPRST_UNHOMED_SYN_UNSEEN);
		return isn;
	}
	isn = tcprst_fold(tcprst_cluster(node), isn);
	tcp_rsk(request)->snt_isn = isn;
	tcprst_set_isn(sk, isn);
	restart_congestion_control(sk);
	tcprst_count(node, TCPRST_HOMED);
	return isn;
}

static u32 home_cookie(struct tcprst_node *node, const struct tcprst_segment *synack)
{
	int mss = tcprst_kernel_cookie_mss(&synack->flow, synack->ack, synack->seq + 1);

	if (!mss || !is_homing(node))
		return synack->seq;
	/* The last connection on these ports began in the same window, and could claim the ACK. */
	tcprst_closed_forget(node, &synack->flow);
	tcprst_count(node, TCPRST_HOMED_COOKIE);
	return tcprst_cookie_issue(node, synack, mss);
}

unsigned int tcprst_home(struct tcprst_node *node, struct sk_buff *skb,
			 const struct tcprst_segment *synack)
{
	struct request_sock *fast_open = NULL;
	struct sock *sk = skb->sk;
	__be16 *mss = NULL;
	struct tcphdr *th;
	u32 isn;

	/* Only a cookie and a SYN proxy's SYN-ACK have no socket, and the proxy's window is shut. */
	if (!sk && !synack->window) {
		WRITE_ONCE(node->has_met_relay, true);
		return tcprst_deliver(node, TCPRST_UNHOMED_TRANSLATED);
	}
	if (tcprst_observes(node))
		return NF_ACCEPT;
	if (sk && sk_fullsock(sk) && sk_is_tcp(sk))
		fast_open = rcu_dereference(tcp_sk(sk)->fastopen_rsk);
	if (sk && !fast_open && sk->sk_state != TCP_NEW_SYN_RECV)
		return NF_ACCEPT;
	/* Dropped, since sent as it is it could disagree with its retransmission. */
	if (skb_ensure_writable(skb, synack->l4 + synack->header_length))
		return tcprst_drop(node, TCPRST_DROPPED_KERNEL_ERROR);
	th = (struct tcphdr *)(skb->data + synack->l4);
	if (!find_mss(th, &mss))
		return tcprst_deliver(node, TCPRST_UNHOMED_SIGNED);
	clamp_mss(node, skb, th, mss, synack->flow.family);

	if (fast_open)
		isn = home_fast_open(node, sk, fast_open);
	else if (sk)
		isn = home_request(node, skb, tcp_rsk(inet_reqsk(sk)));
	else
		isn = home_cookie(node, synack);
	tcprst_replace(skb, synack, offsetof(struct tcphdr, seq), isn);
	return NF_ACCEPT;
}
