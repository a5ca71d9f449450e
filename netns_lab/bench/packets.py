"""Segments of connections that do not exist, for the parts that only count forwarding."""

import struct
from ipaddress import ip_address

from anycastd.core import headers
from anycastd.core.flows import Ends
from anycastd.core.ranges import SPACE, RangePlan
from anycastd.core.segment import ACK, TCP
from netns_lab.topology import VIP

FIRST_CLIENT = {4: ip_address("100.64.0.0"), 6: ip_address("2001:db8:f::")}
SOURCE_PORT, PORT = 40000, 80

_TCP = struct.Struct("!HHIIBBH4x")
_TIMESTAMPS = bytes([1, 1, 8, 10]) + bytes(8)


def ack_of_slot(slot: int, slots: int, origin_key: bytes, family: int, client: int = 0) -> int:
    """Of the connection of that client after the first."""
    ends = Ends(FIRST_CLIENT[family] + client, SOURCE_PORT, ip_address(VIP[family]), PORT)
    position = RangePlan(slots).start_window(slot).first + 1000
    return (ends.origins(origin_key).sequence + position) % SPACE


def segment(
    family: int, ack: int, *, port: int = PORT, address: str | None = None, payload: int = 0
) -> bytes:
    ends = FIRST_CLIENT[family].packed, ip_address(address or VIP[family]).packed
    tcp = _TCP.pack(SOURCE_PORT, port, 1, ack, 8 << 4, ACK, 500) + _TIMESTAMPS + bytes(payload)
    total = headers.checksum(tcp, TCP, *ends)
    return headers.wrap(tcp[:16] + total.to_bytes(2) + tcp[18:], TCP, *ends)
