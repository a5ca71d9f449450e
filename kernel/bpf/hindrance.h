/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What we have learned of a firewall that stands between us and the request sockets. If neither of
 * the packets that can retire one gets through, a homed handshake never ends; so when that goes on
 * and no swap succeeds, we stop homing for a while.
 */
#pragma once

#include "kernel_types.h"

#define HINDRANCE_PATIENCE_NS (2 * NS_PER_S)
#define HOMING_PAUSE_NS (600 * NS_PER_S)

struct {
	__u64 failing_since;
	__u64 paused_at;
	bool only_syns_retire;
} hindrance;

static __always_inline void note_syn_hindered(void)
{
	hindrance.only_syns_retire = false;
	if (!hindrance.failing_since || is_older(hindrance.failing_since, HOMING_PAUSE_NS))
		hindrance.failing_since = bpf_ktime_get_ns();
	else if (is_older(hindrance.failing_since, HINDRANCE_PATIENCE_NS))
		hindrance.paused_at = bpf_ktime_get_ns();
}

static __always_inline void note_swap_worked(void)
{
	if (hindrance.failing_since) /* spare the other CPUs' caches a write */
		hindrance.failing_since = hindrance.paused_at = 0;
}

static __always_inline bool homing_is_paused(void)
{
	return hindrance.paused_at && !is_older(hindrance.paused_at, HOMING_PAUSE_NS);
}
