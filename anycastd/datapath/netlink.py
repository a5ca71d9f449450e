"""Netlink requests whose answers can be long, or many.

Not by pyroute2, which decodes each entry in full and would take minutes on a busy server.
"""

import os
import socket
import struct
from collections.abc import Iterator

ACKNOWLEDGE, DUMP = 0x4, 0x300
NESTED = 0x8000

_HEADER = struct.Struct("=IHH8x")  # length, type, flags
_ATTRIBUTE = struct.Struct("=HH")
_ERROR, _DONE = 2, 3
_REQUEST = 0x1
_RECEIVE_BYTES = 1 << 16


def connect(protocol: int) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def send(netlink: socket.socket, kind: int, flags: int, body: bytes) -> None:
    netlink.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags) + body)


def request(
    netlink: socket.socket, kind: int, flags: int, body: bytes, harmless: int = 0
) -> Iterator[bytes]:
    """The body of each answer. Raises OSError, unless its number is the harmless one."""
    send(netlink, kind, flags, body)
    while True:
        data, at = netlink.recv(_RECEIVE_BYTES), 0
        while at < len(data):
            length, kind, _ = _HEADER.unpack_from(data, at)
            if kind in (_ERROR, _DONE):
                if (code := -struct.unpack_from("=i", data, at + _HEADER.size)[0]) in (0, harmless):
                    return
                raise OSError(code, os.strerror(code), "netlink")
            yield data[at + _HEADER.size : at + length]
            at += _aligned(length)


def pack(kind: int, value: bytes) -> bytes:
    length = _ATTRIBUTE.size + len(value)
    return (_ATTRIBUTE.pack(length, kind) + value).ljust(_aligned(length), b"\0")


def unpack(data: bytes) -> dict[int, bytes]:
    attributes, at = {}, 0
    while at < len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        attributes[kind & ~NESTED] = data[at + _ATTRIBUTE.size : at + length]
        at += _aligned(length)
    return attributes


def _aligned(length: int) -> int:
    return length + 3 & ~3
