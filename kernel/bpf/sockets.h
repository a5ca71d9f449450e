/* SPDX-License-Identifier: GPL-2.0-only */
/* Finding the kernel's sockets, and making one. */
#pragma once

#include "packet.h"

/* Whatever the stack would find for this flow, a listener too. The caller releases it. */
static __noinline struct bpf_sock *find_socket(struct __sk_buff *skb, const struct flow *flow)
{
	struct bpf_sock_tuple tuple;
	__u32 size = fill_tuple(&tuple, flow);

	return bpf_skc_lookup_tcp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
}

/* The listener behind whatever socket the flow has: no connection comes from port 0. */
static __noinline struct bpf_sock *find_listener(struct __sk_buff *skb, const struct flow *flow)
{
	struct flow nobody = *flow;
	struct bpf_sock *sk;

	nobody.client_port = 0;
	sk = find_socket(skb, &nobody);
	if (sk && sk->state != BPF_TCP_LISTEN) {
		bpf_sk_release(sk);
		return NULL;
	}
	return sk;
}

/* The connection that sends this packet, even if it is unhashed already. */
static __always_inline struct tcp_sock *sender_of(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;

	return sk && (sk = bpf_sk_fullsock(sk)) ? bpf_skc_to_tcp_sock(sk) : NULL;
}

/* A plain number, which unlike a pointer that the verifier follows can be hashed. */
static __always_inline struct sock *listener_address(struct tcp_request_sock *request)
{
	return BPF_CORE_READ(request, req.req.__req_common.skc_listener);
}

static __always_inline bool is_mptcp(struct tcp_sock *listener)
{
	return bpf_core_field_exists(listener->is_mptcp) && listener->is_mptcp;
}

/*
 * Has the stack treat this ACK as it treats a valid SYN cookie: it makes a socket with these
 * options whose ISNs are one less than the segment's numbers.
 */
static __always_inline int assign_new_socket(struct __sk_buff *skb, struct bpf_sock *listener,
					     struct bpf_tcp_req_attrs *attrs)
{
	struct tcp_sock *tcp = bpf_skc_to_tcp_sock(listener);

	return tcp ? bpf_sk_assign_tcp_reqsk(skb, (struct sock *)tcp, attrs, sizeof(*attrs)) : -1;
}
