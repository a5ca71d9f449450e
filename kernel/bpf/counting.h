/* SPDX-License-Identifier: GPL-2.0-only */
/* Counting, for a program that has just defined its `enum counter`. */
#pragma once

#include "kernel_types.h"

#define MAX_COUNTERS 128

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, MAX_COUNTERS);
	__type(key, __u32);
	__type(value, __u64);
} counters SEC(".maps");

static __always_inline void count(enum counter counter)
{
	__u32 key = counter;
	__u64 *value = bpf_map_lookup_elem(&counters, &key);

	if (value)
		*value += 1;
}

/* Each stage returns a hook's verdict, or this. */
#define GO_ON (-2)

static __always_inline int deliver(enum counter reason)
{
	count(reason);
	return HOOK_NEXT;
}

static __always_inline int drop(enum counter reason)
{
	count(reason);
	return HOOK_DROP;
}
