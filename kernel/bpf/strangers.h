/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Notes of flows of which this host knows nothing at all: no socket, no recent close, no NAT and no
 * route onward. Finding that out takes six lookups, which a connection's later strays are spared.
 *
 * A socket may be bound to a device, so a note holds only for the interface that it was made on.
 *
 * Only a SYN can change it, and a SYN erases the note. Should one be wrong all the same, it is no
 * worse than any wrong hint: the peer asks, and what comes back through the tunnel ignores notes.
 */
#pragma once

#include "cluster.h"

#define STRANGER_BITS 14
#define STRANGER_AGE_BITS 7 /* 128 jiffies: from 0.13 to 1.3 s */

/* A note is one word, so it needs no lock. A newer one may take its place at any time. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1 << STRANGER_BITS);
	__type(key, __u32);
	__type(value, __u64);
} strangers SEC(".maps");

struct stranger_note {
	volatile __u64 *place;
	__u64 word;
};

static __always_inline __u32 note_period(void)
{
	return bpf_jiffies64() >> STRANGER_AGE_BITS;
}

/* By the hash NH (Black and others, 1999): two flows collide under one key in 2^32 at most. */
static __always_inline struct stranger_note stranger_note_for(const struct flow *flow, __u64 ifindex)
{
	const __u32 *words = (const __u32 *)flow;
	__u64 hash = 0;
	__u32 index;

#pragma unroll
	for (__u32 i = 0; i < sizeof(*flow) / 4; i += 2)
		hash += (__u64)(words[i] + settings.stranger_keys[i]) *
			(words[i + 1] + settings.stranger_keys[i + 1]);
	index = hash * 0x9e3779b97f4a7c15 >> (64 - STRANGER_BITS);
	return (struct stranger_note){ bpf_map_lookup_elem(&strangers, &index),
				       hash + (ifindex << 32 | note_period()) };
}

static __noinline void note_stranger(const struct flow *flow, __u32 ifindex)
{
	struct stranger_note note = stranger_note_for(flow, ifindex);

	if (note.place)
		*note.place = note.word;
}

static __noinline void forget_stranger(const struct flow *flow)
{
	struct stranger_note note = stranger_note_for(flow, 0);

	if (note.place && *note.place) /* spare the other CPUs' caches a write */
		*note.place = 0;
}

static __always_inline bool is_noted_stranger(const struct flow *flow, __u32 ifindex)
{
	struct stranger_note note = stranger_note_for(flow, ifindex);

	return note.place && *note.place == note.word;
}
