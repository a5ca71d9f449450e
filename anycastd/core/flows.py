"""How nodes name a connection, and a segment of it, to each other and to the kernel."""

import struct
from typing import NamedTuple

from anycastd.core.headers import checksum
from anycastd.core.segment import (
    ACK,
    TCP,
    BadPacket,
    Datagram,
    Malformed,
    Segment,
    echoed_timestamp,
    parse_datagram,
    parse_segment,
)

# struct flow of kernel/bpf/packet.h, and struct question of judge.h.
_FLOW = struct.Struct("!16s16sHHB3x")
_NUMBERS = struct.Struct("!IIIB?2x")

FLOW_LENGTH = _FLOW.size
QUESTION_LENGTH = _FLOW.size + _NUMBERS.size

_FAMILY_AT, _RELEASED = 36, 0x80
_LONGEST_PACKET = 40 + 0xFFFF
_NO_NUMBERS = bytes(_NUMBERS.size)


class LaterFragment(BadPacket):
    """It has nothing to ask about."""


class Stray(NamedTuple):
    """A segment that fits nothing here, and for which no hint helps."""

    packet: bytes
    segment: Segment
    flow: bytes
    question: bytes
    is_translated: bool = False  # NAT answers for its port here

    @classmethod
    def of(cls, packet: bytes, segment: Segment, echo: int | None = None) -> "Stray":
        flow = flow_of(segment)
        numbers = _NUMBERS.pack(
            segment.seq,
            segment.ack or 0,
            echo or 0,
            segment.flags & ~ACK if segment.ack is None else segment.flags,
            echo is not None,
        )
        return cls(packet, segment, flow, flow + numbers)


def read_stray(packet: bytes, *, may_be_cut: bool = False) -> Stray:
    """Raises BadPacket. One whose payload a queue has cut can be reset, but not forwarded."""
    padded = packet.ljust(_LONGEST_PACKET, b"\0") if may_be_cut else packet
    if (segment := parse_segment(padded)) is None:
        raise LaterFragment if parse_datagram(padded).fragment else Malformed("it is not TCP")
    *_, start, end = parse_datagram(padded)
    # A byte more than the queue holds makes a cut packet too big for the tunnel.
    kept, tcp = padded[: min(end, len(packet) + 1)], padded[start:end]
    if segment.is_error:
        return Stray.of(kept, segment)
    is_whole = end <= len(packet) and not segment.fragment
    if is_whole and checksum(tcp, TCP, segment.source, segment.destination):
        raise Malformed("its checksum is wrong")
    return Stray.of(kept, segment, echoed_timestamp(tcp))


def flow_of(segment: Segment) -> bytes:
    return _FLOW.pack(
        segment.source,
        segment.destination,
        segment.source_port,
        segment.destination_port,
        4 if len(segment.source) == 4 else 6,
    )


def flow_without_ports(datagram: Datagram) -> bytes:
    family = 4 if len(datagram.source) == 4 else 6
    return _FLOW.pack(datagram.source, datagram.destination, 0, 0, family)


def release_key(flow: bytes, ack: int) -> bytes:
    """Among the learned, it has the hooks leave strays with about this ACK number to NAT.

    The flow alone would also cover the next connection on these ports, wherever that is.
    """
    return flow[:_FAMILY_AT] + (flow[_FAMILY_AT] | _RELEASED | ack & ~0xFF).to_bytes(4, "little")


def whether_it_exists(flow: bytes) -> bytes:
    """A question without an ACK number, which any socket on these ports fits."""
    return flow + _NO_NUMBERS


def has_ack_number(question: bytes) -> bool:
    return bool(_NUMBERS.unpack_from(question, FLOW_LENGTH)[3] & ACK)
