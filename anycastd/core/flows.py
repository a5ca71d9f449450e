"""How nodes name a connection, and a segment of it, to each other and to the kernel."""

import struct
from ipaddress import ip_address
from typing import NamedTuple

from anycastd.core.headers import checksum
from anycastd.core.origin import Origins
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
from anycastd.core.services import Address, endpoint

# struct flow of kernel/bpf/packet.h, and struct question of judge.h.
_FLOW = struct.Struct("!16s16sHHB3x")
_NUMBERS = struct.Struct("!IIIB?2x")

FLOW_LENGTH = _FLOW.size
QUESTION_LENGTH = _FLOW.size + _NUMBERS.size

_FAMILY_AT, _RELEASED = 36, 0x80
_WAS_DROPPED_AT, _IS_FINAL_AT = 54, 55
_LONGEST_PACKET = 40 + 0xFFFF
_NO_NUMBERS = bytes(_NUMBERS.size)


class LaterFragment(BadPacket):
    """It has nothing to ask about."""


class Ends(NamedTuple):
    """A flow, unpacked."""

    client: Address
    client_port: int
    service: Address
    port: int

    @classmethod
    def of(cls, flow: bytes) -> "Ends":
        client, service, client_port, port, family = _FLOW.unpack_from(flow)
        length = 4 if family == 4 else 16
        return cls(ip_address(client[:length]), client_port, ip_address(service[:length]), port)

    @property
    def flow(self) -> bytes:
        addresses = self.client.packed, self.service.packed
        return _FLOW.pack(*addresses, self.client_port, self.port, self.client.version)

    def origins(self, key: bytes) -> Origins:
        return Origins.of(key, self.client.packed, self.service.packed, self.client_port, self.port)

    @property
    def names(self) -> dict[str, str]:
        return {
            "client": endpoint(self.client, self.client_port),
            "service": endpoint(self.service, self.port),
        }


class Stray(NamedTuple):
    """A segment that fits nothing here, and for which no hint helps."""

    packet: bytes
    segment: Segment
    flow: bytes
    question: bytes
    # If no peer has it, this host's stack gets it, on this interface. That may know better.
    is_for_stack: bool = False
    ifindex: int = 0
    is_returned: bool = False  # we forwarded it, and a peer that had to ask has sent it back
    is_answered: bool = False  # by the kernel, since we only observe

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

    @property
    def final_question(self) -> bytes:
        """To which only an owner says yes, and no node that has merely forwarded it."""
        return self.question[:_IS_FINAL_AT] + b"\1"


def read_observed(question: bytes) -> Stray:
    """One of which we have only the numbers."""
    ends, (seq, ack, _, flags, _) = Ends.of(question), _NUMBERS.unpack_from(question, FLOW_LENGTH)
    addresses, ports = (ends.client.packed, ends.service.packed), (ends.client_port, ends.port)
    segment = Segment(*addresses, *ports, seq, ack if flags & ACK else None, flags, 0, False)
    return Stray.of(b"", segment)._replace(is_answered=not question[_WAS_DROPPED_AT])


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
    """Among the learned, it has the module leave strays with about this ACK number to NAT.

    The flow alone would also cover the next connection on these ports, wherever that is.
    """
    return flow[:_FAMILY_AT] + (flow[_FAMILY_AT] | _RELEASED | ack & ~0xFF).to_bytes(4, "little")


def whether_it_exists(flow: bytes) -> bytes:
    """A question without an ACK number, which any socket on these ports fits."""
    return flow + _NO_NUMBERS


def ack_number(question: bytes) -> int | None:
    _, ack, _, flags, _ = _NUMBERS.unpack_from(question, FLOW_LENGTH)
    return int(ack) if flags & ACK else None
