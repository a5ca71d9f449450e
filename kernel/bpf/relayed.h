/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Service ports that something other than our own TCP answers for: a machine that we route to, or
 * a SYN proxy. Their connections fit no socket here and would all look like strays, so we leave
 * such a port to the stack, as if we were not loaded.
 */
#pragma once

#include "packet.h"

#define MAX_RELAYED 4096
#define RELAYED_QUIET_NS (600 * NS_PER_S)

/* From a flow without its client to when we last saw such an answer. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, MAX_RELAYED);
	__type(key, struct flow);
	__type(value, __u64);
} relayed SEC(".maps");

static __always_inline struct flow service_end(const struct flow *flow)
{
	return (struct flow){
		.service = flow->service, .service_port = flow->service_port, .family = flow->family
	};
}

static __noinline void note_relayed(const struct flow *flow)
{
	struct flow key = service_end(flow);
	__u64 now = bpf_ktime_get_ns();
	__u64 *seen = bpf_map_lookup_elem(&relayed, &key);

	if (!seen)
		bpf_map_update_elem(&relayed, &key, &now, BPF_ANY);
	else if (now - *seen > NS_PER_S)
		*seen = now;
}

static __noinline bool is_relayed(const struct flow *flow)
{
	struct flow key = service_end(flow);

	return bpf_map_lookup_elem(&relayed, &key);
}

/* Our own TCP answered. Silence alone would not do: the relayed connections may just be idle. */
static __noinline void note_not_relayed(const struct flow *flow)
{
	struct flow key = service_end(flow);
	__u64 *seen = bpf_map_lookup_elem(&relayed, &key);

	if (seen && is_older(*seen, RELAYED_QUIET_NS))
		bpf_map_delete_elem(&relayed, &key);
}
