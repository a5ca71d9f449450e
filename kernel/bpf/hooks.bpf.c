// SPDX-License-Identifier: GPL-2.0-only
/*
 * The two tc hooks, and a program that the daemon runs. The numbered lines are those of the decision
 * table, which anycastd/core/decision.py states and the tests hold this program to.
 */
#include "fit.h"
#include "judge.h"
#include "synack.h"
#include "throttle.h"
#include "tunnel.h"

#define VLAN_ID_MASK 0xfff

/* anycastd/datapath/firewall.py has the rule that queues these. */
#define MARK_ASK 0xac7c0000
#define MARK_FORWARD 0xac7c0100 /* and the slot */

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

static __always_inline int queue(struct __sk_buff *skb, __u32 mark)
{
	skb->mark = mark;
	return deliver(QUEUED);
}

static __always_inline int ask(struct __sk_buff *skb, const struct segment *seg)
{
	return may_trouble_daemon(&seg->flow) ? queue(skb, MARK_ASK) : drop(DROPPED_OVER_LIMIT);
}

static __always_inline int route_stray(struct __sk_buff *skb, const struct segment *seg)
{
	struct peer *peer = NULL;
	__u8 *announcer, slot = 0;

	if (seg->tunnelled) /* line 3 */
		return seg->offered ? drop(DROPPED_OFFERED) : ask(skb, seg);
	if ((announcer = bpf_map_lookup_elem(&learned, &seg->flow))) /* line 4 */
		peer = reachable_peer(slot = *announcer);
	if (!peer && has_ack_number(seg)) /* line 5 */
		peer = reachable_peer(slot = slot_of(seg->ack));
	if (!peer) /* line 6 */
		return ask(skb, seg);
	return settings.daemon_forwards ? queue(skb, MARK_FORWARD | slot) :
					  send_to_peer(skb, seg, peer);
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
	if (lap_of(skb) & LAP_OFFERED)
		seg.offered = true;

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

/* Attached to nothing. */
SEC("tc")
int anycastd_judge(struct __sk_buff *skb)
{
	judge_next(skb);
	return HOOK_DROP;
}
