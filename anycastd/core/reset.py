"""The reset that answers a segment of no connection (RFC 9293, section 3.10.7.1)."""

from anycastd.core import headers
from anycastd.core.ranges import SPACE
from anycastd.core.segment import ACK, FIN, RST, SYN, Segment, is_martian

# With the slot, in IPv4's identification or IPv6's flow label, so that a capture shows the sender.
_SIGNATURE = 0xAC


def reset_for(segment: Segment, slot: int = 0) -> bytes | None:
    """A whole IP packet from the node with this slot. None for a segment that gets no answer."""
    if segment.flags & RST or segment.is_error or is_martian(segment.source):
        return None
    if segment.ack is None:
        length = segment.payload_length + bool(segment.flags & SYN) + bool(segment.flags & FIN)
        seq, ack, flags = 0, (segment.seq + length) % SPACE, RST | ACK
    else:
        seq, ack, flags = segment.ack, 0, RST
    ends = segment.destination, segment.source, segment.destination_port, segment.source_port
    return headers.bare_segment(*ends, seq, ack, flags, label=_SIGNATURE << 8 | slot)


def signer_of(packet: bytes) -> int | None:
    """The slot of the daemon that has sent this reset. Anybody could claim that."""
    label = int.from_bytes(packet[4:6] if packet[0] >> 4 == 4 else packet[1:4]) & 0xFFFFF
    return label & 0xFF if label >> 8 == _SIGNATURE else None
