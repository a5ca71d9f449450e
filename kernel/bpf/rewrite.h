/* SPDX-License-Identifier: GPL-2.0-only */
/* Changing a TCP header, in a way that suits every state of checksum offload. */
#pragma once

#include "checksums.h"
#include "options.h"

#define ICMP_CHECKSUM_AT 2

/* TCP's, or that of an error's ICMP header. */
static __always_inline __u32 checksum_offset(const struct segment *seg)
{
	return seg->l4 + (seg->is_error ? ICMP_CHECKSUM_AT : offsetof(struct tcp_header, checksum));
}

/* A field at an odd offset counts in the checksum with its bytes exchanged. */
static __always_inline __be32 as_summed(const struct segment *seg, __u32 at, __be32 value)
{
	return (at - seg->l4) & 1 ? value << 8 | value >> 24 : value;
}

static __always_inline long replace16(struct __sk_buff *skb, const struct segment *seg, __u32 at,
				      __u16 old, __u16 new)
{
	__be16 value = bpf_htons(new);

	return bpf_skb_store_bytes(skb, at, &value, sizeof(value), 0) ?:
		       bpf_l4_csum_replace(skb, checksum_offset(seg), as_summed(seg, at, bpf_htons(old)),
					   as_summed(seg, at, value), 4);
}

static __always_inline long replace32(struct __sk_buff *skb, const struct segment *seg, __u32 at,
				      __u32 old, __u32 new)
{
	__be32 value = bpf_htonl(new);

	return bpf_skb_store_bytes(skb, at, &value, sizeof(value), 0) ?:
		       bpf_l4_csum_replace(skb, checksum_offset(seg), as_summed(seg, at, bpf_htonl(old)),
					   as_summed(seg, at, value), 4);
}

/* Adds to the number at this offset. Returns 0 if it could. */
__noinline int add32(struct __sk_buff *skb, const struct segment *seg, __u32 at, __u32 more)
{
	__be32 old;

	return !seg || bpf_skb_load_bytes(skb, at, &old, sizeof(old)) ||
	       replace32(skb, seg, at, bpf_ntohl(old), bpf_ntohl(old) + more);
}

/* Makes the IP header say that the packet ends at this offset. */
static __always_inline long set_end(struct __sk_buff *skb, const struct segment *seg, __u32 end)
{
	__be16 old, new;
	__u32 at;

	if (seg->flow.family == IPV6) {
		at = seg->l3 + offsetof(struct ipv6_header, payload_length);
		new = bpf_htons(end - seg->l3 - sizeof(struct ipv6_header));
		return store_received(skb, at, &new);
	}
	/* These two changes cancel out in a device's sum over the whole packet. */
	at = seg->l3 + offsetof(struct ipv4_header, total_length);
	new = bpf_htons(end - seg->l3);
	return bpf_skb_load_bytes(skb, at, &old, sizeof(old)) ||
	       bpf_skb_store_bytes(skb, at, &new, sizeof(new), 0) ||
	       bpf_l3_csum_replace(skb, seg->l3 + offsetof(struct ipv4_header, checksum), old, new, 2);
}
