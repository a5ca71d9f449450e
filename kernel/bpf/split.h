/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The sticky flag of `multipath`: a packet of this connection has come through the tunnel. It stays
 * until a SYN on the same ports, or newer flags, push it out. Asking makes up for one that is lost.
 */
#pragma once

#include "flow_maps.h"

/* The daemon sizes it. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 1);
	__type(key, struct flow);
	__type(value, bool);
} split SEC(".maps");

static __always_inline bool is_split(const struct flow *flow)
{
	return look_up_flow(&split, flow);
}

static __noinline void note_split(const struct flow *flow)
{
	bool flag = true;

	if (!is_split(flow))
		update_flow(&split, flow, &flag, BPF_NOEXIST);
}

static __always_inline void forget_split(const struct flow *flow)
{
	if (is_split(flow))
		delete_flow(&split, flow);
}
