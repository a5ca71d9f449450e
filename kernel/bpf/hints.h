/* SPDX-License-Identifier: GPL-2.0-only */
/* Lines 1, 4 and 5 of the decision, which plain nodes and sites have in common. */
#pragma once

#include "strangers.h"
#include "syn_note.h"

static __always_inline int deliver_syn(struct __sk_buff *skb, const struct segment *seg)
{
	if (!seg->fragment)
		note_syn(skb, seg);
	forget_stranger(&seg->flow);
	if (settings.any_policy & ANNOUNCES_IF_SPLIT)
		forget_split(&seg->flow);
	return deliver(DELIVERED_SYN);
}

static __always_inline __u32 way_by_hints(const struct segment *seg, __u32 origin, __u32 announcer,
					  bool may_be_homed)
{
	__u32 way;

	if (announcer != NO_ANNOUNCER && reachable_peer(way = speaker_for(announcer))) /* line 4 */
		return way;
	if (is_named(seg) && reachable_peer(way = speaker_for(seg->named)) && may_be_homed) /* line 5 */
		return way;
	if (has_ack_number(seg) && reachable_peer(way = speaker_for(slot_at(seg->ack - origin))) && may_be_homed)
		return way;
	return WAY_ASK; /* line 6 */
}
