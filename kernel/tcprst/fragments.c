// SPDX-License-Identifier: GPL-2.0-only
/*
 * Fragments are judged as they come: on a split path, no node gets all those of one packet.
 *
 * Only a segment's first fragment has ports and an ACK number. The others go the way of the last
 * first fragment between the same two addresses; `follow` in anycastd/core/decision.py says why.
 */
#include <net/addrconf.h>
#include <net/route.h>

#include "tcprst.h"

#define WAY_VALID_S 30

/* One word, in a place that a later one may take. */
union last_way {
	struct {
		u32 tag;
		u16 when;
		u16 way;
	};
	s64 word;
};

static atomic64_t *place_of(struct tcprst_node *node, const struct tcprst_flow *flow, u32 *tag)
{
	u64 hash = siphash(flow, offsetofend(struct tcprst_flow, service), &node->hash_key);

	*tag = upper_32_bits(hash) | 1;
	return &node->last_ways[hash & (TCPRST_FRAGMENTERS - 1)];
}

static void note_way(struct tcprst_node *node, const struct tcprst_flow *flow, unsigned int way)
{
	union last_way last = { .when = ktime_get_seconds(), .way = way };
	atomic64_t *place = place_of(node, flow, &last.tag);

	atomic64_set(place, last.word);
}

static unsigned int recall_way(struct tcprst_node *node, const struct tcprst_flow *flow)
{
	u32 tag;
	union last_way last = { .word = atomic64_read(place_of(node, flow, &tag)) };

	if (last.tag != tag || (u16)(ktime_get_seconds() - last.when) > WAY_VALID_S)
		return TCPRST_WAY_LOCAL;
	return last.way;
}

static bool is_local(struct net *net, const struct tcprst_flow *flow)
{
	if (flow->family == 4)
		return inet_addr_type(net, flow->service[0]) == RTN_LOCAL;
	return ipv6_chk_addr(net, (const struct in6_addr *)flow->service, NULL, 0);
}

/*
 * The host's rules have not had their say yet, so only what is plainly for a local server counts.
 * The rest is judged when it is whole.
 */
static bool is_stray(struct tcprst_node *node, struct sk_buff *skb, const struct tcprst_segment *seg)
{
	return !(seg->flags & TCPHDR_SYN) && tcprst_is_service(tcprst_cluster(node), &seg->flow) &&
	       !tcprst_judges_late(node) && is_local(node->net, &seg->flow) &&
	       tcprst_has_listener(node, &seg->flow, skb) && !tcprst_fit(node, seg, skb) &&
	       !tcprst_nat_fits(node, seg);
}

unsigned int tcprst_meet_fragment(struct tcprst_node *node, struct sk_buff *skb,
				  const struct tcprst_segment *seg)
{
	bool is_tunnelled = tcprst_is_tunnelled(node, skb);
	unsigned int way = TCPRST_WAY_LOCAL;

	if (seg->protocol == IPPROTO_TCP) {
		if (is_stray(node, skb, seg))
			way = tcprst_way_of_stray(node, skb, seg);
		if (!is_tunnelled &&
		    (way != TCPRST_WAY_LOCAL || recall_way(node, &seg->flow) != TCPRST_WAY_LOCAL))
			note_way(node, &seg->flow, way);
	} else if (seg->is_later_fragment && !is_tunnelled) {
		way = recall_way(node, &seg->flow);
	}
	return way == TCPRST_WAY_LOCAL ? NF_ACCEPT : tcprst_divert(node, skb, seg, way);
}
