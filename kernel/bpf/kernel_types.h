/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The few kernel types and kfuncs that we use. libbpf relocates each field against the running
 * kernel's BTF, so neither their order nor their offsets here matter, and one object file serves
 * every kernel.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <linux/types.h>
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_endian.h>

/* Newer than the uapi headers of the oldest distribution that builds us. */
#define HOOK_NEXT (-1)
#define HOOK_DROP 2
#define ADJ_ROOM_DECAP_IPV4 (1ULL << 7)
#define ADJ_ROOM_DECAP_IPV6 (1ULL << 8)
#define FIB_LOOKUP_SKIP_NEIGH (1U << 2)

#define NS_PER_US 1000ULL
#define NS_PER_MS 1000000ULL
#define NS_PER_S 1000000000ULL

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct netns_ipv4 {
	__u8 sysctl_tcp_syncookies;
	__u8 sysctl_tcp_ecn;
	__u8 sysctl_tcp_synack_retries;
};

struct nf_tcp_net {
	__u8 tcp_be_liberal;
};

struct nf_ip_net {
	struct nf_tcp_net tcp;
};

struct netns_ct {
	struct nf_ip_net nf_ct_proto;
};

struct net {
	__u64 net_cookie;
	struct netns_ipv4 ipv4;
	struct netns_ct ct;
};

typedef struct {
	struct net *net;
} possible_net_t;

struct net_device {
	unsigned short type;
	possible_net_t nd_net;
};

struct sk_buff {
	struct net_device *dev;
	struct sock *sk;
	unsigned long _nfct;
	__u8 active_extensions;
	__u8 ip_summed : 2;
	__u8 encapsulation : 1;
};

struct in6_addr {
	__be32 words[4];
};

struct sock_common {
	int skc_bound_dev_if;
	__u16 skc_num;
	__be16 skc_dport;
	__be32 skc_rcv_saddr;
	struct in6_addr skc_v6_rcv_saddr;
	possible_net_t skc_net;
	struct sock *skc_listener;
	__u32 skc_tw_snd_nxt;
	__u32 skc_tw_rcv_nxt;
};

struct inet_timewait_sock {
	__u8 tw_substate;
};

struct sock {
	struct sock_common __sk_common;
	__u32 sk_ack_backlog;
	__u32 sk_max_ack_backlog;
	__u32 sk_mark;
};

struct request_sock_queue {
	__u8 rskq_defer_accept;
};

struct inet_connection_sock {
	struct request_sock_queue icsk_accept_queue;
	__u8 icsk_syn_retries;
};

struct tcp_sock {
	__u32 snd_una;
	__u32 write_seq;
	__u32 max_window;
	__u32 rcv_nxt;
	__u32 rcv_wnd;
	__u64 bytes_acked;
	__u64 bytes_received;
	bool is_mptcp;
	void *smc_hs_congested;
};

struct request_sock {
	struct sock_common __req_common;
	__u16 mss;
	__u8 num_timeout : 7;
	__u32 ts_recent;
	struct saved_syn *saved_syn;
};

struct inet_request_sock {
	struct request_sock req;
	__u16 snd_wscale : 4, rcv_wscale : 4, tstamp_ok : 1, sack_ok : 1, wscale_ok : 1, ecn_ok : 1,
		smc_ok : 1;
	__u32 ir_mark;
};

struct tcp_request_sock {
	struct inet_request_sock req;
	__u64 snt_synack;
	bool req_usec_ts;
	bool accecn_ok;
	__u32 rcv_isn;
	__u32 snt_isn;
	__u32 ts_off;
};

struct nf_conntrack_zone {
	__u16 id;
};

struct ip_ct_tcp_state {
	__u32 td_end;
	__u32 td_maxwin;
	__u8 flags;
};

struct ip_ct_tcp {
	struct ip_ct_tcp_state seen[2];
	__u8 state;
};

union nf_conntrack_proto {
	struct ip_ct_tcp tcp;
};

struct nf_conn {
	struct nf_conntrack_zone zone;
	unsigned long status;
	__u32 mark;
	union nf_conntrack_proto proto;
};

#pragma clang attribute pop

/* Relocated too: not every kernel has it. */
enum bpf_adj_room_flags___ours { BPF_F_ADJ_ROOM_DECAP_L4_UDP___ours };

/* Arguments of kfuncs: their layout is the kernel's interface, and is not relocated. */
struct bpf_tcp_req_attrs {
	__u32 rcv_tsval;
	__u32 rcv_tsecr;
	__u16 mss;
	__u8 rcv_wscale;
	__u8 snd_wscale;
	__u8 ecn_ok;
	__u8 wscale_ok;
	__u8 sack_ok;
	__u8 tstamp_ok;
	__u8 usec_ts_ok;
	__u8 reserved[3];
};

struct bpf_ct_opts {
	__s32 netns_id;
	__s32 error;
	__u8 l4proto;
	__u8 dir;
	__u8 reserved[2];
};

struct nf_conn___init {
	struct nf_conn ct;
};

extern void *bpf_cast_to_kern_ctx(void *ctx) __ksym;
extern void *bpf_rdonly_cast(const void *object, __u32 btf_id) __ksym;
extern int bpf_sk_assign_tcp_reqsk(struct __sk_buff *skb, struct sock *listener,
				   struct bpf_tcp_req_attrs *attrs, int size) __ksym;

/* These live in nf_conntrack, which may be a module that is not loaded. */
extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *skb, struct bpf_sock_tuple *tuple,
					 __u32 tuple_size, struct bpf_ct_opts *opts,
					 __u32 opts_size) __ksym __weak;
extern struct nf_conn___init *bpf_skb_ct_alloc(struct __sk_buff *skb, struct bpf_sock_tuple *tuple,
					       __u32 tuple_size, struct bpf_ct_opts *opts,
					       __u32 opts_size) __ksym __weak;
extern struct nf_conn *bpf_ct_insert_entry(struct nf_conn___init *entry) __ksym __weak;
extern void bpf_ct_set_timeout(struct nf_conn___init *entry, __u32 ms) __ksym __weak;
extern int bpf_ct_set_status(const struct nf_conn___init *entry, __u32 status) __ksym __weak;
extern int bpf_ct_change_timeout(struct nf_conn *entry, __u32 ms) __ksym __weak;
extern void bpf_ct_release(struct nf_conn *entry) __ksym __weak;

#define kernel_cast(type, pointer) ((type *)bpf_rdonly_cast(pointer, bpf_core_type_id_kernel(type)))

/* Signed, because another CPU may have written a time that is later than our reading. */
static __always_inline bool is_older(__u64 when, __s64 age_ns)
{
	return (__s64)(bpf_ktime_get_ns() - when) > age_ns;
}

static __always_inline struct sk_buff *kernel_skb(struct __sk_buff *skb)
{
	return bpf_cast_to_kern_ctx(skb);
}

static __always_inline struct net *kernel_net(struct __sk_buff *skb)
{
	return kernel_skb(skb)->dev->nd_net.net;
}
