"""The reset that answers a segment of no connection (RFC 9293, section 3.10.7.1)."""

import struct

from anycastd.core import headers
from anycastd.core.ranges import SPACE
from anycastd.core.segment import ACK, FIN, RST, SYN, TCP, TCP_HEADER_LENGTH, Segment, is_martian

_TCP = struct.Struct("!HHIIBB2xH2x")


def reset_for(segment: Segment) -> bytes | None:
    """A whole IP packet. None for a segment that is never answered."""
    if segment.flags & RST or segment.is_error or is_martian(segment.source):
        return None
    if segment.ack is None:
        length = segment.payload_length + bool(segment.flags & SYN) + bool(segment.flags & FIN)
        seq, ack, flags = 0, (segment.seq + length) % SPACE, RST | ACK
    else:
        seq, ack, flags = segment.ack, 0, RST
    ours, theirs = segment.destination, segment.source
    fields = (
        segment.destination_port,
        segment.source_port,
        seq,
        ack,
        TCP_HEADER_LENGTH << 2,
        flags,
    )
    checksum = headers.checksum(_TCP.pack(*fields, 0), TCP, ours, theirs)
    return headers.wrap(_TCP.pack(*fields, checksum), TCP, ours, theirs)
