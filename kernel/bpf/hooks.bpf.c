// SPDX-License-Identifier: GPL-2.0-only
/*
 * The two tc hooks. The numbered lines are those of the decision table, which
 * anycastd/core/decision.py states and the tests hold this program to.
 */
#include "fit.h"
#include "synack.h"
#include "tunnel.h"

#define VLAN_ID_MASK 0xfff
#define MARK_TUNNELLED 1

char LICENSE[] SEC("license") = "GPL";

/* 0 for what is none of our business. */
static __always_inline __u32 family_to_handle(struct __sk_buff *skb)
{
	/* We meet a VLAN's frames again on the VLAN's device. */
	if (skb->vlan_present && skb->vlan_tci & VLAN_ID_MASK)
		return 0;
	/* A device that moves into a container takes its hooks along. */
	if (kernel_net(skb)->net_cookie != settings.namespace)
		return 0;
	return family_of(skb->protocol);
}

static __always_inline int route_stray(struct __sk_buff *skb, const struct segment *seg)
{
	__u32 slot = slot_of(seg->ack);
	struct peer *peer;

	if (settings.queue_mark) {
		skb->mark = settings.queue_mark | (seg->tunnelled ? MARK_TUNNELLED : 0);
		return deliver(QUEUED);
	}
	if (seg->tunnelled) /* line 3 */
		return drop(DROPPED_TUNNELLED_STRAY);
	peer = bpf_map_lookup_elem(&peers, &slot);
	if (has_ack_number(seg) && peer && peer->reachable) /* line 5 */
		return send_to_peer(skb, seg, peer);
	return drop(DROPPED_UNOWNED); /* line 6 */
}

/* GO_ON for a whole segment of a service. Without ports to go by, the address decides. */
static __always_inline int screen(const struct segment *seg, enum fault fault)
{
	if (seg->protocol != PROTOCOL_TCP ||
	    !(seg->has_ports ? is_service(&seg->flow) : port_set_of(&seg->flow) != NULL))
		return HOOK_NEXT;
	if (!fault)
		return GO_ON;
	return seg->fragment ? deliver(DELIVERED_FRAGMENT) : drop_faulty(fault);
}

SEC("tc")
int anycastd_in(struct __sk_buff *skb)
{
	__u32 family = family_to_handle(skb);
	struct segment seg;
	int fault, verdict;

	if (!family || !is_for_host(skb))
		return HOOK_NEXT;
	fault = parse(skb, &seg, family, link_header_length(skb), skb->len);
	verdict = is_for_tunnel(&seg) ? receive_from_peer(skb, &seg, fault) : screen(&seg, fault);
	if (verdict != GO_ON)
		return verdict;
	if (lap_of(skb) & LAP_TUNNELLED)
		seg.tunnelled = true;

	if (seg.flags & TCP_SYN) { /* line 1 */
		note_syn(skb, &seg);
		return deliver(DELIVERED_SYN);
	}
	verdict = try_local(skb, &seg); /* line 2 */
	if (verdict != GO_ON)
		return verdict;
	/* Only a first fragment has an ACK number, so the others could not follow it. */
	return seg.fragment ? deliver(DELIVERED_FRAGMENT) : route_stray(skb, &seg);
}

static __always_inline int send_reset(struct __sk_buff *skb, const struct segment *seg)
{
	if (answers_our_syn(seg))
		return HOOK_DROP;
	if (answers_straggler(seg))
		return drop(DROPPED_NEEDLESS_RESET);
	note_abort(skb, seg);
	return HOOK_NEXT;
}

SEC("tc")
int anycastd_out(struct __sk_buff *skb)
{
	__u32 family = family_to_handle(skb);
	struct tcp_sock *sender;
	struct segment seg;

	if (!family || parse(skb, &seg, family, link_header_length(skb), skb->len) || !seg.has_ports)
		return HOOK_NEXT;
	/* Of a connection's ordinary segments, only the first few interest us. */
	if (!(seg.flags & (TCP_SYN | TCP_RST)) && (!(sender = sender_of(skb)) || sender->bytes_acked))
		return HOOK_NEXT;
	reverse(&seg.flow);
	if (!is_service(&seg.flow))
		return HOOK_NEXT;

	if (seg.flags & TCP_RST)
		return send_reset(skb, &seg);
	if (seg.flags & TCP_SYN)
		return seg.flags & TCP_ACK ? send_synack(skb, &seg) : HOOK_NEXT;
	note_socket_speaks(&seg.flow);
	return HOOK_NEXT;
}
