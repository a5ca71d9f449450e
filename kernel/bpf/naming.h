/* SPDX-License-Identifier: GPL-2.0-only */
/* Which node a segment names in its TCP options. anycastd/core/naming.py states the same rules. */
#pragma once

#include "options.h"
#include "origin.h"
#include "policy.h"

/* From here on, SACK blocks may have crowded our option out. The timestamp then stands in. */
#define FULL_HEADER_LEN 56

__noinline int read_name(struct __sk_buff *skb, struct segment *seg)
{
	struct options options;
	bool by_option;

	if (!seg || seg->is_error || !seg->has_ports)
		return 0;
	by_option = has_policy(&seg->flow, BY_OPTION);
	parse_options(skb, seg, &options);
	if (by_option && options.named) {
		seg->is_named = options.named <= slot_count();
		seg->named = options.named - 1;
	} else if (options.tsval_at && has_ack_number(seg) &&
		   (!by_option || seg->header_length >= FULL_HEADER_LEN)) {
		__u32 position = options.tsecr - clock_origin(origins_of(&seg->flow));

		seg->is_named = true;
		seg->named = slot_at(position);
		seg->is_named_late = !by_option && position - range_start(seg->named) >= high_water_mark();
	}
	return 0;
}

static __always_inline bool is_named(const struct segment *seg)
{
	return settings.any_policy & BY_NAME && seg->is_named;
}

static __always_inline bool names_us(const struct segment *seg)
{
	return is_named(seg) && seg->named == settings.slot;
}
