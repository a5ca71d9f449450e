"""The eBPF program and the Python decision, on the same generated packets and real sockets."""

import socket
import struct
from collections import Counter
from ipaddress import ip_address

import pytest
import sockets
from bench import DROP, KEY, NEXT, REDIRECT, Bench
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import TCP, IPOption_NOP
from scapy.layers.inet6 import IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, IPv6ExtHdrRouting
from scapy.layers.l2 import GRE
from wire import PUPPET, ip

from anycastd.core import gre
from anycastd.core.decision import Action, Line, decide
from anycastd.core.ranges import SPACE, Span
from anycastd.core.segment import Malformed, Truncated, parse_segment
from anycastd.datapath import firewall
from netns_lab import Lab, Layout
from netns_lab.topology import VIP

# By the client's port: in this node's range at 16 slots, in a peer's, and across the wrap.
CONNECTIONS = {
    40001: Span(0x10000100, 0x10000100 + 500),
    40002: Span(0x00000100, 0x00000100),
    40003: Span(SPACE - 200, 300),
}
DESTINATIONS = {
    4: [VIP[4], VIP[4], VIP[4], "198.51.100.127", "198.51.100.128"],
    6: [VIP[6], VIP[6], VIP[6], "2001:db8:a::ffff", "2001:db8:b::25", f"::ffff:{VIP[4]}"],
}


def conjure(host, family, port, window):
    """An established socket that has sent all of the window, made without a peer."""
    made = sockets.tcp(host, family)
    for option, value in [
        (sockets.TCP_REPAIR, 1),
        (sockets.TCP_REPAIR_QUEUE, sockets.SEND_QUEUE),
        (sockets.TCP_QUEUE_SEQ, struct.pack("I", window.first)),
    ]:
        made.setsockopt(socket.IPPROTO_TCP, option, value)
    made.bind((VIP[family], 80))
    made.connect((PUPPET[family], port))
    made.sendall(bytes(len(window) - 1))
    return made


@pytest.fixture(scope="module")
def node():
    with Lab(Layout(nodes=1)) as lab:
        [node] = lab.nodes
        held = [sockets.listen(node, family) for family in (4, 6)]
        held += [conjure(node, f, *each) for f in (4, 6) for each in CONNECTIONS.items()]
        yield node


edges = [n + step for w in CONNECTIONS.values() for n in (w.first, w.last) for step in (-1, 0, 1)]
edges += [(slot << 24) + step for slot in (0, 1, 2, 16, 32, 128, 240, 255) for step in (-1, 0)]
ack_numbers = st.sampled_from([n % SPACE for n in edges]) | st.integers(0, SPACE - 1)


@st.composite
def packets(draw):
    family = draw(st.sampled_from([4, 6]))
    network = ip(PUPPET[family], draw(st.sampled_from(DESTINATIONS[family])))
    if family == 4:
        network.options = [IPOption_NOP()] * draw(st.sampled_from([0, 0, 0, 4, 40]))
        network.flags = draw(st.sampled_from(["DF"] * 9 + ["MF"]))
    else:
        kinds = [IPv6ExtHdrDestOpt] * 3 + [IPv6ExtHdrRouting, IPv6ExtHdrFragment]
        for _ in range(draw(st.sampled_from([0, 0, 0, 0, 1, 4, 5]))):
            network /= draw(st.sampled_from(kinds))()
    header = TCP(
        sport=draw(st.sampled_from([*CONNECTIONS, 50000])),
        dport=draw(st.sampled_from([80, 80, 80, 80, 81, 82, 7999, 8000, 8100, 8101])),
        seq=draw(st.integers(0, SPACE - 1)),
        ack=draw(ack_numbers),
        flags=draw(st.sampled_from([0x10, 0x10, 0x18, 0x11, 0x04, 0x14]) | st.integers(0, 255)),
        options=[("NOP", None)] * draw(st.sampled_from([0, 12, 40])),
    )
    return family, bytes(network / header / draw(st.binary(max_size=30)))


def python_decides(bench, segment, tunnelled):
    has_socket = (
        str(ip_address(segment.source)) in PUPPET.values()
        and str(ip_address(segment.destination)) in VIP.values()
        and segment.destination_port == 80
    )
    local = CONNECTIONS.get(segment.source_port) if has_socket else None
    return decide(segment, bench.role.view, local=local, tunnelled=tunnelled)


def assert_agrees(bench, packet, result, decision, queued=False, tunnelled=False):
    if decision.action is Action.DELIVER:
        assert (result.verdict, result.packet, result.mark) == (NEXT, packet, 0)
        assert ("delivered_local" in result.counted) == (decision.line is Line.FITS_HERE)
    elif queued:
        assert (result.verdict, result.packet) == (NEXT, packet)
        assert result.mark == firewall.MARK | tunnelled
    elif decision.action is Action.FORWARD:
        peer = bench.role.peers[decision.slot].address
        assert result.verdict == REDIRECT
        assert result.packet == gre.encapsulate(packet, bench.local.packed, peer.packed, KEY)
    else:
        assert result.verdict == DROP
        assert ("dropped_tunnelled_stray" if tunnelled else "dropped_unowned") in result.counted


@pytest.mark.parametrize(
    ("outer", "slots", "queued"), [(4, 16, False), (6, 256, False), (6, 2, False), (4, 16, True)]
)
def test_every_segment_goes_where_python_says(node, outer, slots, queued):
    bench = Bench(node, outer, slots=slots, queue_mark=firewall.MARK if queued else 0)
    lines = Counter()

    @settings(max_examples=1200)
    @given(packets(), st.booleans())
    def agree(drawn, tunnelled):
        family, packet = drawn
        segment = parse_segment(packet)
        if segment is None:
            assert bench.run(packet, family) == (NEXT, packet, set(), 0)
            return
        # No peer tunnels anything else; test_tunnel.py has what becomes of it.
        tunnelled &= not segment.fragment and bench.role.view.services.covers(
            segment.destination, segment.destination_port
        )
        if tunnelled:
            header = GRE(key_present=1, key=KEY, proto=0x0800 if family == 4 else 0x86DD)
            result = bench.run(ip(str(bench.peer), str(bench.local)) / header / packet, outer)
        else:
            result = bench.run(packet, family)
        decision = python_decides(bench, segment, tunnelled)
        assert_agrees(bench, packet, result, decision, queued, tunnelled)
        lines[decision.line] += 1

    agree()
    assert all(lines[line] >= 10 for line in (1, 2, 3, 5, 6)), lines


def test_both_parsers_find_the_same_faults_in_damaged_packets(node):
    bench = Bench(node, 4)
    faults = Counter()
    damage = st.lists(st.tuples(st.integers(1, 110), st.integers(0, 255)), max_size=3)

    @settings(max_examples=2500)
    @given(packets(), damage, st.integers(0, 15), st.sampled_from([0, 0, 0, 1, 10, 30]))
    def agree(drawn, changes, header_words, cut):
        family, whole = drawn
        damaged = bytearray(whole[: max(len(whole) - cut, 20 if family == 4 else 40)])
        for place, value in changes:
            damaged[1 + place % (len(damaged) - 1)] = value
        if family == 4 and header_words % 3 == 1:
            damaged[0] = 0x40 | header_words
        packet = bytes(damaged)
        result = bench.run(packet, family)
        try:
            segment = parse_segment(packet)
        except (Truncated, Malformed) as fault:
            # What is not clearly a service's is left to the stack, which drops it too.
            name = f"dropped_{type(fault).__name__.lower()}"
            assert (result.verdict, result.packet) in [(NEXT, packet), (DROP, packet)]
            assert result.counted <= ({name} if result.verdict == DROP else {"delivered_fragment"})
            faults.update(result.counted)
            return
        if segment is None:
            assert result == (NEXT, packet, set(), 0)
        else:
            verdicts = {Action.DELIVER: NEXT, Action.FORWARD: REDIRECT, Action.UNRESOLVED: DROP}
            assert result.verdict == verdicts[python_decides(bench, segment, False).action]
            assert not result.counted & {"dropped_truncated", "dropped_malformed"}

    agree()
    assert min(faults["dropped_truncated"], faults["dropped_malformed"]) >= 20, faults
