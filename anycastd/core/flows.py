"""How nodes name a connection, and a segment of it, to each other and to the kernel."""

import struct
from typing import NamedTuple

from anycastd.core.headers import tcp_checksum
from anycastd.core.segment import (
    ACK,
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

_LONGEST_PACKET = 40 + 0xFFFF
_NO_NUMBERS = bytes(_NUMBERS.size)


class Stray(NamedTuple):
    """A segment that fits nothing here, and for which no hint helps."""

    packet: bytes
    segment: Segment
    flow: bytes
    question: bytes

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
        raise Malformed("it is not TCP")
    *_, start, end = parse_datagram(padded)
    tcp = padded[start:end]
    if end <= len(packet) and tcp_checksum(segment.source, segment.destination, tcp):
        raise Malformed("its checksum is wrong")
    # A byte more than the queue holds makes a cut packet too big for the tunnel.
    return Stray.of(padded[: min(end, len(packet) + 1)], segment, echoed_timestamp(tcp))


def flow_of(segment: Segment) -> bytes:
    return _FLOW.pack(
        segment.source,
        segment.destination,
        segment.source_port,
        segment.destination_port,
        4 if len(segment.source) == 4 else 6,
    )


def whether_it_exists(flow: bytes) -> bytes:
    """A question without an ACK number, which any socket on these ports fits."""
    return flow + _NO_NUMBERS


def has_ack_number(question: bytes) -> bool:
    return bool(_NUMBERS.unpack_from(question, FLOW_LENGTH)[3] & ACK)
