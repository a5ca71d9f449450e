/* SPDX-License-Identifier: GPL-2.0-only */
/* Finding the kernel's sockets. */
#pragma once

#include "packet.h"

/* Whatever the stack would find for this flow, a listener too. The caller releases it. */
static __noinline struct bpf_sock *find_socket(struct __sk_buff *skb, const struct flow *flow)
{
	struct bpf_sock_tuple tuple;
	__u32 size = fill_tuple(&tuple, flow);

	return bpf_skc_lookup_tcp(skb, &tuple, size, BPF_F_CURRENT_NETNS, 0);
}

enum socket_kind {
	NO_SOCKET,
	ONLY_LISTENER,
	BOUND_SOCKET, /* to a device, so a lookup on another would miss it */
	UNBOUND_SOCKET,
};

__noinline int kind_of_socket(struct __sk_buff *skb, const struct flow *flow)
{
	enum socket_kind kind;
	struct bpf_sock *sk;

	if (!flow || !(sk = find_socket(skb, flow)))
		return NO_SOCKET;
	kind = sk->state == BPF_TCP_LISTEN ? ONLY_LISTENER : sk->bound_dev_if ? BOUND_SOCKET : UNBOUND_SOCKET;
	bpf_sk_release(sk);
	return kind;
}

static __always_inline bool has_socket(struct __sk_buff *skb, const struct flow *flow)
{
	return kind_of_socket(skb, flow) > ONLY_LISTENER;
}

static __always_inline bool has_unbound_socket(struct __sk_buff *skb, const struct flow *flow)
{
	return kind_of_socket(skb, flow) == UNBOUND_SOCKET;
}

/* The connection that sends this packet. */
static __always_inline struct tcp_sock *sender_of(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;

	return sk && (sk = bpf_sk_fullsock(sk)) ? bpf_skc_to_tcp_sock(sk) : NULL;
}

/* As a plain number, for BPF_CORE_READ(): the helpers that cast a socket refuse MPTCP's. */
static __always_inline void *address_of(struct bpf_sock *sk)
{
	void *address = NULL;

	bpf_probe_read_kernel(&address, sizeof(address), &sk);
	return address;
}

/* A listener knows whether it has sent SYN cookies lately. */
static __noinline bool echoes_cookie(const struct segment *seg, struct bpf_sock *listener)
{
	struct tcp_header tcp = {
		.source = seg->flow.client_port,
		.destination = seg->flow.service_port,
		.seq = bpf_htonl(seg->seq),
		.ack = bpf_htonl(seg->ack),
		.flags = seg->flags,
	};
	union {
		struct ipv6_header v6;
		struct ipv4_header v4;
	} ip = { .v6 = { .source = seg->flow.client, .destination = seg->flow.service } };

	if ((seg->flags & (TCP_ACK | TCP_RST)) != TCP_ACK || seg->is_error)
		return false;
	ip.v4.version_length = seg->flow.family << 4;
	if (seg->flow.family == IPV4) {
		ip.v4.source = seg->flow.client.words[0];
		ip.v4.destination = seg->flow.service.words[0];
	}
	return !bpf_tcp_check_syncookie(listener, &ip, sizeof(ip), (void *)&tcp, sizeof(tcp));
}
