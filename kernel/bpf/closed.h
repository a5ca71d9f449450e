/* SPDX-License-Identifier: GPL-2.0-only */
/* Which numbers belong to a connection, and the memory of those that have closed. */
#pragma once

#include "announce.h"
#include "handshake.h"

#define MAX_CLOSED 65536
#define JUST_CLOSED_NS (3 * NS_PER_S)
#define CLIENT_TIME_WAIT_NS (64 * NS_PER_S)
#define MAX_PAST (1U << 30)

/* Both ends are included. */
struct span {
	__u32 oldest, newest;
};

struct numbers {
	struct span acks; /* that the socket could receive */
	struct span seqs; /* that the client has used, or may use now */
	__u32 first_ack; /* at most MAX_PAST back */
};

struct closed {
	__u64 when;
	struct numbers numbers;
	__u32 orderly; /* both FINs are acknowledged */
};

/* Segments are still in flight when a socket goes. They are ours, and no strays. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, MAX_CLOSED);
	__type(key, struct flow);
	__type(value, struct closed);
} just_closed SEC(".maps");

static __always_inline bool holds(struct span span, __u32 number)
{
	return number - span.oldest <= span.newest - span.oldest;
}

static __always_inline bool is_acceptable(const struct segment *seg, const struct numbers *numbers)
{
	return !has_ack_number(seg) || holds(numbers->acks, seg->ack);
}

/*
 * A segment that a whole window of later ones has overtaken must draw no reset. Its ACK number alone
 * would be too weak a test: the past of a long connection covers much of the sequence space.
 */
static __always_inline bool is_from_past(const struct segment *seg, const struct numbers *numbers)
{
	return has_ack_number(seg) && holds(numbers->seqs, seg->seq) &&
	       holds((struct span){ numbers->first_ack, numbers->acks.newest }, seg->ack);
}

static __always_inline bool fits(const struct segment *seg, const struct numbers *numbers)
{
	return is_acceptable(seg, numbers) || is_from_past(seg, numbers);
}

static __always_inline __u32 at_most(__u64 number, __u32 limit)
{
	return number < limit ? number : limit;
}

/*
 * RFC 5961's test, but up to write_seq: we hold no lock, and on a short path the ACK is back before
 * the sender has advanced snd_nxt.
 */
static __always_inline void read_numbers(struct tcp_sock *tcp, struct numbers *numbers)
{
	__u32 unacked_from = tcp->snd_una, expected = tcp->rcv_nxt;
	__u64 acked = tcp->bytes_acked;

	numbers->acks.oldest = unacked_from - at_most(acked, tcp->max_window);
	numbers->acks.newest = tcp->write_seq;
	numbers->first_ack = unacked_from - at_most(acked, MAX_PAST);
	numbers->seqs.oldest = expected - at_most(tcp->bytes_received, MAX_PAST);
	numbers->seqs.newest = expected + tcp->rcv_wnd;
}

/* False for a socket that is neither a connection nor in TIME_WAIT. */
static __always_inline bool read_socket(struct bpf_sock *sk, struct numbers *numbers)
{
	struct tcp_sock *tcp = bpf_skc_to_tcp_sock(sk);
	struct sock_common *waiting;
	__u32 sent, expected;

	if (tcp) {
		read_numbers(tcp, numbers);
		return true;
	}
	if (sk->state != BPF_TCP_TIME_WAIT)
		return false;
	waiting = kernel_cast(struct sock_common, sk); /* the helper for this refuses MPTCP's */
	sent = waiting->skc_tw_snd_nxt;
	expected = waiting->skc_tw_rcv_nxt;
	*numbers = (struct numbers){
		{ sent - MAX_UNSCALED_WINDOW, sent }, { expected - 1, expected }, sent - MAX_PAST
	};
	return true;
}

/* The same kind of socket also stands in for one that still waits for the client's FIN. */
static __always_inline bool has_closed_in_order(struct bpf_sock *sk)
{
	return sk->state == BPF_TCP_TIME_WAIT &&
	       kernel_cast(struct inet_timewait_sock, sk)->tw_substate == BPF_TCP_TIME_WAIT;
}

static __noinline void remember_closed(const struct flow *flow, const struct numbers *numbers,
				       bool orderly)
{
	struct closed closed = { bpf_ktime_get_ns(), *numbers, orderly };

	bpf_map_update_elem(&just_closed, flow, &closed, BPF_ANY);
	/* Or a duplicate of the final ACK would make the connection a second time. */
	bpf_map_delete_elem(&handshakes, flow);
	note_closing(flow);
}

enum kinship { UNRELATED, SAME_PORTS, IN_FLIGHT, STRAGGLER };

/*
 * After an orderly close the client waits for nothing, so no late segment needs a reset. One comes
 * whenever a second node, which a retransmitted SYN reached, repeats its SYN-ACK.
 */
static __noinline enum kinship kinship_with_closed(const struct segment *seg)
{
	struct closed *closed = bpf_map_lookup_elem(&just_closed, &seg->flow);
	bool recent;

	if (!closed)
		return UNRELATED;
	recent = !is_older(closed->when, JUST_CLOSED_NS);
	if (recent && is_acceptable(seg, &closed->numbers))
		return IN_FLIGHT;
	if (!closed->orderly)
		return recent && is_from_past(seg, &closed->numbers) ? IN_FLIGHT : SAME_PORTS;
	return !is_older(closed->when, CLIENT_TIME_WAIT_NS) && is_from_past(seg, &closed->numbers) ?
		       STRAGGLER :
		       SAME_PORTS;
}

/* A reset on its way out is the server's abort if the connection's own socket sends it. */
static __noinline void note_abort(struct __sk_buff *skb, const struct segment *reset)
{
	struct tcp_sock *tcp = sender_of(skb);
	struct numbers numbers;

	if (!tcp || ((struct sock_common *)tcp)->skc_dport != reset->flow.client_port)
		return;
	read_numbers(tcp, &numbers);
	remember_closed(&reset->flow, &numbers, false);
}

/*
 * Whether a reset answers a segment that the last ACK of an orderly close has overtaken, as is
 * common when some go through the tunnel.
 */
static __always_inline bool answers_straggler(const struct segment *reset)
{
	struct closed *closed = bpf_map_lookup_elem(&just_closed, &reset->flow);

	return closed && closed->orderly && !is_older(closed->when, JUST_CLOSED_NS) &&
	       !(reset->flags & TCP_ACK) && holds(closed->numbers.acks, reset->seq);
}
