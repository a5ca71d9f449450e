/* SPDX-License-Identifier: GPL-2.0-only */
/* Multipoint GRE with a key, without a device. anycastd/core/gre.py makes the same bytes. */
#pragma once

#include "cluster.h"
#include "counters.h"
#include "rewrite.h"

#define GRE_KEY_PRESENT 0x2000
#define GRE_KEY_OFFERED 1 /* the key's lowest bit */
#define TUNNEL_TTL 64

#define ETHERTYPE_PROBE 0x88b5
#define PROBE_QUESTION 1
#define PROBE_ANSWER 2

struct gre_header {
	__be16 flags;
	__be16 ethertype;
	__be32 key;
};

struct probe {
	__u8 kind;
	__u8 is_full_size;
};

/* How many of the daemon's probes each slot has answered: small ones, and those of full size. */
__u32 probe_answers[MAX_SLOTS][2] SEC(".data.answers");

static __always_inline __u32 tunnel_overhead(void)
{
	return sizeof(struct gre_header) + ip_header_length(settings.tunnel_family);
}

static __always_inline int drop_faulty(enum fault fault)
{
	return drop(fault == TRUNCATED ? DROPPED_TRUNCATED : DROPPED_MALFORMED);
}

static __always_inline long set_ethertype(struct __sk_buff *skb, __u32 l3, __u32 family)
{
	__be16 type = ethertype_of(family);

	return l3 ? bpf_skb_store_bytes(skb, l3 - sizeof(type), &type, sizeof(type), 0) : 0;
}

/*
 * A super-packet and our headers can be too long for the field. It then holds 0, as in the kernel's
 * own BIG TCP, and segmentation writes the real lengths before the packet leaves.
 */
static __always_inline __be16 length_field(__u32 length)
{
	return length > 0xffff ? 0 : bpf_htons(length);
}

static __always_inline long write_outer(struct __sk_buff *skb, __u32 l3, const struct peer *peer,
					__u32 payload)
{
	if (settings.tunnel_family == IPV4) {
		struct ipv4_header ip = {
			.version_length = IPV4 << 4 | sizeof(ip) / 4,
			.total_length = length_field(sizeof(ip) + payload),
			.fragment = bpf_htons(IPV4_DONT_FRAGMENT),
			.ttl = TUNNEL_TTL,
			.protocol = PROTOCOL_GRE,
			.source = settings.local.words[0],
			.destination = peer->address.words[0],
		};

		ip.checksum = finish_checksum(bpf_csum_diff(NULL, 0, (__be32 *)&ip, sizeof(ip), 0));
		return store_received(skb, l3, &ip);
	} else {
		struct ipv6_header ip = {
			.version_class_label = bpf_htonl(IPV6 << 28),
			.payload_length = length_field(payload),
			.next_header = PROTOCOL_GRE,
			.hop_limit = TUNNEL_TTL,
			.destination = peer->address,
		};

		for (int i = 0; i < 4; i++)
			ip.source.words[i] = settings.local.words[i];
		return store_received(skb, l3, &ip);
	}
}

/* The longest packet that this one becomes on the wire. */
static __always_inline __u32 wire_length(struct __sk_buff *skb, const struct segment *seg)
{
	__u32 payload = payload_length(seg);

	if (skb->gso_size && skb->gso_size < payload)
		payload = skb->gso_size;
	return seg->l4 - seg->l3 + seg->header_length + payload;
}

static __always_inline int redirect_to(struct __sk_buff *skb, __u32 l3, __u32 ifindex)
{
	/* The redirect wants an Ethernet header to replace, whatever is in it. */
	if (!l3 && bpf_skb_change_head(skb, ETHERNET_LEN, 0))
		return drop(DROPPED_KERNEL_ERROR);
	return bpf_redirect_neigh(ifindex, NULL, 0, 0);
}

static __noinline int send_to_peer(struct __sk_buff *skb, const struct segment *seg,
				   const struct peer *peer)
{
	struct gre_header gre = {
		bpf_htons(GRE_KEY_PRESENT), ethertype_of(seg->flow.family), settings.tunnel_key
	};
	__u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L4_GRE |
		      (settings.tunnel_family == IPV4 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 :
							BPF_F_ADJ_ROOM_ENCAP_L3_IPV6);

	if (!peer->ifindex)
		return drop(DROPPED_NO_ROUTE);
	if (wire_length(skb, seg) + tunnel_overhead() > limits.tunnel_mtu)
		return drop(DROPPED_TOO_BIG);
	if (bpf_skb_adjust_room(skb, tunnel_overhead(), BPF_ADJ_ROOM_MAC, flags) ||
	    write_outer(skb, seg->l3, peer, sizeof(gre) + seg->end - seg->l3) ||
	    store_received(skb, seg->l3 + tunnel_overhead() - sizeof(gre), &gre))
		return drop(DROPPED_KERNEL_ERROR);
	count(TUNNEL_SENT);
	return redirect_to(skb, seg->l3, peer->ifindex);
}

/* Turns a probe round, or notes an answer. Being answered here, it needs no daemon. */
static __noinline int meet_probe(struct __sk_buff *skb, const struct segment *outer, __u32 slot)
{
	struct peer *peer = bpf_map_lookup_elem(&peers, &slot);
	__u32 at = outer->l4 + sizeof(struct gre_header);
	struct probe probe;

	if (!peer || at + sizeof(probe) > outer->end ||
	    bpf_skb_load_bytes(skb, at, &probe, sizeof(probe)))
		return drop(DROPPED_TRUNCATED);
	if (probe.kind == PROBE_ANSWER) {
		probe_answers[slot % MAX_SLOTS][probe.is_full_size & 1]++;
		return HOOK_DROP;
	}
	if (probe.kind != PROBE_QUESTION ||
	    outer->l4 - outer->l3 != ip_header_length(settings.tunnel_family))
		return drop(DROPPED_MALFORMED);
	probe.kind = PROBE_ANSWER;
	if (store_received(skb, at, &probe) || write_outer(skb, outer->l3, peer, outer->end - outer->l4))
		return drop(DROPPED_KERNEL_ERROR);
	/* A route that has just come back may be news to the daemon. */
	return redirect_to(skb, outer->l3, peer->ifindex ?: skb->ifindex);
}

static __always_inline bool is_our_key(__be32 key)
{
	key &= ~bpf_htonl(GRE_KEY_OFFERED);
	return key == settings.tunnel_key || key == settings.second_key;
}

static __always_inline bool is_for_tunnel(const struct segment *outer)
{
	return outer->protocol == PROTOCOL_GRE && !outer->fragment &&
	       outer->flow.family == settings.tunnel_family &&
	       same_address(&settings.local, &outer->flow.service);
}

/*
 * Takes a GRE packet for this node and the fault of its outer header. On GO_ON, the packet and `seg`
 * are the segment that was inside.
 *
 * The host may have GRE tunnels of its own, to a scrubbing service or even to a peer. So we claim
 * only what has our key, or is a peer's keyed probe or segment; the stack judges the rest.
 */
__noinline int receive_from_peer(struct __sk_buff *skb, struct segment *seg, int fault)
{
	__u32 l3, inner, family, *from_peer;
	struct gre_header gre;
	bool for_service;

	if (!seg)
		return HOOK_NEXT;
	from_peer = bpf_map_lookup_elem(&peer_slots, &seg->flow.client);
	l3 = seg->l3;
	inner = seg->l4 + sizeof(gre);
	if (fault || inner > seg->end || bpf_skb_load_bytes(skb, seg->l4, &gre, sizeof(gre)))
		return from_peer ? drop_faulty(fault ?: TRUNCATED) : deliver(DELIVERED_OTHER_GRE);
	if (gre.flags != bpf_htons(GRE_KEY_PRESENT))
		return deliver(DELIVERED_OTHER_GRE);
	if (!from_peer)
		return is_our_key(gre.key) ? drop(DROPPED_TUNNEL_STRANGER) :
					     deliver(DELIVERED_OTHER_GRE);
	if (gre.ethertype == bpf_htons(ETHERTYPE_PROBE))
		return is_our_key(gre.key) ? meet_probe(skb, seg, *from_peer) :
					     drop(DROPPED_TUNNEL_WRONG_KEY);

	family = family_of(gre.ethertype);
	fault = family ? parse(skb, seg, family, inner, seg->end) : MALFORMED;
	for_service = !fault && seg->has_ports && !seg->fragment && is_service(&seg->flow);
	if (!is_our_key(gre.key))
		return for_service ? drop(DROPPED_TUNNEL_WRONG_KEY) : deliver(DELIVERED_OTHER_GRE);
	if (fault)
		return drop_faulty(fault);
	if (!for_service)
		return drop(DROPPED_TUNNEL_FOREIGN_DESTINATION);

	if (bpf_skb_adjust_room(skb, l3 - inner, BPF_ADJ_ROOM_MAC,
				BPF_F_ADJ_ROOM_FIXED_GSO |
					(family == IPV4 ? ADJ_ROOM_DECAP_IPV4 : ADJ_ROOM_DECAP_IPV6)) ||
	    set_ethertype(skb, l3, family))
		return drop(DROPPED_KERNEL_ERROR);
	seg->l3 = l3;
	seg->l4 -= inner - l3;
	seg->end -= inner - l3;
	seg->tunnelled = true;
	seg->offered = gre.key & bpf_htonl(GRE_KEY_OFFERED);
	count(TUNNEL_RECEIVED);
	return GO_ON;
}
