/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Living with connection tracking and NAT.
 *
 * Conntrack sees a SYN-ACK before we fold it, so it takes the rest of the connection for invalid
 * unless nf_conntrack_tcp_be_liberal is on; the daemon turns that on, and we check.
 */
#pragma once

#include "cluster.h"
#include "laps.h"
#include "rewrite.h"

#define CT_SEEN_REPLY (1 << 1)
#define CT_ASSURED (1 << 2)
#define CT_SOURCE_NAT (1 << 4)
#define CT_DESTINATION_NAT (1 << 5)
#define CT_SEQUENCE_ADJUSTED (1 << 6)
#define CT_NAT_HAS_LOOKED (1 << 7 | 1 << 8)
#define CT_HELPER (1 << 13)
#define CT_OFFLOADED (1 << 14)
#define CT_TRANSLATED (CT_SOURCE_NAT | CT_DESTINATION_NAT | CT_SEQUENCE_ADJUSTED)

#define CT_TCP_SYN_SENT 1
#define CT_TCP_SYN_RECEIVED 2
#define CT_TCP_TIME_WAIT 7
#define CT_TCP_CLOSE 8
#define CT_TCP_LIBERAL 0x08
#define CT_INFO_BITS 7UL
#define CT_FIRST_TIMEOUT_MS 60000 /* until the final ACK sets the real one */

#define DECOY_DISTANCE (1 << 20)
#define BEYOND_WINDOW (1 << 20)

#define CT_OPTIONS { .netns_id = BPF_F_CURRENT_NETNS, .l4proto = PROTOCOL_TCP }

/* The entry of a packet on its way out, or NULL if it is not tracked. */
static __always_inline struct nf_conn *tracked_as(struct __sk_buff *skb)
{
	struct sk_buff *kernel = kernel_skb(skb);

	if (!bpf_core_field_exists(kernel->_nfct))
		return NULL;
	return (struct nf_conn *)(kernel->_nfct & ~CT_INFO_BITS);
}

static __always_inline bool leaves_translated(struct __sk_buff *skb)
{
	struct nf_conn *entry = tracked_as(skb);

	return settings.has_conntrack && entry && BPF_CORE_READ(entry, status) & CT_TRANSLATED;
}

static __always_inline bool is_in_a_zone(struct nf_conn *entry)
{
	return bpf_core_field_exists(entry->zone) && BPF_CORE_READ(entry, zone.id);
}

/* Of a packet that leaves translated: whether meet_translation() will know its connection. */
static __always_inline bool translation_is_seen(struct __sk_buff *skb)
{
	struct nf_conn *entry = tracked_as(skb);

	return !is_in_a_zone(entry) && !(BPF_CORE_READ(entry, status) & CT_SEQUENCE_ADJUSTED);
}

/* Whether the connection of this SYN-ACK would get through the firewall once it is homed. */
static __always_inline bool conntrack_allows_homing(struct __sk_buff *skb)
{
	struct nf_conn *entry = tracked_as(skb);

	if (!entry)
		return true;
	if (!settings.has_conntrack || !kernel_net(skb)->ct.nf_ct_proto.tcp.tcp_be_liberal)
		return false;
	/* track_afresh() can carry over neither a helper nor a zone. */
	return !(BPF_CORE_READ(entry, status) & CT_HELPER) && !is_in_a_zone(entry);
}

/*
 * Whether NAT is on, even if no rule of it matches. Its input hook takes a packet's socket away if
 * that has another port, and the kfunc's socket has none yet: the final ACK would draw a reset.
 */
static __always_inline bool nat_has_looked(struct __sk_buff *skb)
{
	struct nf_conn *entry = tracked_as(skb);

	return settings.has_conntrack && entry && BPF_CORE_READ(entry, status) & CT_NAT_HAS_LOOKED;
}

static __always_inline struct nf_conn *find_tracked(struct __sk_buff *skb, const struct flow *flow)
{
	struct bpf_ct_opts options = CT_OPTIONS;
	struct bpf_sock_tuple tuple;
	__u32 size = fill_tuple(&tuple, flow);

	return bpf_skb_ct_lookup(skb, &tuple, size, &options, sizeof(options));
}

static __always_inline bool is_near(__u32 number, __u32 other, __u32 window)
{
	return number - other + window + BEYOND_WINDOW <= 2 * (window + BEYOND_WINDOW);
}

/*
 * Another node may have the same ports, so the numbers count. While the connection opens, or has
 * shown both FINs, conntrack's are exact. In between they can lag, so either of the two will do; and
 * they say nothing once it was picked up midway, or a flow table carries its packets.
 */
static __always_inline bool has_numbers_of(struct nf_conn *entry, const struct segment *seg)
{
	__u32 state = BPF_CORE_READ(entry, proto.tcp.state);
	__u32 sent = BPF_CORE_READ(entry, proto.tcp.seen[1].td_end);
	__u32 window = BPF_CORE_READ(entry, proto.tcp.seen[0].td_maxwin);

	if (state == CT_TCP_SYN_SENT || state == CT_TCP_SYN_RECEIVED || state == CT_TCP_TIME_WAIT ||
	    state == CT_TCP_CLOSE)
		return sent - seg->ack <= window + BEYOND_WINDOW;
	return entry->status & CT_OFFLOADED ||
	       BPF_CORE_READ(entry, proto.tcp.seen[0].flags) & CT_TCP_LIBERAL ||
	       is_near(seg->ack, sent, window) ||
	       is_near(seg->seq, BPF_CORE_READ(entry, proto.tcp.seen[0].td_end),
		       BPF_CORE_READ(entry, proto.tcp.seen[1].td_maxwin));
}

enum translation { NOT_TRANSLATED, OTHER_CONNECTION, SAME_CONNECTION };

/* Whether NAT takes a connection on these ports elsewhere, as into a container. */
static __noinline enum translation meet_translation(struct __sk_buff *skb,
						    const struct segment *seg)
{
	enum translation found = SAME_CONNECTION;
	struct nf_conn *entry;

	if (!settings.has_conntrack || !(entry = find_tracked(skb, &seg->flow)))
		return NOT_TRANSLATED;
	if (!(entry->status & CT_TRANSLATED))
		found = NOT_TRANSLATED;
	else if ((entry->status & (CT_DESTINATION_NAT | CT_SEQUENCE_ADJUSTED)) == CT_DESTINATION_NAT &&
		 has_ack_number(seg) && !has_numbers_of(entry, seg))
		found = OTHER_CONNECTION;
	bpf_ct_release(entry);
	return found;
}

static __always_inline void track(struct __sk_buff *skb, const struct flow *flow, __u32 mark)
{
	struct bpf_ct_opts options = CT_OPTIONS;
	struct bpf_sock_tuple tuple;
	__u32 size = fill_tuple(&tuple, flow);
	struct nf_conn___init *fresh = bpf_skb_ct_alloc(skb, &tuple, size, &options, sizeof(options));
	struct nf_conn *entry;

	if (!fresh)
		return;
	bpf_ct_set_timeout(fresh, CT_FIRST_TIMEOUT_MS);
	bpf_ct_set_status(fresh, CT_SEEN_REPLY | CT_ASSURED);
	entry = bpf_ct_insert_entry(fresh);
	if (!entry)
		return;
	if (bpf_core_field_exists(entry->mark))
		entry->mark = mark;
	bpf_ct_release(entry);
}

/*
 * Replaces the entry of a homed handshake, and returns whether there was one to replace.
 *
 * The old one would expire early: ten idle seconds after the reset that retires a request socket,
 * or five minutes after a cookie. A firewall that admits only SYNs as new would cut the connection
 * there. This admits nothing new, since the firewall accepted the SYN that made the old entry.
 */
__noinline int track_afresh(struct __sk_buff *skb, const struct flow *flow)
{
	struct nf_conn *entry;
	bool spoilt;
	__u32 mark;
	__u8 state;

	if (!settings.has_conntrack || !flow || !(entry = find_tracked(skb, flow)))
		return false;
	state = BPF_CORE_READ(entry, proto.tcp.state);
	spoilt = state == CT_TCP_CLOSE || state == CT_TCP_SYN_RECEIVED;
	mark = bpf_core_field_exists(entry->mark) ? entry->mark : 0;
	if (spoilt)
		bpf_ct_change_timeout(entry, 0);
	bpf_ct_release(entry);
	if (!spoilt)
		return false;
	/* Looking an expired entry up is what removes it. */
	entry = find_tracked(skb, flow);
	if (entry) {
		bpf_ct_release(entry);
		return false;
	}
	track(skb, flow, mark);
	return true;
}

/*
 * Call it before making a socket from a segment. On GO_ON, do so; otherwise the segment comes round
 * again.
 *
 * A fresh entry cannot learn the window scales. It would lose step in the first large transfer, with
 * data unacknowledged, and keep the five minutes' timeout of such a connection for good. So its
 * first packet is a decoy that puts it out of step at once, with nothing unacknowledged.
 */
__noinline int settle_conntrack(struct __sk_buff *skb, const struct segment *seg)
{
	struct segment decoy;

	if (!seg || !track_afresh(skb, &seg->flow) ||
	    send_round(skb, seg, lap_of(skb) & LAP_OF_SWAP))
		return GO_ON;
	decoy = *seg;
	decoy.window |= 1; /* a shut window has a short timeout too */
	/* TCP ignores a broadcast. */
	if (make_bare(skb, &decoy, TCP_ACK, seg->seq - DECOY_DISTANCE) ||
	    bpf_skb_change_type(skb, PACKET_BROADCAST))
		return HOOK_DROP;
	return HOOK_NEXT;
}
