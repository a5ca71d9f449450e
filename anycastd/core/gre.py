"""The tunnel's bytes: GRE (RFC 2784) with a key (RFC 2890). kernel/bpf/tunnel.h makes the same."""

import hmac
import struct

from anycastd.core import headers
from anycastd.core.segment import IP_HEADER_LENGTH, TCP_HEADER_LENGTH

OFFERED = 1  # the key's lowest bit

_PROTOCOL = 47
_KEY_PRESENT = 0x2000
_ETHERTYPES = {4: 0x0800, 6: 0x86DD}
_ETHERTYPE_PROBE = 0x88B5  # which IEEE 802 leaves to local use
_PROBE_QUESTION = 1
_LEAST_MSS = 48  # that Linux sends with

_GRE = struct.Struct("!HHI")

# netfilterqueue copies no more of a packet than this. Every datapath keeps segments below it,
# because the node that forwards may run another datapath than the one that sent the SYN-ACK.
MAX_INNER_LENGTH = 4016


def derive_key(secret: bytes) -> int:
    """The key travels in clear, so it must say nothing about the secret."""
    return int.from_bytes(hmac.digest(secret, b"anycast-tcp gre key 1", "sha256")[:4]) & ~OFFERED


def overhead(outer_family: int) -> int:
    return IP_HEADER_LENGTH[outer_family] + _GRE.size


def largest_mss(tunnel_mtu: int, outer_family: int, inner_family: int) -> int:
    """The MSS under which a client's every segment fits through the tunnel."""
    inner = min(tunnel_mtu - overhead(outer_family), MAX_INNER_LENGTH)
    return max(inner - IP_HEADER_LENGTH[inner_family] - TCP_HEADER_LENGTH, _LEAST_MSS)


def encapsulate(inner: bytes, source: bytes, destination: bytes, key: int) -> bytes:
    """Wraps an IP packet for the way between two packed addresses, outer IP header included."""
    return _wrap(inner, _ETHERTYPES[inner[0] >> 4], source, destination, key)


def probe(source: bytes, destination: bytes, key: int, padded_to: int | None = None) -> bytes:
    """A packet that the peer's kernel sends back. A full-size one is padded to the tunnel's MTU."""
    body = bytes([_PROBE_QUESTION, padded_to is not None])
    body = body.ljust((padded_to or 0) - overhead(4 if len(source) == 4 else 6), b"\0")
    return _wrap(body, _ETHERTYPE_PROBE, source, destination, key)


def _wrap(body: bytes, ethertype: int, source: bytes, destination: bytes, key: int) -> bytes:
    payload = _GRE.pack(_KEY_PRESENT, ethertype, key) + body
    return headers.wrap(payload, _PROTOCOL, source, destination)
