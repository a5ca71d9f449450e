"""Writing IP headers, and the Internet checksum."""

import struct

from anycastd.core.segment import TCP

_TTL = 64
_DONT_FRAGMENT = 0x4000

_IPV4 = struct.Struct("!BxH2xHBBH4s4s")
_IPV6 = struct.Struct("!IHBB16s16s")


def wrap(payload: bytes, protocol: int, source: bytes, destination: bytes) -> bytes:
    """Puts a header of the packed addresses' family in front."""
    if len(source) == 16:
        return _IPV6.pack(6 << 28, len(payload), protocol, _TTL, source, destination) + payload
    fields = (0x45, _IPV4.size + len(payload), _DONT_FRAGMENT, _TTL, protocol)
    checksum = _checksum(_IPV4.pack(*fields, 0, source, destination))
    return _IPV4.pack(*fields, checksum, source, destination) + payload


def tcp_checksum(source: bytes, destination: bytes, segment: bytes) -> int:
    """0 for a segment that has the right one in it."""
    return _checksum(source + destination + struct.pack("!II", TCP, len(segment)) + segment)


def _checksum(data: bytes) -> int:
    # A one's complement sum of 16-bit words is the whole number modulo 0xFFFF.
    return -(int.from_bytes(data) << 8 * (len(data) % 2)) % 0xFFFF
