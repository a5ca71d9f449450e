"""The packets that the daemon itself sends: through the tunnel, and resets to clients."""

import errno
import socket
import struct
from collections import Counter

from anycastd.core import gre
from anycastd.datapath.interface import Role
from anycastd.datapath.network import SOCKET_FAMILIES, Network, allow_any_address

_BUFFER_BYTES = 4 << 20
_SO_SNDBUFFORCE = 32
_IP_PKTINFO = 8

# Not a full buffer, which comes and goes.
_NO_WAY = {errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EINVAL, errno.EPERM}
_DROPPED_BY_ERROR = {
    errno.EMSGSIZE: "dropped_too_big",
    errno.ENETUNREACH: "dropped_no_route",
    errno.EHOSTUNREACH: "dropped_no_route",
}


class Sender:
    def __init__(self, role: Role, counters: Counter[str]) -> None:
        self._counters = counters
        self._role = role
        self._local = role.node.local_address.packed
        self._peers = {
            slot: (peer.address.packed, (str(peer.address), 0)) for slot, peer in role.peers.items()
        }
        self._mtu = self._largest_inner = 0
        self._tunnel = _raw_socket(role.tunnel_family)
        self._tunnel.bind((str(role.node.local_address), 0))
        self._to_clients = {family: _raw_socket(family) for family in role.view.services.families}

    def follow(self, network: Network) -> None:
        self._mtu = self._role.tunnel_mtu(network)
        room = self._mtu - gre.overhead(self._role.tunnel_family)
        self._largest_inner = min(room, gre.MAX_INNER_LENGTH)

    def forward(self, slot: int, packet: bytes) -> None:
        self._counters[self._tunnel_to(slot, packet, self._role.tunnel_key) or "tunnel_sent"] += 1

    def offer(self, slot: int, packet: bytes) -> None:
        key = self._role.tunnel_key | gre.OFFERED
        self._counters[self._tunnel_to(slot, packet, key) or "tunnel_offered"] += 1

    def probe(self, slot: int, *, full_size: bool) -> bool:
        peer, socket_address = self._peers[slot]
        packet = gre.probe(
            self._local, peer, self._role.tunnel_key, self._mtu if full_size else None
        )
        try:
            self._tunnel.sendto(packet, socket_address)
        except OSError as error:
            return error.errno not in _NO_WAY
        return True

    def send_reset(self, packet: bytes) -> None:
        # Routing does not read our header, and a host may route by the service's address.
        if (family := packet[0] >> 4) == 4:
            source = (socket.IPPROTO_IP, _IP_PKTINFO, struct.pack("4x4s4x", packet[12:16]))
            client = socket.inet_ntop(socket.AF_INET, packet[16:20])
        else:
            source = (socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, struct.pack("16s4x", packet[8:24]))
            client = socket.inet_ntop(socket.AF_INET6, packet[24:40])
        try:
            self._to_clients[family].sendmsg([packet], [source], 0, (client, 0))
        except OSError as error:
            self._counters[_counter_for(error)] += 1
        else:
            self._counters["resets_sent"] += 1

    def _tunnel_to(self, slot: int, packet: bytes, key: int) -> str | None:
        """Returns the counter of what went wrong."""
        if slot not in self._peers:  # chosen by the hooks that we replaced
            return "dropped_no_route"
        if len(packet) > self._largest_inner:
            return "dropped_too_big"
        peer, socket_address = self._peers[slot]
        try:
            self._tunnel.sendto(gre.encapsulate(packet, self._local, peer, key), socket_address)
        except OSError as error:
            return _counter_for(error)
        return None


def _counter_for(error: OSError) -> str:
    return _DROPPED_BY_ERROR.get(error.errno or 0, "dropped_kernel_error")


def _raw_socket(family: int) -> socket.socket:
    # IPPROTO_RAW only sends. A socket for GRE would also get a copy of all that arrives.
    made = socket.socket(SOCKET_FAMILIES[family], socket.SOCK_RAW, socket.IPPROTO_RAW)
    made.setblocking(False)
    made.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _BUFFER_BYTES)
    allow_any_address(made)
    return made
