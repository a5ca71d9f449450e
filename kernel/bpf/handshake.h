/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Finishing a homed handshake.
 *
 * The client has seen a folded ISN, but the request socket holds the kernel's own, and eBPF cannot
 * write it. So we swap the socket. A copy of the final ACK goes round again, and the original
 * becomes a reset that retires the request socket. When the copy arrives, a kfunc makes the
 * connection from it, with the folded ISN and the options that the request socket had. From then
 * on the kernel itself holds the homed numbers.
 *
 * Rejected: cookies for every handshake, under which one lost ACK hangs a protocol in which the
 * server speaks first; and translating the numbers for life, under which connections die with us.
 */
#pragma once

#include "conntrack.h"
#include "counters.h"
#include "hindrance.h"
#include "policy.h"
#include "rewrite.h"
#include "sockets.h"

#define MAX_HANDSHAKES 65536
#define SWAP_BUSY_NS (100 * NS_PER_MS) /* a swap that takes longer has lost its copy */
#define SWAP_VALID_NS (60 * NS_PER_S)
#define MAX_UNSCALED_WINDOW 65535
#define MAX_DEFERRED_TIMEOUTS 2 /* 3 s. Later, a busy listener may expire the request. */

struct handshake {
	__u64 swapped; /* when the swap began; 0 before */
	__u32 isn; /* folded */
	__u32 first_seq; /* of the client's data */
	__u32 clock_offset;
	__u32 listener; /* index in `arriving` */
	struct bpf_tcp_req_attrs attrs;
	__u32 attempts;
	__u64 is_arriving; /* counted in `arriving` */
};

/* An entry lasts until its socket speaks, so that a later segment can stand in for a lost copy. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, MAX_HANDSHAKES);
	__type(key, struct flow);
	__type(value, struct handshake);
} handshakes SEC(".maps");

/*
 * Swaps in flight, by a hash of the listener. They count against its accept queue: a request
 * socket that we retire in vain no longer retransmits, and a silent client would wait for ever.
 */
#define LISTENER_BITS 12

struct arrivals {
	__u64 since; /* the count starts anew now and then, or lost copies would add up */
	__s64 count;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1 << LISTENER_BITS);
	__type(key, __u32);
	__type(value, struct arrivals);
} arriving SEC(".maps");

static __always_inline struct handshake *known_handshake(const struct flow *flow,
							 struct tcp_request_sock *request)
{
	struct handshake *known = bpf_map_lookup_elem(&handshakes, flow);

	if (known && known->isn == fold(request->snt_isn) && known->first_seq == request->rcv_isn + 1)
		return known;
	return NULL;
}

/* That of the first SYN-ACK, as the kernel made it. */
static __always_inline __u32 first_timestamp(struct tcp_request_sock *request)
{
	return request->ts_off + request->snt_synack / (request->req_usec_ts ? 1 : NS_PER_MS / NS_PER_US);
}

/* What moves a connection's timestamps so that they begin in the start window. */
static __always_inline __u32 homing_shift(struct tcp_request_sock *request)
{
	__u32 first = first_timestamp(request);

	return fold(first) - first;
}

/* Whether a timestamp of this connection has been moved. */
static __always_inline bool is_homed_timestamp(__u32 stamp, __u32 first)
{
	return stamp - fold(first) < stamp - first;
}

/* For a handshake that we have forgotten. Its service may have had another strategy then. */
__noinline int echoes_homed_timestamp(struct __sk_buff *skb, const struct segment *seg, __u32 first)
{
	struct options options;

	parse_options(skb, seg, &options);
	return options.tsecr && is_homed_timestamp(options.tsecr, first);
}

static __noinline struct handshake *record_handshake(const struct flow *flow,
						     struct tcp_request_sock *request,
						     bool homes_timestamps)
{
	struct inet_request_sock *inet = &request->req;
	struct handshake fresh = {
		.isn = fold(request->snt_isn),
		.first_seq = request->rcv_isn + 1,
		.clock_offset = request->ts_off + (homes_timestamps ? homing_shift(request) : 0),
		.listener = (__u64)listener_address(request) * 0x9e3779b97f4a7c15 >>
			    (64 - LISTENER_BITS),
		.attrs = {
			.rcv_tsval = inet->req.ts_recent,
			.mss = inet->req.mss,
			.rcv_wscale = BPF_CORE_READ_BITFIELD(inet, rcv_wscale),
			.snd_wscale = BPF_CORE_READ_BITFIELD(inet, snd_wscale),
			.ecn_ok = BPF_CORE_READ_BITFIELD(inet, ecn_ok),
			.wscale_ok = BPF_CORE_READ_BITFIELD(inet, wscale_ok),
			.sack_ok = BPF_CORE_READ_BITFIELD(inet, sack_ok),
			.tstamp_ok = BPF_CORE_READ_BITFIELD(inet, tstamp_ok),
			.usec_ts_ok = request->req_usec_ts,
		},
	};

	bpf_map_update_elem(&handshakes, flow, &fresh, BPF_ANY);
	return bpf_map_lookup_elem(&handshakes, flow);
}

/*
 * The kfunc sets the socket's timestamp clock to rcv_tsecr. Given the client's real echo, the
 * socket would measure a round trip of 0, and BBR would believe that for ten seconds.
 */
static __always_inline struct bpf_tcp_req_attrs attrs_of(const struct handshake *handshake)
{
	struct bpf_tcp_req_attrs attrs = handshake->attrs;

	attrs.rcv_tsecr = handshake->clock_offset +
			  bpf_ktime_get_ns() / (attrs.usec_ts_ok ? NS_PER_US : NS_PER_MS);
	return attrs;
}

/*
 * The kfunc takes a segment's sequence number for the client's first. So one that has overtaken
 * the final ACK goes round again, behind a final ACK that we make from it.
 */
static __noinline int make_final_ack(struct __sk_buff *skb, const struct segment *seg,
				     const struct handshake *handshake)
{
	__be32 tsval = bpf_htonl(handshake->attrs.rcv_tsval);
	struct options options;

	send_round(skb, seg, 0);
	/* With the SYN's timestamp, or the overtaken segments would seem too old. */
	parse_options(skb, seg, &options);
	if (options.tsval_at && store_received(skb, options.tsval_at, &tsval))
		return -1;
	return make_bare(skb, seg, TCP_ACK, handshake->first_seq);
}

/* Any segment may be the one that ends a swap, not only its copy. */
static __always_inline void note_arrival(struct handshake *handshake)
{
	struct arrivals *arrivals = bpf_map_lookup_elem(&arriving, &handshake->listener);

	if (__sync_lock_test_and_set(&handshake->is_arriving, false) && arrivals && arrivals->count > 0)
		__sync_fetch_and_add(&arrivals->count, -1);
}

static __noinline int finish_swap(struct __sk_buff *skb, const struct segment *seg,
				  struct handshake *handshake, struct bpf_sock *listener)
{
	int verdict = settle_conntrack(skb, seg);
	struct bpf_tcp_req_attrs attrs;

	if (verdict != GO_ON)
		return verdict;
	note_arrival(handshake);
	if (seg->seq != handshake->first_seq && make_final_ack(skb, seg, handshake))
		return drop(DROPPED_KERNEL_ERROR);
	attrs = attrs_of(handshake);
	if (assign_new_socket(skb, listener, &attrs))
		return drop(DROPPED_KERNEL_ERROR);
	return deliver(HANDSHAKES_COMPLETED);
}

/*
 * The new socket has sent something, so the swap worked. Its entry must go before the socket does, or
 * a duplicate of the client's first segment would make the connection a second time.
 */
static __always_inline void note_socket_speaks(const struct flow *flow)
{
	struct handshake *handshake = bpf_map_lookup_elem(&handshakes, flow);

	if (!handshake)
		return;
	if (handshake->swapped)
		note_swap_worked();
	bpf_map_delete_elem(&handshakes, flow);
}

/* A reset retires a request socket, and so does a second SYN inside its window. */
static __noinline int retire(struct __sk_buff *skb, const struct segment *seg, struct bpf_sock *sk,
			     const struct handshake *handshake, __u32 flag)
{
	if (send_round(skb, seg, flag == TCP_RST ? LAP_AFTER_RESET : LAP_AFTER_SYN) ||
	    make_bare(skb, seg, flag, handshake->first_seq))
		return drop(DROPPED_KERNEL_ERROR);
	/* Left to a lookup, it could reach the connection that another CPU makes meanwhile. */
	return bpf_sk_assign(skb, sk, 0) ? HOOK_DROP : HOOK_NEXT;
}

/* Whether this is the kernel's answer to the SYN of retire(), which the client must not see. */
static __always_inline bool answers_our_syn(const struct segment *reset)
{
	struct handshake *handshake = bpf_map_lookup_elem(&handshakes, &reset->flow);

	return handshake && handshake->swapped && reset->seq == 0 &&
	       reset->ack == handshake->first_seq + 1;
}

/*
 * The copy found the request socket alive, so a firewall has either dropped the reset or queued it
 * for a process. If queued, the ACK will come out behind it, and a SYN would only start a new
 * handshake. So send a SYN only once we know: on a second attempt, or if it has just worked.
 */
static __always_inline int press_on(struct __sk_buff *skb, const struct segment *seg,
				    struct bpf_sock *sk, struct handshake *handshake)
{
	struct bpf_sock *listener;
	int verdict;

	count(HANDSHAKES_HINDERED);
	if (lap_of(skb) & LAP_AFTER_SYN)
		note_syn_hindered();
	else if (hindrance.only_syns_retire || handshake->attempts > 1)
		return retire(skb, seg, sk, handshake, TCP_SYN);
	listener = find_listener(skb, &seg->flow);
	if (!listener)
		return drop(DROPPED_KERNEL_ERROR);
	verdict = finish_swap(skb, seg, handshake, listener);
	bpf_sk_release(listener);
	return verdict;
}

/* The kernel does not know that we dropped an ACK, and gives up on the client all the sooner. */
static __always_inline bool is_deferred(struct __sk_buff *skb, const struct segment *seg,
					struct tcp_request_sock *request, struct tcp_sock *tcp)
{
	struct inet_connection_sock *listener = (struct inet_connection_sock *)tcp;
	__u32 timeouts = BPF_CORE_READ_BITFIELD(&request->req.req, num_timeout);
	__u32 retries;

	if (timeouts >= listener->icsk_accept_queue.rskq_defer_accept || payload_length(seg) ||
	    seg->flags & TCP_FIN || seg->seq != request->rcv_isn + 1)
		return false;
	retries = listener->icsk_syn_retries;
	barrier_var(retries); /* the verifier wants two loads, not one from either of two types */
	if (!retries)
		retries = kernel_net(skb)->ipv4.sysctl_tcp_synack_retries;
	return timeouts < MAX_DEFERRED_TIMEOUTS && timeouts + 1 < retries;
}

static __always_inline int start_swap(struct __sk_buff *skb, const struct segment *seg,
				      struct bpf_sock *sk, struct tcp_request_sock *request,
				      struct handshake *handshake)
{
	struct tcp_sock *listener = kernel_cast(struct tcp_sock, listener_address(request));
	struct arrivals *arrivals = bpf_map_lookup_elem(&arriving, &handshake->listener);
	__u64 before = handshake->swapped, now = bpf_ktime_get_ns();
	__s64 room = (__s64)((struct sock *)listener)->sk_max_ack_backlog + 1 -
		     ((struct sock *)listener)->sk_ack_backlog;

	if (!arrivals)
		return drop(DROPPED_KERNEL_ERROR);
	if (before && !is_older(before, SWAP_BUSY_NS))
		return try_later(skb, seg, DROPPED_HANDSHAKE_EARLY);
	if (is_deferred(skb, seg, request, listener))
		return drop(DROPPED_DEFERRED_ACCEPT);
	if (room <= 0)
		return drop(DROPPED_ACCEPT_QUEUE_FULL);
	if (is_older(arrivals->since, SWAP_BUSY_NS))
		*arrivals = (struct arrivals){ .since = now };
	if (arrivals->count >= room)
		return try_later(skb, seg, DROPPED_ACCEPT_QUEUE_FULL);
	if (__sync_val_compare_and_swap(&handshake->swapped, before, now) != before)
		return try_later(skb, seg, DROPPED_HANDSHAKE_EARLY);
	handshake->attempts++;
	handshake->is_arriving = true;
	__sync_fetch_and_add(&arrivals->count, 1);
	return retire(skb, seg, sk, handshake, TCP_RST);
}

static __always_inline bool can_finish(const struct segment *seg, __u32 first_seq)
{
	return seg->seq - first_seq <= MAX_UNSCALED_WINDOW && !seg->fragment;
}

/* A segment with an ACK number has met a request socket. */
static __noinline int meet_request(struct __sk_buff *skb, const struct segment *seg,
				   struct bpf_sock *sk)
{
	struct tcp_request_sock *request = bpf_skc_to_tcp_request_sock(sk);
	struct handshake *handshake;
	bool homes_timestamps;

	if (!request)
		return deliver(DELIVERED_LOCAL);
	if (seg->ack != fold(request->snt_isn) + 1)
		return seg->ack == request->snt_isn + 1 ? deliver(DELIVERED_LOCAL) : GO_ON;
	handshake = known_handshake(&seg->flow, request);
	homes_timestamps = !handshake && echoes_homed_timestamp(skb, seg, first_timestamp(request));
	/*
	 * An ISN that folding did not change is swapped too, or it would jump the accept queue. Without
	 * an entry, only its timestamp shows that it was homed, and the stack would refuse that echo.
	 */
	if (seg->flags & TCP_RST ||
	    (!handshake && !homes_timestamps && seg->ack == request->snt_isn + 1))
		return deliver(DELIVERED_LOCAL);
	/* From here on the stack would answer the segment, as it is, with a reset. */
	if (!can_finish(seg, request->rcv_isn + 1))
		return drop(DROPPED_HANDSHAKE_EARLY);
	if (is_damaged(skb, seg))
		return drop(DROPPED_MALFORMED);
	if (!handshake)
		handshake = record_handshake(&seg->flow, request, homes_timestamps);
	if (!handshake)
		return drop(DROPPED_KERNEL_ERROR);
	if (lap_of(skb) & LAP_OF_SWAP)
		return press_on(skb, seg, sk, handshake);
	return start_swap(skb, seg, sk, request, handshake);
}

/* A segment has met only a listener. Is its request socket one that we retired? */
static __noinline int resume_swap(struct __sk_buff *skb, const struct segment *seg,
				  struct bpf_sock *listener)
{
	struct handshake *handshake;

	if (!(seg->flags & TCP_ACK) || seg->is_error || fold(seg->ack - 1) != seg->ack - 1)
		return GO_ON;
	handshake = bpf_map_lookup_elem(&handshakes, &seg->flow);
	if (!handshake || seg->ack != handshake->isn + 1 || !handshake->swapped ||
	    is_older(handshake->swapped, SWAP_VALID_NS))
		return GO_ON;
	if (seg->flags & TCP_RST) {
		note_arrival(handshake);
		bpf_map_delete_elem(&handshakes, &seg->flow);
		return deliver(DELIVERED_LOCAL);
	}
	if (!can_finish(seg, handshake->first_seq))
		return drop(DROPPED_HANDSHAKE_EARLY);
	if (lap_of(skb) & LAP_AFTER_SYN)
		hindrance.only_syns_retire = true;
	return finish_swap(skb, seg, handshake, listener);
}
