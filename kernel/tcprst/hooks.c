// SPDX-License-Identifier: GPL-2.0-only
/*
 * The netfilter hooks. The numbered lines are those of the decision table, which
 * anycastd/core/decision.py states.
 *
 * Segments are judged at LOCAL_IN, when routing, DNAT and TPROXY have had their say. That is before
 * the host's input rules, to which a stray looks invalid. But IPVS and SYN proxies stand among those
 * rules, and their segments fit no socket either. So once we have met one of the two, we judge after
 * the rules, where whatever is left would really draw a reset.
 */
#include <linux/netfilter_ipv4.h>
#include <net/netfilter/nf_conntrack.h>

#include "tcprst.h"

#define ASK (-1)	/* in place of a slot */

/* Returns whether the headers are sound. The stack drops the rest by itself. */
static bool parse(const struct sk_buff *skb, const struct nf_hook_state *state,
		  struct tcprst_segment *seg)
{
	return !tcprst_parse(skb, 0, skb->len, state->pf == NFPROTO_IPV4 ? 4 : 6, seg);
}

static bool is_for_service(const struct tcprst_node *node, const struct tcprst_segment *seg)
{
	return seg->protocol == IPPROTO_TCP && tcprst_is_service(tcprst_cluster(node), &seg->flow);
}

static bool is_tunnelled(const struct tcprst_node *node, const struct nf_hook_state *state)
{
	/* SRv6 on early releases of 6.1 comes to prerouting without a device. */
	return state->in && state->in->ifindex == tcprst_cluster(node)->config.device_ifindex;
}

/* Whether the client knows the connection by other addresses or numbers than its socket does. */
static bool is_translated(const struct sk_buff *skb)
{
#if IS_ENABLED(CONFIG_NF_CONNTRACK)
	enum ip_conntrack_info info;
	const struct nf_conn *ct = nf_ct_get(skb, &info);

	return ct && READ_ONCE(ct->status) & (IPS_NAT_MASK | IPS_SEQ_ADJUST);
#else
	return false;
#endif
}

/* For the first packet of a virtual server that is added while we are on. */
static void watch_for_ipvs(struct tcprst_node *node, const struct sk_buff *skb)
{
#if IS_ENABLED(CONFIG_IP_VS)
	if (unlikely(skb->ipvs_property) && !READ_ONCE(node->has_met_relay))
		WRITE_ONCE(node->has_met_relay, true);
#endif
}

static bool judges_late(const struct tcprst_node *node)
{
	return READ_ONCE(node->has_met_relay) || READ_ONCE(node->flags) & TCPRST_F_JUDGE_LATE;
}

static bool is_reachable(const struct tcprst_node *node, u8 slot)
{
	return test_bit(slot, tcprst_cluster(node)->peer_slots) &&
	       !READ_ONCE(node->down.is_down[slot]);
}

static int follow_hints(struct tcprst_node *node, const struct tcprst_segment *seg)
{
	u32 *announcer = tcprst_table_find(node->tables[TCPRST_TABLE_LEARNED], &seg->flow);
	u8 slot;

	if (announcer) {
		slot = READ_ONCE(*announcer);
		if (is_reachable(node, slot))	/* line 4 */
			return slot;
	}
	slot = seg->ack >> tcprst_cluster(node)->range_bits;
	if (seg->flags & TCPHDR_ACK && is_reachable(node, slot))	/* line 5 */
		return slot;
	return ASK;	/* line 6 */
}

static unsigned int divert(struct tcprst_node *node, struct sk_buff *skb,
			   const struct tcprst_segment *seg, const struct nf_hook_state *state)
{
	struct tcprst_reader *reader = rcu_dereference(tcprst_net(node->net)->reader);
	u32 flags = READ_ONCE(node->flags);
	int slot = ASK;

	if (!is_tunnelled(node, state))
		slot = follow_hints(node, seg);
	else if (tcprst_tunnel_offered(skb))	/* line 3 */
		return tcprst_drop(node, TCPRST_DROPPED_OFFERED);
	if (!reader && flags & TCPRST_F_HOLD)
		return tcprst_drop(node, TCPRST_DROPPED_NO_DAEMON);
	if (!reader)
		return tcprst_deliver(node, TCPRST_DELIVERED_NO_DAEMON);
	if (slot == ASK && !tcprst_may_ask(node, &seg->flow))
		return tcprst_drop(node, TCPRST_DROPPED_OVER_LIMIT);

	tcprst_count(node, TCPRST_QUEUED);
	if (flags & TCPRST_F_NFQUEUE) {
		skb->mark = slot == ASK ? TCPRST_MARK_ASK : TCPRST_MARK_FORWARD | slot;
		return NF_QUEUE_NR((u32)tcprst_cluster(node)->config.queue_number);
	}
	tcprst_queue_stray(node, reader, skb, seg, slot);
	consume_skb(skb);
	return NF_STOLEN;
}

static unsigned int decide(struct tcprst_node *node, struct sk_buff *skb,
			   const struct tcprst_segment *seg, const struct nf_hook_state *state)
{
	enum tcprst_fit fit;

	if (skb->pkt_type != PACKET_HOST || state->in->flags & IFF_LOOPBACK)
		return NF_ACCEPT;
	if (seg->flags & TCPHDR_SYN)	/* line 1 */
		return tcprst_deliver(node, TCPRST_DELIVERED_SYN);

	fit = tcprst_fit(node, seg, skb);	/* line 2 */
	if (fit == TCPRST_SOCKET || fit == TCPRST_KERNEL_COOKIE)
		return tcprst_deliver(node, TCPRST_DELIVERED_LOCAL);
	if (fit == TCPRST_JUST_CLOSED)
		return tcprst_deliver(node, TCPRST_DELIVERED_JUST_CLOSED);
	if (fit == TCPRST_OUR_COOKIE)
		return NF_ACCEPT;
	if (is_translated(skb))
		return tcprst_deliver(node, TCPRST_DELIVERED_TRANSLATED);
	if (fit == TCPRST_STRAGGLER)
		return tcprst_drop(node, TCPRST_DROPPED_STRAGGLER);
	if (fit == TCPRST_EARLY)
		return tcprst_drop(node, TCPRST_DROPPED_HANDSHAKE_EARLY);
	/* Only a first fragment has an ACK number, so the others could not follow it. */
	if (seg->fragment)
		return tcprst_deliver(node, TCPRST_DELIVERED_FRAGMENT);
	return divert(node, skb, seg, state);
}

/* Like NF_ACCEPT, but at once and past any later hook. */
unsigned int tcprst_hand_to_stack(struct sk_buff *skb, const struct nf_hook_state *state)
{
	local_bh_disable();
	state->okfn(state->net, state->sk, skb);
	local_bh_enable();
	return NF_STOLEN;
}

/* The GRE device unwraps whatever has its key, by any way, and the host might route it on. */
static unsigned int before_routing(void *priv, struct sk_buff *skb,
				   const struct nf_hook_state *state)
{
	struct tcprst_node *node = priv;

	if (is_tunnelled(node, state) && !tcprst_tunnel_admitted(tcprst_cluster(node), skb))
		return tcprst_drop(node, TCPRST_DROPPED_TUNNEL_STRANGER);
	return NF_ACCEPT;
}

static unsigned int before_input(void *priv, struct sk_buff *skb,
				 const struct nf_hook_state *state)
{
	struct tcprst_node *node = priv;
	struct tcprst_segment seg;

	if (!parse(skb, state, &seg))
		return NF_ACCEPT;
	if (seg.protocol == IPPROTO_GRE)
		return tcprst_tunnel_receive(node, skb, &seg, state);
	if (!is_for_service(node, &seg) || judges_late(node))
		return NF_ACCEPT;
	return decide(node, skb, &seg, state);
}

static unsigned int after_input(void *priv, struct sk_buff *skb, const struct nf_hook_state *state)
{
	struct tcprst_node *node = priv;
	bool late = judges_late(node);
	struct tcprst_segment seg;
	u16 mss;

	watch_for_ipvs(node, skb);
	if ((!late && !tcprst_cookies_outstanding(node)) || !parse(skb, state, &seg) ||
	    !is_for_service(node, &seg))
		return NF_ACCEPT;
	if (tcprst_cookie_fit(node, &seg, &mss) == TCPRST_OUR_COOKIE &&
	    tcprst_fit(node, &seg, skb) == TCPRST_OUR_COOKIE)
		return tcprst_cookie_redeem(node, skb, &seg, mss, state);
	return late ? decide(node, skb, &seg, state) : NF_ACCEPT;
}

static unsigned int before_output(void *priv, struct sk_buff *skb,
				  const struct nf_hook_state *state)
{
	struct tcprst_node *node = priv;
	struct tcprst_segment seg;

	watch_for_ipvs(node, skb);
	if (state->out->flags & IFF_LOOPBACK || !parse(skb, state, &seg) ||
	    !(seg.flags & (TCPHDR_SYN | TCPHDR_RST)) || seg.fragment)
		return NF_ACCEPT;
	tcprst_reverse(&seg.flow);
	if (!is_for_service(node, &seg))
		return NF_ACCEPT;
	if (!(seg.flags & TCPHDR_RST))
		return seg.flags & TCPHDR_ACK ? tcprst_home(node, skb, &seg) : NF_ACCEPT;
	if (tcprst_closed_needs_no_reset(node, &seg))
		return tcprst_drop(node, TCPRST_DROPPED_NEEDLESS_RESET);
	tcprst_cookie_mend_reset(skb, &seg);
	return NF_ACCEPT;
}

static const struct nf_hook_ops hooks_of_a_family[] = {
	{ .hook = before_routing, .hooknum = NF_INET_PRE_ROUTING, .priority = NF_IP_PRI_FIRST },
	{ .hook = before_input, .hooknum = NF_INET_LOCAL_IN, .priority = NF_IP_PRI_FIRST },
	{ .hook = after_input, .hooknum = NF_INET_LOCAL_IN, .priority = NF_IP_PRI_LAST },
	{ .hook = before_output, .hooknum = NF_INET_LOCAL_OUT, .priority = NF_IP_PRI_FIRST },
};

int tcprst_hooks_register(struct tcprst_node *node)
{
	int i;

	BUILD_BUG_ON(ARRAY_SIZE(hooks_of_a_family) * 2 != TCPRST_HOOKS);
	for (i = 0; i < TCPRST_HOOKS; i++) {
		node->hooks[i] = hooks_of_a_family[i / 2];
		node->hooks[i].pf = i % 2 ? NFPROTO_IPV6 : NFPROTO_IPV4;
		node->hooks[i].priv = node;
	}
	return nf_register_net_hooks(node->net, node->hooks, TCPRST_HOOKS);
}

void tcprst_hooks_unregister(struct tcprst_node *node)
{
	nf_unregister_net_hooks(node->net, node->hooks, TCPRST_HOOKS);
}
