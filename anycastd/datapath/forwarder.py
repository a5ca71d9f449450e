"""Forwarding by the daemon, for the datapaths whose hooks only divert strays."""

import errno
import socket
from collections import Counter

from anycastd.core import gre
from anycastd.core.decision import Line, decide
from anycastd.core.segment import Malformed, Truncated, parse_segment
from anycastd.datapath.interface import Role
from anycastd.datapath.network import Network

_BUFFER_BYTES = 4 << 20
_SO_SNDBUFFORCE = 32
_IPV6_FREEBIND = 78

_DROPPED_BY_LINE = {Line.CAME_THROUGH_TUNNEL: "dropped_tunnelled_stray"}
_DROPPED_BY_ERROR = {
    errno.EMSGSIZE: "dropped_too_big",
    errno.ENETUNREACH: "dropped_no_route",
    errno.EHOSTUNREACH: "dropped_no_route",
}


class Forwarder:
    def __init__(self, role: Role) -> None:
        self.counters: Counter[str] = Counter()
        self._role = role
        self._local = role.node.local_address.packed
        self._peers = {
            slot: (peer.address.packed, (str(peer.address), 0)) for slot, peer in role.peers.items()
        }
        self._largest_inner = 0
        # IPPROTO_RAW only sends. A socket for GRE would also get a copy of all that arrives.
        family = socket.AF_INET if role.tunnel_family == 4 else socket.AF_INET6
        self._socket = socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _BUFFER_BYTES)
        if family == socket.AF_INET6:  # at boot, the address may still be tentative
            self._socket.setsockopt(socket.IPPROTO_IPV6, _IPV6_FREEBIND, 1)
        self._socket.bind((str(role.node.local_address), 0))

    def follow(self, network: Network) -> None:
        role = self._role
        self._largest_inner = role.tunnel_mtu(network) - gre.overhead(role.tunnel_family)

    def handle(self, packet: bytes, tunnelled: bool) -> None:
        """Takes a packet that the hooks found to fit nothing here."""
        self.counters[self._forward(packet, tunnelled)] += 1

    def _forward(self, packet: bytes, tunnelled: bool) -> str:
        try:
            segment = parse_segment(packet)
        except Truncated:
            was_cut_by_queue = len(packet) == gre.MAX_INNER_LENGTH
            return "dropped_too_big" if was_cut_by_queue else "dropped_truncated"
        except Malformed:
            return "dropped_malformed"
        if segment is None:
            return "dropped_malformed"
        line, _, slot = decide(segment, self._role.view, tunnelled=tunnelled)
        if slot is None:
            return _DROPPED_BY_LINE.get(line, "dropped_unowned")
        if len(packet) > self._largest_inner:
            return "dropped_too_big"
        peer, socket_address = self._peers[slot]
        try:
            self._socket.sendto(
                gre.encapsulate(packet, self._local, peer, self._role.tunnel_key), socket_address
            )
        except OSError as error:
            return _DROPPED_BY_ERROR.get(error.errno or 0, "dropped_kernel_error")
        return "tunnel_sent"
