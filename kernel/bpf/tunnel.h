/* SPDX-License-Identifier: GPL-2.0-only */
/* The multipoint tunnel, without a device. anycastd/core/tunnel.py makes the same bytes. */
#pragma once

#include "counters.h"
#include "geneve.h"
#include "gre.h"
#include "icmp.h"
#include "rewrite.h"

#define TUNNEL_TTL 64

#define ETHERTYPE_PROBE 0x88b5
#define PROBE_QUESTION 1
#define PROBE_ANSWER 2

struct probe {
	__u8 kind;
	__u8 is_padded;
};

/*
 * By slot, how many of the daemon's probes it has answered: small ones, and padded ones. Of those,
 * the count is in the high half, and the length of the last in the low.
 */
__u32 probe_answers[MAX_SLOTS][2] SEC(".data.answers");

static __always_inline __u32 tunnel_overhead(void)
{
	return ip_header_length(settings.tunnel_family) +
	       (settings.sends_geneve ? sizeof(struct geneve_header) : sizeof(struct gre_header));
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
					__u8 protocol, __u32 payload)
{
	if (settings.tunnel_family == IPV4) {
		struct ipv4_header ip = {
			.version_length = IPV4 << 4 | sizeof(ip) / 4,
			.total_length = length_field(sizeof(ip) + payload),
			.fragment = bpf_htons(IPV4_DONT_FRAGMENT),
			.ttl = TUNNEL_TTL,
			.protocol = protocol,
			.source = settings.local.words[0],
			.destination = peer->address.words[0],
		};

		ip.checksum = finish_checksum(bpf_csum_diff(NULL, 0, (__be32 *)&ip, sizeof(ip), 0));
		return store_received(skb, l3, &ip);
	} else {
		struct ipv6_header ip = {
			.version_class_label = bpf_htonl(IPV6 << 28),
			.payload_length = length_field(payload),
			.next_header = protocol,
			.hop_limit = TUNNEL_TTL,
			.destination = peer->address,
		};

		for (int i = 0; i < 4; i++)
			ip.source.words[i] = settings.local.words[i];
		return store_received(skb, l3, &ip);
	}
}

/* A super-packet is as big as the segments that it will be cut into. */
static __always_inline bool is_too_big_for(struct __sk_buff *skb, const struct segment *seg,
					   const struct peer *peer)
{
	__u32 payload = payload_length(seg);

	if (skb->gso_size && skb->gso_size < payload)
		payload = skb->gso_size;
	return tunnel_overhead() + seg->l4 - seg->l3 + seg->header_length + payload > peer->mtu;
}

/* A redirect wants one, whatever is in it. */
static __always_inline long ensure_ethernet_header(struct __sk_buff *skb, __u32 l3)
{
	return l3 ? 0 : bpf_skb_change_head(skb, ETHERNET_LEN, 0);
}

static __always_inline int redirect_to(struct __sk_buff *skb, __u32 l3, __u32 ifindex)
{
	return ensure_ethernet_header(skb, l3) ? drop(DROPPED_KERNEL_ERROR) :
						 bpf_redirect_neigh(ifindex, NULL, 0, 0);
}

static __always_inline long write_tunnel_header(struct __sk_buff *skb, const struct segment *seg,
						__u32 slot, __u32 length)
{
	__u32 at = seg->l3 + ip_header_length(settings.tunnel_family);
	__be16 ethertype = ethertype_of(seg->flow.family);

	if (settings.sends_geneve) {
		__u64 tag = geneve_tag(&seg->flow, vouched_for(seg, settings.slot, slot), 0, 0);
		struct geneve_header geneve = geneve_header_for(
			ethertype, source_port_of(&seg->flow), length_field(length), tag);

		return store_received(skb, at, &geneve);
	} else {
		struct gre_header gre = gre_header_for(ethertype);

		return store_received(skb, at, &gre);
	}
}

static __noinline int send_to_peer(struct __sk_buff *skb, const struct segment *seg,
				   const struct peer *peer, __u32 slot)
{
	__u32 length = tunnel_overhead() - ip_header_length(settings.tunnel_family) + seg->end - seg->l3;
	__u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO |
		      (settings.sends_geneve ? BPF_F_ADJ_ROOM_ENCAP_L4_UDP :
					       BPF_F_ADJ_ROOM_ENCAP_L4_GRE) |
		      (settings.tunnel_family == IPV4 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 :
							BPF_F_ADJ_ROOM_ENCAP_L3_IPV6);

	if (!peer->ifindex)
		return drop(DROPPED_NO_ROUTE);
	if (bpf_skb_adjust_room(skb, tunnel_overhead(), BPF_ADJ_ROOM_MAC, flags) ||
	    write_outer(skb, seg->l3, peer, settings.sends_geneve ? PROTOCOL_UDP : PROTOCOL_GRE,
			length) ||
	    write_tunnel_header(skb, seg, slot, length))
		return drop(DROPPED_KERNEL_ERROR);
	count(TUNNEL_SENT);
	return redirect_to(skb, seg->l3, peer->ifindex);
}

static __always_inline bool read_at(struct __sk_buff *skb, const struct segment *outer, __u32 at,
				    void *to, __u32 size)
{
	return at + size <= outer->end && !bpf_skb_load_bytes(skb, at, to, size);
}

/* Turns a probe round, or notes an answer. Being answered here, it needs no daemon. */
static __noinline int meet_probe(struct __sk_buff *skb, const struct segment *outer, __u32 at,
				 __u32 slot)
{
	struct peer *peer = bpf_map_lookup_elem(&peers, &slot);
	__u32 *answers = probe_answers[slot % MAX_SLOTS];
	struct probe probe;

	if (!peer || !read_at(skb, outer, at, &probe, sizeof(probe)))
		return drop(DROPPED_TRUNCATED);
	if (probe.kind == PROBE_ANSWER) {
		if (probe.is_padded)
			answers[1] = ((answers[1] | 0xffff) + 1) | (__u16)(outer->end - outer->l3);
		else
			answers[0]++;
		return HOOK_DROP;
	}
	if (probe.kind != PROBE_QUESTION ||
	    outer->l4 - outer->l3 != ip_header_length(settings.tunnel_family))
		return drop(DROPPED_MALFORMED);
	probe.kind = PROBE_ANSWER;
	if (store_received(skb, at, &probe) ||
	    write_outer(skb, outer->l3, peer, outer->protocol, outer->end - outer->l4))
		return drop(DROPPED_KERNEL_ERROR);
	/* A route that has just come back may be news to the daemon. */
	return redirect_to(skb, outer->l3, peer->ifindex ?: skb->ifindex);
}

/* The answer is tagged with the question's key: the peer may not know our first one yet. */
static __noinline int meet_geneve_probe(struct __sk_buff *skb, const struct segment *outer,
					struct geneve_header *geneve, __u32 slot)
{
	struct vouched question = { .from = slot, .to = settings.slot, .option_type = GENEVE_PLAIN };
	struct vouched answer = { .from = settings.slot, .to = slot, .option_type = GENEVE_PLAIN };
	__u32 at = outer->l4 + sizeof(*geneve);
	struct flow none = {};
	struct probe probe;
	int key;

	if (!read_at(skb, outer, at, &probe, sizeof(probe)))
		return drop(DROPPED_TRUNCATED);
	if ((key = key_of_tag(geneve, &none, question, probe.kind)) < 0)
		return drop(DROPPED_TUNNEL_WRONG_KEY);
	*geneve = geneve_header_for(geneve->ethertype, bpf_htons(GENEVE_FIRST_PORT), geneve->length,
				    geneve_tag(&none, answer, PROBE_ANSWER, key));
	return store_received(skb, outer->l4, geneve) ? drop(DROPPED_KERNEL_ERROR) :
							meet_probe(skb, outer, at, slot);
}

/* Makes `seg` the packet that starts at this offset, and returns its fault. */
static __always_inline int parse_inner(struct __sk_buff *skb, struct segment *seg, __u32 at,
				       __be16 ethertype)
{
	__u32 family = family_of(ethertype);

	return family ? parse_received(skb, seg, family, at, seg->end) : MALFORMED;
}

/*
 * Each of the next two returns GO_ON for a packet that a peer has sent, with `seg` the sound packet
 * inside.
 *
 * The host may have GRE tunnels of its own, to a scrubbing service or even to a peer. So we claim
 * only what has our key, or is a peer's keyed probe or segment; the stack judges the rest.
 */
static __always_inline int open_gre(struct __sk_buff *skb, struct segment *seg, int fault,
				    const __u32 *from_peer)
{
	__u32 inner = seg->l4 + sizeof(struct gre_header);
	struct gre_header gre;

	if (fault || !read_at(skb, seg, seg->l4, &gre, sizeof(gre)))
		return from_peer ? drop_faulty(fault ?: TRUNCATED) : deliver(DELIVERED_OTHER_TUNNEL);
	if (gre.flags != bpf_htons(GRE_KEY_PRESENT))
		return deliver(DELIVERED_OTHER_TUNNEL);
	if (!from_peer)
		return has_our_key(&gre) ? drop(DROPPED_TUNNEL_STRANGER) :
					   deliver(DELIVERED_OTHER_TUNNEL);
	if (gre.ethertype == bpf_htons(ETHERTYPE_PROBE))
		return has_our_key(&gre) ? meet_probe(skb, seg, inner, *from_peer) :
					   drop(DROPPED_TUNNEL_WRONG_KEY);
	fault = parse_inner(skb, seg, inner, gre.ethertype);
	if (!has_our_key(&gre))
		return !fault && seg->has_ports && is_service(&seg->flow) ?
			       drop(DROPPED_TUNNEL_WRONG_KEY) :
			       deliver(DELIVERED_OTHER_TUNNEL);
	seg->offered = gre.key & bpf_htonl(GRE_KEY_OFFERED);
	return fault ? drop_faulty(fault) : GO_ON;
}

static __always_inline int open_geneve(struct __sk_buff *skb, struct segment *seg, int fault,
				       const __u32 *from_peer)
{
	struct geneve_header geneve;

	if (fault || !read_at(skb, seg, seg->l4, &geneve, sizeof(geneve)) ||
	    geneve.port != settings.geneve_port)
		return HOOK_NEXT;
	if (!has_our_form(&geneve))
		return deliver(DELIVERED_OTHER_TUNNEL);
	if (!from_peer)
		return drop(DROPPED_TUNNEL_STRANGER);
	if (geneve.ethertype == bpf_htons(ETHERTYPE_PROBE))
		return meet_geneve_probe(skb, seg, &geneve, *from_peer);
	if ((fault = parse_inner(skb, seg, seg->l4 + sizeof(geneve), geneve.ethertype)))
		return drop_faulty(fault);
	seg->offered = geneve.option_type == GENEVE_OFFERED;
	if (key_of_tag(&geneve, &seg->flow, vouched_for(seg, *from_peer, settings.slot), 0) < 0)
		return drop(DROPPED_TUNNEL_WRONG_KEY);
	return GO_ON;
}

static __always_inline bool is_for_tunnel(const struct segment *outer)
{
	return ((outer->protocol == PROTOCOL_GRE && settings.accepts_gre) ||
		(outer->protocol == PROTOCOL_UDP && settings.accepts_geneve)) &&
	       !outer->fragment && outer->flow.family == settings.tunnel_family &&
	       same_address(&settings.local, &outer->flow.service);
}

/* Takes the fault of the outer header. On GO_ON, the packet and `seg` are what was inside. */
__noinline int receive_from_peer(struct __sk_buff *skb, struct segment *seg, int fault)
{
	__u32 l3, removed, *from_peer;
	int verdict;

	if (!seg)
		return HOOK_NEXT;
	from_peer = bpf_map_lookup_elem(&peer_slots, &seg->flow.client);
	l3 = seg->l3;
	verdict = seg->protocol == PROTOCOL_GRE ? open_gre(skb, seg, fault, from_peer) :
						  open_geneve(skb, seg, fault, from_peer);
	if (verdict != GO_ON)
		return verdict;
	if (!is_for_service(seg))
		return drop(DROPPED_TUNNEL_FOREIGN_DESTINATION);

	removed = seg->l3 - l3;
	if (bpf_skb_adjust_room(skb, -removed, BPF_ADJ_ROOM_MAC,
				BPF_F_ADJ_ROOM_FIXED_GSO | (seg->flow.family == IPV4 ?
								    ADJ_ROOM_DECAP_IPV4 :
								    ADJ_ROOM_DECAP_IPV6)) ||
	    set_ethertype(skb, l3, seg->flow.family))
		return drop(DROPPED_KERNEL_ERROR);
	seg->l3 = l3;
	seg->l4 -= removed;
	seg->end -= removed;
	seg->tunnelled = true;
	count(TUNNEL_RECEIVED);
	return GO_ON;
}
