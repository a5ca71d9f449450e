"""One change to every entry of the conntrack table.

Not by pyroute2, which decodes each entry in full and would take minutes over a busy server's table.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterator

_NETLINK_NETFILTER = 12
_HEADER = struct.Struct("=IHH8xB3x")  # length, type, flags; then netfilter's own: the family
_ATTRIBUTE = struct.Struct("=HH")
_ERROR, _DONE, _NEW, _GET = 2, 3, 0x100, 0x101
_REQUEST, _ACKNOWLEDGE, _DUMP = 0x1, 0x4, 0x300
_NESTED = 0x8000
_RECEIVE_BYTES = 1 << 16

_TUPLE_ORIGINAL, _PROTOCOL_INFO, _ZONE = 1, 4, 18
_TCP, _TCP_STATE, _TCP_FLAGS_ORIGINAL, _TCP_FLAGS_REPLY = 1, 1, 4, 5
_ENDED = (b"\x07", b"\x08")  # TIME_WAIT and CLOSE
_BE_LIBERAL = b"\x08\x08"  # the flags, and their mask


def make_entries_liberal() -> None:
    """Exempts each live TCP connection from conntrack's check of sequence numbers."""
    flags = _pack(_TCP_FLAGS_ORIGINAL, _BE_LIBERAL) + _pack(_TCP_FLAGS_REPLY, _BE_LIBERAL)
    change = _pack(_PROTOCOL_INFO | _NESTED, _pack(_TCP | _NESTED, flags))
    with _open() as reader, _open() as writer:
        for family, entry in _request(reader, _GET, _DUMP, socket.AF_UNSPEC, b""):
            tcp = _unpack(entry.get(_PROTOCOL_INFO, b"")).get(_TCP)
            # A connection in a zone is never homed.
            if tcp and _unpack(tcp).get(_TCP_STATE) not in _ENDED and _ZONE not in entry:
                which = _pack(_TUPLE_ORIGINAL | _NESTED, entry[_TUPLE_ORIGINAL])
                list(_request(writer, _NEW, _ACKNOWLEDGE, family, which + change))


def _open() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)


def _request(
    netlink: socket.socket, kind: int, flags: int, family: int, attributes: bytes
) -> Iterator[tuple[int, dict[int, bytes]]]:
    length = _HEADER.size + len(attributes)
    netlink.send(_HEADER.pack(length, kind, _REQUEST | flags, family) + attributes)
    while True:
        data, at = netlink.recv(_RECEIVE_BYTES), 0
        while at < len(data):
            length, kind, _, family = _HEADER.unpack_from(data, at)
            if kind in (_ERROR, _DONE):
                code = -struct.unpack_from("=i", data, at + 16)[0]
                if code not in (0, errno.ENOENT):  # an entry may end meanwhile
                    raise OSError(code, os.strerror(code), "the conntrack table")
                return
            yield family, _unpack(data[at + _HEADER.size : at + length])
            at += _aligned(length)


def _pack(kind: int, value: bytes) -> bytes:
    length = _ATTRIBUTE.size + len(value)
    return (_ATTRIBUTE.pack(length, kind) + value).ljust(_aligned(length), b"\0")


def _unpack(data: bytes) -> dict[int, bytes]:
    attributes, at = {}, 0
    while at < len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        attributes[kind & ~_NESTED] = data[at + _ATTRIBUTE.size : at + length]
        at += _aligned(length)
    return attributes


def _aligned(length: int) -> int:
    return length + 3 & ~3
