// SPDX-License-Identifier: GPL-2.0-only
/*
 * The filter in front of the kernel's multipoint GRE device, and the answers to probes.
 *
 * A device has one key, and peers use up to four: two secrets, each with and without the bit for
 * "offered". So the device has a key of its own, which we write into the packets that we admit.
 * Those also get a tag in tc_index, which survives the unwrapping and which no sender can set.
 */
#include <net/gre.h>
#include <net/ip6_route.h>
#include <net/route.h>

#include "tcprst.h"

#define TUNNEL_TTL	64
#define PROBE_QUESTION	1
#define PROBE_ANSWER	2

struct gre_header {
	__be16 flags;
	__be16 ethertype;
	__be32 key;
};

struct probe {
	u8 kind;
	u8 is_full_size;
};

/* Never 0. The lowest bit is left for "offered". */
static u16 tag_of(const struct tcprst_cluster *cluster)
{
	return (ntohl(cluster->config.device_key) | 0x8000) & ~TCPRST_KEY_OFFERED;
}

bool tcprst_tunnel_admitted(const struct tcprst_cluster *cluster, const struct sk_buff *skb)
{
	return (skb->tc_index & ~TCPRST_KEY_OFFERED) == tag_of(cluster);
}

bool tcprst_tunnel_offered(const struct sk_buff *skb)
{
	return skb->tc_index & TCPRST_KEY_OFFERED;
}

/* Each of the next two takes a packet that starts with GRE, and frees it only on success. */
static int send_ipv4(struct net *net, struct sk_buff *skb, const struct tcprst_flow *question)
{
	struct flowi4 fl4 = {
		.flowi4_proto = IPPROTO_GRE,
		.saddr = question->service[0],
		.daddr = question->client[0],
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
		.protocol = IPPROTO_GRE,
		.saddr = question->service[0],
		.daddr = question->client[0],
	};
	skb_reset_network_header(skb);
	ip_local_out(net, NULL, skb);
	return 0;
}

static int send_ipv6(struct net *net, struct sk_buff *skb, const struct tcprst_flow *question)
{
	struct flowi6 fl6 = { .flowi6_proto = IPPROTO_GRE };
	__be16 length = htons(skb->len);
	struct dst_entry *dst;

	memcpy(&fl6.saddr, question->service, sizeof(fl6.saddr));
	memcpy(&fl6.daddr, question->client, sizeof(fl6.daddr));
	dst = ip6_dst_lookup_flow(net, NULL, &fl6, NULL);
	if (IS_ERR(dst))
		return PTR_ERR(dst);
	skb_dst_set(skb, dst);
	*(struct ipv6hdr *)skb_push(skb, sizeof(struct ipv6hdr)) = (struct ipv6hdr){
		.version = 6,
		.payload_len = length,
		.nexthdr = IPPROTO_GRE,
		.hop_limit = TUNNEL_TTL,
		.saddr = fl6.saddr,
		.daddr = fl6.daddr,
	};
	skb_reset_network_header(skb);
	ip6_local_out(net, NULL, skb);
	return 0;
}

static void answer_probe(struct tcprst_node *node, const struct sk_buff *question,
			 const struct tcprst_segment *outer)
{
	unsigned int length = outer->end - outer->l4, room = LL_MAX_HEADER + sizeof(struct ipv6hdr);
	struct sk_buff *skb = alloc_skb(room + length, GFP_ATOMIC | __GFP_NOWARN);

	if (skb)
		skb_reserve(skb, room);
	if (!skb || skb_copy_bits(question, outer->l4, skb_put(skb, length), length)) {
		tcprst_count(node, TCPRST_DROPPED_KERNEL_ERROR);
		kfree_skb(skb);
		return;
	}
	((struct probe *)(skb->data + sizeof(struct gre_header)))->kind = PROBE_ANSWER;
	skb_reset_transport_header(skb);
	if ((outer->flow.family == 4 ? send_ipv4 : send_ipv6)(node->net, skb, &outer->flow)) {
		tcprst_count(node, TCPRST_DROPPED_NO_ROUTE);
		kfree_skb(skb);
	}
}

/* Being answered here, a probe needs no daemon. */
static unsigned int meet_probe(struct tcprst_node *node, struct sk_buff *skb,
			       const struct tcprst_segment *outer, u32 slot)
{
	unsigned int at = outer->l4 + sizeof(struct gre_header);
	struct probe probe;
	u32 *answers;

	if (at + sizeof(probe) > outer->end || skb_copy_bits(skb, at, &probe, sizeof(probe)))
		return tcprst_drop(node, TCPRST_DROPPED_TRUNCATED);
	if (probe.kind == PROBE_ANSWER) {
		answers = &node->answers.counts[slot][probe.is_full_size & 1];
		WRITE_ONCE(*answers, READ_ONCE(*answers) + 1);	/* only a change matters */
	} else if (probe.kind == PROBE_QUESTION && !skb_is_gso(skb)) {
		answer_probe(node, skb, outer);
	} else {
		return tcprst_drop(node, TCPRST_DROPPED_MALFORMED);
	}
	consume_skb(skb);
	return NF_STOLEN;
}

static unsigned int admit(struct tcprst_node *node, struct sk_buff *skb,
			  const struct tcprst_segment *outer, const struct nf_hook_state *state)
{
	const struct tcprst_cluster *cluster = tcprst_cluster(node);
	struct gre_header *gre;

	if (skb_ensure_writable(skb, outer->l4 + sizeof(*gre)))
		return tcprst_drop(node, TCPRST_DROPPED_KERNEL_ERROR);
	gre = (struct gre_header *)(skb->data + outer->l4);
	skb->tc_index = tag_of(cluster) | (ntohl(gre->key) & TCPRST_KEY_OFFERED);
	skb_postpull_rcsum(skb, gre, sizeof(*gre));
	gre->key = cluster->config.device_key;
	skb_postpush_rcsum(skb, gre, sizeof(*gre));
	tcprst_count(node, TCPRST_TUNNEL_RECEIVED);
	/* The host's input rules will see the segment inside, as they do under eBPF. */
	return tcprst_hand_to_stack(skb, state);
}

static bool is_our_key(const struct tcprst_config *config, __be32 key)
{
	key &= ~htonl(TCPRST_KEY_OFFERED);
	return key == config->keys[0] || key == config->keys[1];
}

static int parse_inner(const struct sk_buff *skb, const struct tcprst_segment *outer,
		       __be16 ethertype, struct tcprst_segment *inner)
{
	if (ethertype != htons(ETH_P_IP) && ethertype != htons(ETH_P_IPV6))
		return -EBADMSG;
	return tcprst_parse(skb, outer->l4 + sizeof(struct gre_header), outer->end,
			    ethertype == htons(ETH_P_IP) ? 4 : 6, inner);
}

/*
 * The host may have GRE tunnels of its own, to a scrubbing service or even to a peer. So we claim
 * only what has our key, or is a peer's keyed probe or segment; the stack judges the rest.
 */
unsigned int tcprst_tunnel_receive(struct tcprst_node *node, struct sk_buff *skb,
				   const struct tcprst_segment *outer,
				   const struct nf_hook_state *state)
{
	const struct tcprst_cluster *cluster = tcprst_cluster(node);
	const struct tcprst_config *config = &cluster->config;
	const struct tcprst_peer *peer;
	struct tcprst_segment inner;
	bool has_key, for_service;
	struct gre_header gre;
	int err;

	if (outer->fragment || outer->flow.family != config->tunnel_family ||
	    memcmp(outer->flow.service, config->local, sizeof(config->local)))
		return NF_ACCEPT;
	if (outer->l4 + sizeof(gre) > outer->end ||
	    skb_copy_bits(skb, outer->l4, &gre, sizeof(gre)) || gre.flags != GRE_KEY)
		return tcprst_deliver(node, TCPRST_DELIVERED_OTHER_GRE);
	has_key = is_our_key(config, gre.key);
	peer = tcprst_find_peer(cluster, outer->flow.client);
	if (!peer && has_key)
		return tcprst_drop(node, TCPRST_DROPPED_TUNNEL_STRANGER);
	if (!peer)
		return tcprst_deliver(node, TCPRST_DELIVERED_OTHER_GRE);
	if (gre.ethertype == htons(ETH_P_802_EX1))
		return has_key ? meet_probe(node, skb, outer, peer->slot) :
				 tcprst_drop(node, TCPRST_DROPPED_TUNNEL_WRONG_KEY);

	err = parse_inner(skb, outer, gre.ethertype, &inner);
	for_service = !err && inner.protocol == IPPROTO_TCP && !inner.fragment &&
		      tcprst_is_service(cluster, &inner.flow);
	if (!has_key)
		return for_service ? tcprst_drop(node, TCPRST_DROPPED_TUNNEL_WRONG_KEY) :
				     tcprst_deliver(node, TCPRST_DELIVERED_OTHER_GRE);
	if (err)
		return tcprst_drop(node, err == -ENODATA ? TCPRST_DROPPED_TRUNCATED :
							   TCPRST_DROPPED_MALFORMED);
	if (!for_service)
		return tcprst_drop(node, TCPRST_DROPPED_TUNNEL_FOREIGN_DESTINATION);
	return admit(node, skb, outer, state);
}
