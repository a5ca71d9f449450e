"""What the eBPF hooks and the module must both do, with the counters that show it."""

from ipaddress import ip_address

import positions
from bench import SECRETS, ends, from_peer, peers_tunnel
from scapy.layers.inet import IP, TCP, UDP, fragment
from scapy.layers.inet6 import IPv6ExtHdrFragment, fragment6
from wire import PUPPET, ip

from anycastd.core.decision import Action, decide, follow
from anycastd.core.segment import parse_segment
from anycastd.core.tunnel import End, Tunnel
from netns_lab.topology import VIP

STRANGER = {4: "203.0.113.7", 6: "2001:db8:bad::7"}


def geneve_cases(role, family):
    """Packets for a node that accepts only Geneve."""
    segment = positions.placed(ip(PUPPET[family], VIP[family]) / TCP(dport=80, flags="A", ack=5))
    local, peer = ends(role)
    sound = from_peer(role, segment)
    udp = len(sound) - len(segment) - 28

    def changed(at):
        return sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]

    def sent(by, to=local):
        return Tunnel("geneve", SECRETS[0], by, 6081).wrap(bytes(segment), to)

    stranger = ip_address(STRANGER[role.tunnel_family]).packed
    wrong_tag = "dropped_tunnel_wrong_key"
    return [
        (sound, "tunnel_received queued"),
        (changed(udp), "tunnel_received queued"),  # NAT may change the source port
        (from_peer(role, segment, secret=SECRETS[1]), "tunnel_received queued"),
        (from_peer(role, segment, offered=True), "tunnel_received dropped_offered"),
        # With a peer's address, and all that can be read off the wire.
        (from_peer(role, segment, secret=b"guessed"), wrong_tag),
        (changed(udp + 20), wrong_tag),
        (changed(len(sound) - 20), wrong_tag),  # the client's port
        (changed(len(sound) - 9), wrong_tag),  # the ACK number
        (sound[: udp + 18] + b"\2" + sound[udp + 19 :], wrong_tag),
        (sent(End(peer.address, 15)), wrong_tag),
        (sent(peer, End(local.address, 15)), wrong_tag),
        (peers_tunnel(role, b"guessed").probe(local), wrong_tag),
        (sent(End(stranger, peer.slot)), "dropped_tunnel_stranger"),
        (
            from_peer(role, ip(PUPPET[family], STRANGER[family]) / TCP()),
            "dropped_tunnel_foreign_destination",
        ),
        (
            from_peer(role, ip(PUPPET[family], VIP[family]) / UDP()),
            "dropped_tunnel_foreign_destination",
        ),
        (changed(udp + 14), "delivered_other_tunnel"),  # the network's number
        (changed(udp + 3), ""),  # the port
        (from_peer(role, segment, encapsulation="gre"), ""),
    ]


def fragment_cases(role, family):
    """Packets in order, each with the action and the slot that Python gives it."""

    def pieces(source=PUPPET[family], **fields):
        network = ip(source, VIP[family])
        segment = positions.placed(network / TCP(**{"dport": 80, "flags": "A"} | fields))[TCP]
        segment /= bytes(100)
        if family == 4:
            return list(map(bytes, fragment(IP(bytes(network / segment)), 64)))
        return list(map(bytes, fragment6(network / IPv6ExtHdrFragment() / segment, 112)))

    last = role.config.slots - 1
    yield pieces()[1], follow(None, role.view)
    for fields in (
        {"ack": 5},
        {"ack": last << 28},
        {"dport": 22},
        {"ack": 7 << 28},
        {"flags": "S"},
    ):
        first, later = pieces(**fields)
        decision = decide(parse_segment(first), role.view)
        yield first, (decision.action, decision.slot)
        yield later, follow(decision, role.view)
        yield pieces(STRANGER[family])[1], (Action.DELIVER, None)
