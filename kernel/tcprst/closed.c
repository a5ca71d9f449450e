// SPDX-License-Identifier: GPL-2.0-only
/*
 * The memory of connections that have closed. Segments are still in flight when a socket goes: they
 * are ours, and no strays.
 *
 * A set-associative cache, so that a close allocates nothing and takes no shared lock.
 */
#include "tcprst.h"

#define SETS			8192
#define WAYS			8
#define JUST_CLOSED		(3 * HZ)
#define CLIENT_TIME_WAIT	(64 * HZ)

struct closed {
	u64 tag;	/* the flow's keyed hash */
	u64 when;
	struct tcprst_numbers numbers;
	bool orderly;	/* both FINs are acknowledged */
};

struct tcprst_closed_set {
	spinlock_t lock;	/* for readers too */
	struct closed ways[WAYS];
};

struct tcprst_closed_set *tcprst_closed_create(void)
{
	struct tcprst_closed_set *sets = kvcalloc(SETS, sizeof(*sets), GFP_KERNEL);
	int i;

	for (i = 0; sets && i < SETS; i++)
		spin_lock_init(&sets[i].lock);
	return sets;
}

/* The way that has this tag, or else the oldest. */
static struct closed *place_of(struct tcprst_closed_set *set, u64 tag)
{
	struct closed *way, *oldest = set->ways;

	for (way = set->ways; way < set->ways + WAYS; way++) {
		if (way->tag == tag)
			return way;
		if (way->when < oldest->when)
			oldest = way;
	}
	return oldest;
}

void tcprst_closed_remember(struct tcprst_node *node, const struct tcprst_flow *flow,
			    const struct tcprst_numbers *numbers, bool orderly)
{
	u64 tag = siphash(flow, sizeof(*flow), &node->hash_key);
	struct tcprst_closed_set *set = &node->closed[tag & (SETS - 1)];

	spin_lock_bh(&set->lock);
	*place_of(set, tag) = (struct closed){ tag, get_jiffies_64(), *numbers, orderly };
	spin_unlock_bh(&set->lock);
}

void tcprst_closed_forget(struct tcprst_node *node, const struct tcprst_flow *flow)
{
	u64 tag = siphash(flow, sizeof(*flow), &node->hash_key);
	struct tcprst_closed_set *set = &node->closed[tag & (SETS - 1)];
	struct closed *way;

	spin_lock_bh(&set->lock);
	way = place_of(set, tag);
	if (way->tag == tag)
		memset(way, 0, sizeof(*way));
	spin_unlock_bh(&set->lock);
}

static bool recall(struct tcprst_node *node, const struct tcprst_flow *flow, struct closed *closed)
{
	u64 tag = siphash(flow, sizeof(*flow), &node->hash_key);
	struct tcprst_closed_set *set = &node->closed[tag & (SETS - 1)];

	spin_lock_bh(&set->lock);
	*closed = *place_of(set, tag);
	spin_unlock_bh(&set->lock);
	return closed->tag == tag;
}

static bool is_within(const struct closed *closed, u64 age)
{
	return get_jiffies_64() - closed->when < age;
}

/*
 * After an orderly close the client waits for nothing, so no late segment needs a reset. One comes
 * whenever a second node, which a retransmitted SYN reached, repeats its SYN-ACK.
 */
enum tcprst_fit tcprst_closed_fit(struct tcprst_node *node, const struct tcprst_segment *seg)
{
	struct closed closed;

	if (!recall(node, &seg->flow, &closed))
		return TCPRST_NOTHING;
	if (is_within(&closed, JUST_CLOSED) && tcprst_is_acceptable(seg, &closed.numbers))
		return TCPRST_JUST_CLOSED;
	if (!tcprst_is_from_past(seg, &closed.numbers))
		return TCPRST_NOTHING;
	if (closed.orderly)
		return is_within(&closed, CLIENT_TIME_WAIT) ? TCPRST_STRAGGLER : TCPRST_NOTHING;
	return is_within(&closed, JUST_CLOSED) ? TCPRST_JUST_CLOSED : TCPRST_NOTHING;
}

/*
 * Whether a reset answers a segment that the last ACK of an orderly close has overtaken, as is
 * common when some go through the tunnel.
 */
bool tcprst_closed_needs_no_reset(struct tcprst_node *node, const struct tcprst_segment *reset)
{
	struct closed closed;

	return !(reset->flags & TCPHDR_ACK) && recall(node, &reset->flow, &closed) &&
	       closed.orderly && is_within(&closed, JUST_CLOSED) &&
	       tcprst_holds(closed.numbers.acks, reset->seq);
}
