/* SPDX-License-Identifier: GPL-2.0-only */
/* What a director's table holds. */
#pragma once

#include "cluster.h"
#include "tables.h"

#define OURSELVES (MAX_PEERS - 1) /* the number of the server on this very host */

/* Beside the server's number. */
#define ROW_SHIFTED 0x8000 /* new connections go to the standby */
#define ROW_UNFIT 0x4000 /* no server is healthy, and this one only gets what nobody else takes */
#define ROW_DETOUR 0x2000 /* the first hop does not reach it, so the cluster's tunnel has to */

struct row {
	__u16 server;
	__u16 previous; /* with a single server, the same */
} __attribute__((aligned(4)));

static __always_inline __u32 hash_for_row(const struct flow *flow, __u8 protocol, bool is_fragment)
{
	return hash_of_flow(site.hash_keys, site.hash_fields, flow, protocol, is_fragment);
}

static __always_inline struct row row_for(__u32 hash)
{
	const struct row *row = row_at(hash, site.rows);

	return row ? *row : (struct row){ settings.slot, settings.slot };
}
