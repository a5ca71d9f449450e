/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Maps whose key is a flow. Linux 6.1 takes no key from memory that a global function was given, so
 * there these copy it to the stack.
 */
#pragma once

#include "packet.h"

static __noinline void *look_up_copy(void *map, const struct flow *flow)
{
	struct flow key = *flow;

	return bpf_map_lookup_elem(map, &key);
}

static __always_inline void *look_up_flow(void *map, const struct flow *flow)
{
	return IS_RECENT_KERNEL ? bpf_map_lookup_elem(map, flow) : look_up_copy(map, flow);
}

static __noinline long update_flow(void *map, const struct flow *flow, const void *value, __u64 flags)
{
	struct flow key = *flow;

	return bpf_map_update_elem(map, &key, value, flags);
}

static __noinline long delete_flow(void *map, const struct flow *flow)
{
	struct flow key = *flow;

	return bpf_map_delete_elem(map, &key);
}
