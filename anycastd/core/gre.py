"""The tunnel's bytes: GRE (RFC 2784) with a key (RFC 2890). kernel/bpf/tunnel.h makes the same."""

import hmac
import struct

from anycastd.core.segment import IP_HEADER_LENGTH, TCP_HEADER_LENGTH

_PROTOCOL = 47
_TTL = 64
_KEY_PRESENT = 0x2000
_DONT_FRAGMENT = 0x4000
_ETHERTYPES = {4: 0x0800, 6: 0x86DD}

_GRE = struct.Struct("!HHI")
_IPV4 = struct.Struct("!BxH2xHBBH4s4s")
_IPV6 = struct.Struct("!IHBB16s16s")

# netfilterqueue copies no more of a packet than this. Every datapath keeps segments below it,
# because the node that forwards may run another datapath than the one that sent the SYN-ACK.
MAX_INNER_LENGTH = 4016


def derive_key(secret: bytes) -> int:
    """The key travels in clear, so it must say nothing about the secret."""
    return int.from_bytes(hmac.digest(secret, b"anycast-tcp gre key 1", "sha256")[:4])


def overhead(outer_family: int) -> int:
    return IP_HEADER_LENGTH[outer_family] + _GRE.size


def largest_mss(tunnel_mtu: int, outer_family: int, inner_family: int) -> int:
    """The MSS under which a client's every segment fits through the tunnel."""
    inner = min(tunnel_mtu - overhead(outer_family), MAX_INNER_LENGTH)
    return inner - IP_HEADER_LENGTH[inner_family] - TCP_HEADER_LENGTH


def encapsulate(inner: bytes, source: bytes, destination: bytes, key: int) -> bytes:
    """Wraps an IP packet for the way between two packed addresses, outer IP header included."""
    payload = _GRE.pack(_KEY_PRESENT, _ETHERTYPES[inner[0] >> 4], key) + inner
    if len(source) == 16:
        return _IPV6.pack(6 << 28, len(payload), _PROTOCOL, _TTL, source, destination) + payload
    fields = (0x45, _IPV4.size + len(payload), _DONT_FRAGMENT, _TTL, _PROTOCOL)
    # A one's complement sum of 16-bit words is the whole number modulo 0xFFFF.
    checksum = -int.from_bytes(_IPV4.pack(*fields, 0, source, destination)) % 0xFFFF
    return _IPV4.pack(*fields, checksum, source, destination) + payload
