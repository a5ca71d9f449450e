/* SPDX-License-Identifier: GPL-2.0-only */
/* Getting a tunnelled packet past rp_filter. anycastd/datapath/reverse_path.py has the reasons. */
#pragma once

#include "laps.h"
#include "tunnel.h"

#define LOOPBACK_IFINDEX 1

/* GO_ON, unless the packet is to arrive again: on the interface that leads to its sender. */
__noinline int satisfy_rp_filter(struct __sk_buff *skb, const struct segment *seg)
{
	struct bpf_fib_lookup route = {
		.family = ADDRESS_FAMILY_IPV4,
		.tot_len = 1, /* or the packet's own length is held against the MTU */
		.ifindex = LOOPBACK_IFINDEX,
	};
	long result;

	if (!seg || !host.filters_reverse_path || seg->flow.family != IPV4)
		return GO_ON;
	route.ipv4_src = seg->flow.service.words[0];
	/* An error's sender is not the client. */
	if (bpf_skb_load_bytes(skb, seg->l3 + offsetof(struct ipv4_header, source), &route.ipv4_dst,
			       sizeof(route.ipv4_dst)))
		return GO_ON;
	result = bpf_fib_lookup(skb, &route, sizeof(route), 0);
	if ((result && result != BPF_FIB_LKUP_RET_NO_NEIGH) || route.ifindex == skb->ifindex)
		return GO_ON;
	if (ensure_ethernet_header(skb, seg->l3) || set_ethertype(skb, ETHERNET_LEN, IPV4))
		return drop(DROPPED_KERNEL_ERROR);
	tag_lap(skb, seg, 0);
	return bpf_redirect(route.ifindex, BPF_F_INGRESS);
}
