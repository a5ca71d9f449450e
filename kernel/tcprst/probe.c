// SPDX-License-Identifier: GPL-2.0-only
/* The peers' probes, and their answers to ours. Being answered here, a probe needs no daemon. */
#include <net/ip6_route.h>
#include <net/route.h>

#include "tcprst.h"

#define TUNNEL_TTL	64
#define PROBE_QUESTION	1
#define PROBE_ANSWER	2

struct probe {
	u8 kind;
	u8 is_padded;
};

/* Each of the next two takes a packet that starts behind IP, and frees it only on success. */
static int send_ipv4(struct net *net, struct sk_buff *skb, const struct tcprst_segment *question)
{
	struct flowi4 fl4 = {
		.flowi4_proto = question->protocol,
		.saddr = question->flow.service[0],
		.daddr = question->flow.client[0],
	};
	struct rtable *rt = ip_route_output_key(net, &fl4);

	if (IS_ERR(rt))
		return PTR_ERR(rt);
	skb_dst_set(skb, &rt->dst);
	*(struct iphdr *)skb_push(skb, sizeof(struct iphdr)) = (struct iphdr){
		.version = 4,
		.ihl = sizeof(struct iphdr) / 4,
		.frag_off = htons(IP_DF),
		.ttl = TUNNEL_TTL,
		.protocol = question->protocol,
		.saddr = question->flow.service[0],
		.daddr = question->flow.client[0],
	};
	skb_reset_network_header(skb);
	ip_local_out(net, NULL, skb);
	return 0;
}

static int send_ipv6(struct net *net, struct sk_buff *skb, const struct tcprst_segment *question)
{
	struct flowi6 fl6 = { .flowi6_proto = question->protocol };
	__be16 length = htons(skb->len);
	struct dst_entry *dst;

	memcpy(&fl6.saddr, question->flow.service, sizeof(fl6.saddr));
	memcpy(&fl6.daddr, question->flow.client, sizeof(fl6.daddr));
	dst = ip6_dst_lookup_flow(net, NULL, &fl6, NULL);
	if (IS_ERR(dst))
		return PTR_ERR(dst);
	skb_dst_set(skb, dst);
	*(struct ipv6hdr *)skb_push(skb, sizeof(struct ipv6hdr)) = (struct ipv6hdr){
		.version = 6,
		.payload_len = length,
		.nexthdr = question->protocol,
		.hop_limit = TUNNEL_TTL,
		.saddr = fl6.saddr,
		.daddr = fl6.daddr,
	};
	skb_reset_network_header(skb);
	ip6_local_out(net, NULL, skb);
	return 0;
}

static void answer(struct tcprst_node *node, const struct sk_buff *question,
		   const struct tcprst_segment *outer, const void *header, size_t header_size)
{
	unsigned int length = outer->end - outer->l4, room = LL_MAX_HEADER + sizeof(struct ipv6hdr);
	struct sk_buff *skb = alloc_skb(room + length, GFP_ATOMIC | __GFP_NOWARN);

	if (skb)
		skb_reserve(skb, room);
	if (!skb || !tcprst_read(question, outer, 0, skb_put(skb, length), length)) {
		tcprst_count(node, TCPRST_DROPPED_KERNEL_ERROR);
		kfree_skb(skb);
		return;
	}
	memcpy(skb->data, header, header_size);
	((struct probe *)(skb->data + header_size))->kind = PROBE_ANSWER;
	skb_reset_transport_header(skb);
	if ((outer->flow.family == 4 ? send_ipv4 : send_ipv6)(node->net, skb, outer)) {
		tcprst_count(node, TCPRST_DROPPED_NO_ROUTE);
		kfree_skb(skb);
	}
}

/* Only a change of the count matters, so two CPUs may race. */
static void note_answer(struct tcprst_node *node, u8 slot, const struct probe *probe, u16 length)
{
	u32 *counts = node->answers.counts[slot];

	if (probe->is_padded)
		WRITE_ONCE(counts[1], ((READ_ONCE(counts[1]) | U16_MAX) + 1) | length);
	else
		WRITE_ONCE(counts[0], READ_ONCE(counts[0]) + 1);
}

/* Takes the tunnel's header for the answer. */
static unsigned int meet_probe(struct tcprst_node *node, struct sk_buff *skb,
			       const struct tcprst_segment *outer, const void *header,
			       size_t header_size, u8 slot)
{
	struct probe probe;

	if (!tcprst_read(skb, outer, header_size, &probe, sizeof(probe)))
		return tcprst_drop(node, TCPRST_DROPPED_TRUNCATED);
	if (probe.kind == PROBE_ANSWER)
		note_answer(node, slot, &probe, outer->end);
	else if (probe.kind == PROBE_QUESTION && !skb_is_gso(skb))
		answer(node, skb, outer, header, header_size);
	else
		return tcprst_drop(node, TCPRST_DROPPED_MALFORMED);
	consume_skb(skb);
	return NF_STOLEN;
}

unsigned int tcprst_meet_gre_probe(struct tcprst_node *node, struct sk_buff *skb,
				   const struct tcprst_segment *outer, struct tcprst_gre *gre,
				   u8 slot)
{
	return meet_probe(node, skb, outer, gre, sizeof(*gre), slot);
}

/* The answer is tagged with the question's key: the peer may not know our first one yet. */
unsigned int tcprst_meet_geneve_probe(struct tcprst_node *node, struct sk_buff *skb,
				      const struct tcprst_segment *outer,
				      struct tcprst_geneve *geneve, u8 slot)
{
	const struct tcprst_config *config = &tcprst_cluster(node)->config;
	struct tcprst_vouched vouched = {
		.from = slot, .to = config->slot, .option_type = geneve->option_type
	};
	int key;

	if (!tcprst_read(skb, outer, sizeof(*geneve), &vouched.probe_kind, 1))
		return tcprst_drop(node, TCPRST_DROPPED_TRUNCATED);
	key = tcprst_geneve_key(config, geneve, &vouched);
	if (key < 0)
		return tcprst_drop(node, TCPRST_DROPPED_TUNNEL_WRONG_KEY);
	swap(vouched.from, vouched.to);
	vouched.probe_kind = PROBE_ANSWER;
	tcprst_geneve_turn_round(config, geneve, &vouched, key);
	return meet_probe(node, skb, outer, geneve, sizeof(*geneve), slot);
}
