/* SPDX-License-Identifier: GPL-2.0-only */
/* Line 2 of the decision: does a segment fit a connection of this node? */
#pragma once

#include "cookie.h"
#include "handshake.h"
#include "relayed.h"

#define MAX_CLOSED 65536
#define JUST_CLOSED_NS (3 * NS_PER_S)
#define SERVER_HAS_CLOSED (1 << BPF_TCP_FIN_WAIT1 | 1 << BPF_TCP_FIN_WAIT2 | 1 << BPF_TCP_TIME_WAIT)

/* The ACK numbers that a socket could receive, both ends included. */
struct ack_window {
	__u32 oldest, newest;
};

struct closed {
	__u64 when;
	struct ack_window window;
	__u64 orderly; /* both FINs are acknowledged */
};

/* Segments are still in flight when a socket goes. They are ours, and no strays. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, MAX_CLOSED);
	__type(key, struct flow);
	__type(value, struct closed);
} just_closed SEC(".maps");

static __always_inline bool holds(struct ack_window window, __u32 number)
{
	return number - window.oldest <= window.newest - window.oldest;
}

static __always_inline bool fits(const struct segment *seg, struct ack_window window)
{
	return !has_ack_number(seg) || holds(window, seg->ack);
}

static __always_inline struct closed *find_closed(const struct flow *flow)
{
	struct closed *closed = bpf_map_lookup_elem(&just_closed, flow);

	return closed && !is_older(closed->when, JUST_CLOSED_NS) ? closed : NULL;
}

/*
 * RFC 5961's test, but up to write_seq: we hold no lock, and on a short path the ACK is back before
 * the sender has advanced snd_nxt.
 */
static __always_inline struct ack_window window_of(struct tcp_sock *tcp)
{
	__u64 acked = tcp->bytes_acked;
	__u32 behind = tcp->max_window;

	if (acked < behind)
		behind = acked;
	return (struct ack_window){ tcp->snd_una - behind, tcp->write_seq };
}

static __noinline void remember_closed(const struct flow *flow, __u32 oldest, __u32 newest,
				       bool orderly)
{
	struct closed closed = { bpf_ktime_get_ns(), { oldest, newest }, orderly };

	bpf_map_update_elem(&just_closed, flow, &closed, BPF_ANY);
	/* Or a duplicate of the final ACK would make the connection a second time. */
	bpf_map_delete_elem(&handshakes, flow);
}

/* A reset on its way out is the server's abort if the connection's own socket sends it. */
static __always_inline void note_abort(struct __sk_buff *skb, const struct segment *reset)
{
	struct tcp_sock *tcp = sender_of(skb);
	struct ack_window window;

	if (!tcp || ((struct sock_common *)tcp)->skc_dport != reset->flow.client_port)
		return;
	window = window_of(tcp);
	remember_closed(&reset->flow, window.oldest, window.newest, false);
}

static __noinline int meet_connection(const struct segment *seg, struct bpf_sock *sk)
{
	struct sock_common *waiting;
	struct ack_window window;
	struct tcp_sock *tcp;
	__u32 state = sk->state;

	if ((tcp = bpf_skc_to_tcp_sock(sk))) {
		window = window_of(tcp);
	} else if ((waiting = (void *)bpf_skc_to_tcp_timewait_sock(sk))) {
		window.newest = waiting->skc_tw_snd_nxt;
		window.oldest = window.newest - MAX_UNSCALED_WINDOW;
	} else {
		return deliver(DELIVERED_LOCAL);
	}
	if (!fits(seg, window))
		return GO_ON;

	/* The segments that can end a socket: a reset, the last ACK, and data that nobody reads. */
	if (seg->flags & TCP_RST)
		remember_closed(&seg->flow, window.oldest, window.newest, false);
	else if (state == BPF_TCP_LAST_ACK && seg->ack == window.newest)
		remember_closed(&seg->flow, window.oldest, window.newest, true);
	else if (1 << state & SERVER_HAS_CLOSED && payload_length(seg))
		remember_closed(&seg->flow, window.oldest, window.newest, false);
	return deliver(DELIVERED_LOCAL);
}

static __noinline int meet_closed(const struct segment *seg)
{
	struct closed *closed = find_closed(&seg->flow);

	return closed && fits(seg, closed->window) ? deliver(DELIVERED_JUST_CLOSED) : GO_ON;
}

/*
 * Whether a reset answers a segment that the last ACK of an orderly close has overtaken, as is
 * common when some go through the tunnel. The client waits for nothing, and needs no reset.
 */
static __always_inline bool answers_straggler(const struct segment *reset)
{
	struct closed *closed = find_closed(&reset->flow);

	return closed && closed->orderly && !(reset->flags & TCP_ACK) &&
	       holds(closed->window, reset->seq);
}

static __always_inline int meet_socket(struct __sk_buff *skb, const struct segment *seg,
				       struct bpf_sock *sk)
{
	int verdict;

	if (sk->state == BPF_TCP_NEW_SYN_RECV)
		return has_ack_number(seg) ? meet_request(skb, seg, sk) : deliver(DELIVERED_LOCAL);
	if (sk->state != BPF_TCP_LISTEN)
		return meet_connection(seg, sk);
	verdict = resume_swap(skb, seg, sk);
	if (verdict == GO_ON)
		verdict = meet_closed(seg);
	if (verdict != GO_ON)
		return verdict;
	return echoes_kernel_cookie(seg, sk) ? deliver(DELIVERED_LOCAL) : accept_cookie(skb, seg, sk);
}

__noinline int try_local(struct __sk_buff *skb, const struct segment *seg)
{
	struct bpf_sock *sk;
	int verdict;

	if (!seg)
		return HOOK_NEXT;
	sk = find_socket(skb, &seg->flow);
	if (sk) {
		verdict = meet_socket(skb, seg, sk);
		bpf_sk_release(sk);
	} else {
		verdict = meet_closed(seg);
	}
	if (verdict != GO_ON && verdict != MAYBE_EARLY)
		return verdict;
	if (echoes_kernel_cookie(seg, NULL))
		return deliver(DELIVERED_LOCAL);
	if (is_relayed(&seg->flow) || arrives_translated(skb, &seg->flow) || is_routed_on(skb, seg))
		return deliver(DELIVERED_TRANSLATED);
	return verdict == MAYBE_EARLY ? drop(DROPPED_HANDSHAKE_EARLY) : GO_ON;
}
