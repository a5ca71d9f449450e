"""A flood of segments that belong to no connection."""

import random
import socket
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

from netns_lab import paced, servers
from netns_lab.paced import Download, Upload
from netns_lab.scale import scaled
from netns_lab.stage import Stage
from netns_lab.topology import FAMILIES, VIP, Lab
from netns_lab.traffic import MIB, Tally

# As docs/limits.md states them: a second, on each node, and a second's worth at once.
_ASKS, _ASKS_BY_PREFIX = 2000, 500
_MOST_GROWTH = 4 * MIB

# In one wave; a second, at most; at once. No emulated daemon is fast enough to spend its budget.
_PACKETS, _RATE, _BURST = scaled((120_000, 40_000, 200), emulated=(600, 30, 6))
_TRANSFERS = scaled(
    [(Download, 320 * MIB), *[(Download, MIB), (Upload, MIB)] * 5],
    emulated=[(Download, 8 * MIB), (Upload, MIB)],
)

# RFC 2544's and RFC 5180's networks for benchmarks. The router notes each segment's sequence
# number as it crosses in the tunnel; the offsets, in bits from the GRE or UDP header, are those of
# the inner source address and of that number.
_ROUTER_RULES = """
table inet junk {
    counter resets {}
    counter tunnelled {}
    counter tunnelled_again {}
    set seen { type mark; size 1000000; flags dynamic; }
    chain note {
        meta mark @seen counter name tunnelled_again
        add @seen { meta mark } counter name tunnelled meta mark set 0
    }
    chain unwrap {
        @th,16,16 0x0800 @th,160,16 0xc612 meta mark set @th,256,32 jump note
        @th,16,16 0x86dd @th,128,32 0x20010002 meta mark set @th,416,32 jump note
    }
    chain unwrap_geneve {
        @th,80,16 0x0800 @th,320,16 0xc612 meta mark set @th,416,32 jump note
        @th,80,16 0x86dd @th,288,32 0x20010002 meta mark set @th,576,32 jump note
    }
    chain watch {
        type filter hook prerouting priority raw - 1;
        ip daddr 198.18.0.0/15 counter name resets drop
        ip6 daddr 2001:2::/32 counter name resets drop
        meta l4proto gre jump unwrap
        udp dport 6081 jump unwrap_geneve
    }
}
"""


def junk_flood(stage: Stage) -> Iterator[Tally]:
    """Random ACKs flood the nodes, from one network and from many, while transfers run."""
    lab = stage.lab
    lab.router.nft(_ROUTER_RULES)
    lab.spray()
    _flood(lab, wave=0, prefixes=256)  # so that each table that it can fill is full
    memory = [stage.cluster.memory(node) for node in lab.nodes if stage.datapath]

    for wave, prefixes, rate in ((1, 256, _ASKS), (2, 1, len(FAMILIES) * _ASKS_BY_PREFIX)):
        with ThreadPoolExecutor(1) as pool:
            flood = pool.submit(_flood_within_budget, stage, wave, prefixes, rate)
            transfers = [
                kind(lab, family, size) for family in FAMILIES for kind, size in _TRANSFERS
            ]
            yield paced.finish(f"{len(FAMILIES) * prefixes} networks", transfers)
            flood.result()

    # On a busy machine, the flood may be too slow for the larger budget.
    is_spent = stage.counters()["dropped_over_budget"] or scaled(False, emulated=True)
    stage.require(is_spent, "no budget was reached")
    seen = _seen(lab)
    stage.require(seen["tunnelled"], "no junk was tunnelled, so none could be twice")
    # On a busy machine a peer can take over a second to answer, and is then offered the segment.
    again = seen["tunnelled_again"] - stage.counters()["tunnel_offered"]
    stage.require(again <= 0, f"{again} were tunnelled twice")
    for node, then in zip(lab.nodes, memory, strict=False):
        growth = stage.cluster.memory(node) - then
        stage.require(growth <= _MOST_GROWTH, f"the daemon of {node.name} grew by {growth} bytes")


def _flood_within_budget(stage: Stage, wave: int, prefixes: int, rate: int) -> None:
    lab = stage.lab
    began, resets_before = time.monotonic(), _seen(lab)["resets"]
    before = [stage.counters(node) for node in lab.nodes]
    _flood(lab, wave, prefixes)
    spent = [stage.counters(node) - then for node, then in zip(lab.nodes, before, strict=True)]
    resets = _seen(lab)["resets"] - resets_before
    allowed = rate * (time.monotonic() - began + 1)
    # The transfers' own asks come from another network, and find their owners.
    asks = max(each["asks"] - each["owners_found"] for each in spent)
    stage.require(asks <= allowed, f"a node asked {asks} times, and may {allowed:.0f}")
    stage.require(resets <= allowed * len(lab.nodes), f"the junk drew {resets} resets")
    # Emulated daemons can be late with every answer, and without answers no reset is due.
    withheld = sum(each["resets_withheld"] for each in spent)
    stage.require(
        resets or scaled(0, emulated=withheld), f"the junk drew no reset; {withheld} were withheld"
    )


def _seen(lab: Lab) -> dict[str, int]:
    return lab.router.nft_counters("junk")


def _flood(lab: Lab, wave: int, prefixes: int) -> None:
    """Each packet has a sequence number of its own."""
    rng = random.Random(wave)
    with lab.client.entered():
        raw4 = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
        raw6 = socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_RAW)
    vip4, vip6 = (ip_address(VIP[family]).packed for family in FAMILIES)
    began = time.monotonic()
    with raw4, raw6:
        for number in range(0, _PACKETS, 2):
            prefix, host, seq = rng.randrange(prefixes), rng.randrange(256), wave << 24 | number
            source = bytes([198, 18, prefix, host])
            header = struct.pack("!BxH4xBB2x", 0x45, 40, 64, socket.IPPROTO_TCP)
            raw4.sendto(header + _ack(rng, source + vip4, seq), (VIP[4], 0))
            source = struct.pack("!IH9xB", 0x20010002, prefix, host)
            header = struct.pack("!IHBB", 6 << 28, 20, socket.IPPROTO_TCP, 64)
            raw6.sendto(header + _ack(rng, source + vip6, seq + 1), (VIP[6], 0))
            if number % _BURST == 0:
                time.sleep(max(began + number / _RATE - time.monotonic(), 0))


def _ack(rng: random.Random, addresses: bytes, seq: int) -> bytes:
    """The addresses, and a TCP header with the right checksum."""
    port, ack = rng.randrange(1024, 65536), rng.getrandbits(32)
    head = addresses + struct.pack("!HHIIHH", port, servers.HTTP_PORT, seq, ack, 0x5010, 512)
    checksum = -(int.from_bytes(head) + socket.IPPROTO_TCP + 20) % 0xFFFF
    return head + struct.pack("!HH", checksum, 0)
