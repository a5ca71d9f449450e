/* SPDX-License-Identifier: GPL-2.0-only */
/* Changing a TCP header, in a way that suits every state of checksum offload. */
#pragma once

#include "checksums.h"
#include "options.h"

static __always_inline __u32 checksum_offset(const struct segment *seg)
{
	return seg->l4 + offsetof(struct tcp_header, checksum);
}

/* The fields must lie at an even offset, as they do in every segment that Linux builds. */
static __always_inline long replace16(struct __sk_buff *skb, const struct segment *seg, __u32 at,
				      __u16 old, __u16 new)
{
	__be16 value = bpf_htons(new);

	return bpf_skb_store_bytes(skb, at, &value, sizeof(value), 0) ?:
		       bpf_l4_csum_replace(skb, checksum_offset(seg), bpf_htons(old), value, 2);
}

static __always_inline long replace32(struct __sk_buff *skb, const struct segment *seg, __u32 at,
				      __u32 old, __u32 new)
{
	__be32 value = bpf_htonl(new);

	return bpf_skb_store_bytes(skb, at, &value, sizeof(value), 0) ?:
		       bpf_l4_csum_replace(skb, checksum_offset(seg), bpf_htonl(old), value, 4);
}

static __always_inline long replace_seq(struct __sk_buff *skb, const struct segment *seg, __u32 seq)
{
	return replace32(skb, seg, seg->l4 + offsetof(struct tcp_header, seq), seg->seq, seq);
}

/* The checksum over a segment that is only a header of this length: 0 if it is right. */
__noinline int header_checksum(struct __sk_buff *skb, const struct segment *seg, __u64 length)
{
	__be32 words[(sizeof(struct tcp_header) + MAX_OPTIONS_LEN) / 4] = {};
	__u32 sum;

	if (!seg || length > sizeof(words))
		return -1;
	barrier_var(length); /* or clang merges both bounds into a test that 6.12 cannot follow */
	if (length < sizeof(struct tcp_header) || bpf_skb_load_bytes(skb, seg->l4, words, length))
		return -1;
	sum = bpf_csum_diff(NULL, 0, words, sizeof(words), bpf_htonl(PROTOCOL_TCP + length));
	sum = bpf_csum_diff(NULL, 0, (__be32 *)&seg->flow, 2 * sizeof(struct address), sum);
	return finish_checksum(sum);
}

/* Whether a segment without payload is damaged, which the stack would notice only after us. */
static __always_inline bool is_damaged(struct __sk_buff *skb, const struct segment *seg)
{
	int state = checksum_state(skb);

	return (state == CHECKSUM_NONE || state == CHECKSUM_COMPLETE) && !payload_length(seg) &&
	       header_checksum(skb, seg, seg->header_length);
}

static __always_inline long cut_at(struct __sk_buff *skb, const struct segment *seg, __u32 end)
{
	__be16 old, new;
	__u32 at;

	/*
	 * The stack trims a packet to its IP length, which has to do: this helper refuses one that has
	 * come out of a tunnel. Where it works, it also stops this from being a super-packet.
	 */
	if (skb->gso_size)
		bpf_skb_change_tail(skb, end, 0);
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

/* Makes room for the MSS option in a segment that has neither options nor payload. */
static __always_inline long make_room(struct __sk_buff *skb, const struct segment *seg, __u32 end)
{
	if (end <= skb->len || !bpf_skb_change_tail(skb, end, 0))
		return 0;
	/* Out of a tunnel; see cut_at(). This helper inserts behind the fixed IP header. */
	if (seg->l4 - seg->l3 != ip_header_length(seg->flow.family))
		return -1;
	return bpf_skb_adjust_room(skb, end - skb->len, BPF_ADJ_ROOM_NET, 0);
}

/*
 * Turns a received segment into one with no payload, and one flag and this sequence number. Only an
 * ACK keeps its options: a timestamp can make a request socket refuse a reset. A SYN gets an MSS,
 * without which many firewalls take it for an attack.
 */
__noinline int make_bare(struct __sk_buff *skb, const struct segment *seg, __u32 flag, __u32 seq)
{
	struct tcp_header tcp;
	__be32 mss;
	__u32 length;
	int checksum;

	if (!seg)
		return -1;
	mss = bpf_htonl(OPTION_MSS << 24 | sizeof(mss) << 16 | least_mss(seg->flow.family));
	length = flag == TCP_ACK ? seg->header_length :
				   sizeof(tcp) + (flag == TCP_SYN ? sizeof(mss) : 0);
	tcp = (struct tcp_header){
		.source = seg->flow.client_port,
		.destination = seg->flow.service_port,
		.seq = bpf_htonl(seq),
		.ack = flag == TCP_ACK ? bpf_htonl(seg->ack) : 0,
		.data_offset = length / 4 << 4,
		.flags = flag,
		.window = bpf_htons(seg->window),
	};
	if (make_room(skb, seg, seg->l4 + length) || cut_at(skb, seg, seg->l4 + length) ||
	    store_received(skb, seg->l4, &tcp) ||
	    (flag == TCP_SYN && store_received(skb, seg->l4 + sizeof(tcp), &mss)))
		return -1;
	checksum = header_checksum(skb, seg, length);
	tcp.checksum = checksum;
	return checksum < 0 || store_received(skb, checksum_offset(seg), &tcp.checksum);
}
