/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Sending a packet round again, to meet the ingress hook as if it had just arrived, and what it
 * carries from one meeting to the next.
 */
#pragma once

#include "counters.h"
#include "policy.h"

/* It carries its past in tc_index, which only qdiscs use. */
#define LAP_TAG 0xd000
#define LAP_TAG_MASK 0xf000
#define LAP_STORY_SHIFT 8 /* a site's */
#define LAP_TUNNELLED 0x80
#define LAP_OFFERED 0x10
#define LAP_COUNT 0x0f
#define MAX_LAPS 8
#define COPY_TAG 0xad00 /* and the slot that it is for: see flood.h */
#define DELIVERED_TAG 0xc000 /* and some bits of the namespace's cookie */

static __always_inline __u32 lap_of(struct __sk_buff *skb)
{
	__u32 tag = skb->tc_index;

	return (tag & LAP_TAG_MASK) == LAP_TAG ? tag & ~LAP_TAG_MASK : 0;
}

static __always_inline bool is_copy_on_lap(struct __sk_buff *skb)
{
	return settings.any_policy & FLOODS && (skb->tc_index & ~0xff) == COPY_TAG;
}

/*
 * Spares a packet a second decision on a device that is stacked on the first. Another program may
 * overwrite the tag, which costs time and a second count: translation does not depend on it.
 */
static __always_inline __u32 delivered_tag(void)
{
	return DELIVERED_TAG | (settings.namespace & ~LAP_TAG_MASK & 0xffff);
}

/* br_netfilter leaves a note that the packet is to skip prerouting. A lap takes that off. */
static __always_inline bool has_passed_prerouting(struct __sk_buff *skb)
{
	return bpf_core_field_exists(struct sk_buff, active_extensions) && !(lap_of(skb) & LAP_COUNT) &&
	       SKB_READ(skb, active_extensions, active_extensions);
}

static __always_inline void tag_lap(struct __sk_buff *skb, const struct segment *seg, __u32 more)
{
	skb->tc_index = LAP_TAG | (seg->tunnelled ? LAP_TUNNELLED : 0) |
			(seg->offered ? LAP_OFFERED : 0) |
			(seg->story & LASTING_STORY) << LAP_STORY_SHIFT | more;
}

static __always_inline void recall_lap(struct __sk_buff *skb, struct segment *seg)
{
	seg->tunnelled = lap_of(skb) & LAP_TUNNELLED;
	seg->offered = lap_of(skb) & LAP_OFFERED;
	seg->story = lap_of(skb) >> LAP_STORY_SHIFT;
}

/* Takes the counter of a failure. */
__noinline int try_later(struct __sk_buff *skb, const struct segment *seg, enum counter otherwise)
{
	__u32 laps = (lap_of(skb) & LAP_COUNT) + 1;

	if (!seg || laps > MAX_LAPS)
		return drop(otherwise);
	tag_lap(skb, seg, laps);
	return bpf_clone_redirect(skb, skb->ifindex, BPF_F_INGRESS) ? drop(otherwise) : HOOK_DROP;
}
