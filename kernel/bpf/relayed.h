/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Service ports that something other than a plain local socket answers for: NAT, a proxy in the
 * kernel, or a machine that we route to. Their segments fit no socket.
 */
#pragma once

#include "packet.h"

#define MAX_RELAYED 4096
#define RELAYED_QUIET_NS (600 * NS_PER_S)

enum relay {
	/*
	 * Nothing shows us its connections: stateless NAT has no entries, and conntrack's zones hide
	 * theirs. All would look like strays, so we leave the port to the stack.
	 */
	RELAY_UNSEEN,
	/* Conntrack does. They are not homed, so their ACK numbers are no hints. */
	RELAY_TRACKED,
};

/* From a flow with the relay in place of its client, to when we last saw such an answer. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, MAX_RELAYED);
	__type(key, struct flow);
	__type(value, __u64);
} relayed SEC(".maps");

static __always_inline struct flow service_end(const struct flow *flow, enum relay relay)
{
	return (struct flow){ .service = flow->service,
			      .client_port = relay,
			      .service_port = flow->service_port,
			      .family = flow->family };
}

static __noinline void note_relayed(const struct flow *flow, enum relay relay)
{
	struct flow key = service_end(flow, relay);
	__u64 now = bpf_ktime_get_ns();
	__u64 *seen = bpf_map_lookup_elem(&relayed, &key);

	if (!seen)
		bpf_map_update_elem(&relayed, &key, &now, BPF_ANY);
	else if (now - *seen > NS_PER_S)
		*seen = now;
}

static __noinline bool is_relayed(const struct flow *flow, enum relay relay)
{
	struct flow key = service_end(flow, relay);

	return bpf_map_lookup_elem(&relayed, &key);
}

/* Our own TCP answered. Silence alone would not do: the relayed connections may just be idle. */
static __noinline void note_not_relayed(const struct flow *flow)
{
	for (enum relay relay = RELAY_UNSEEN; relay <= RELAY_TRACKED; relay++) {
		struct flow key = service_end(flow, relay);
		__u64 *seen = bpf_map_lookup_elem(&relayed, &key);

		if (seen && is_older(*seen, RELAYED_QUIET_NS))
			bpf_map_delete_elem(&relayed, &key);
	}
}

/* Whether the address is another machine's, to which this host would route the packet. */
static __noinline bool is_routed_on(struct __sk_buff *skb, const struct segment *seg)
{
	struct bpf_fib_lookup route = {
		.family = seg->flow.family == IPV4 ? ADDRESS_FAMILY_IPV4 : ADDRESS_FAMILY_IPV6,
		.l4_protocol = PROTOCOL_TCP,
		.sport = seg->flow.client_port,
		.dport = seg->flow.service_port,
		.ifindex = skb->ifindex,
	};
	long result;

	__builtin_memcpy(route.ipv6_src, &seg->flow.client, sizeof(route.ipv6_src));
	__builtin_memcpy(route.ipv6_dst, &seg->flow.service, sizeof(route.ipv6_dst));
	result = bpf_fib_lookup(skb, &route, sizeof(route), 0);
	return result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH ||
	       result == BPF_FIB_LKUP_RET_FRAG_NEEDED || result == BPF_FIB_LKUP_RET_UNSUPP_LWT;
}
