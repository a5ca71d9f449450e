"""News from the kernel that the host's network or firewall has changed."""

import errno
import socket
from typing import Self

import trio

_NETLINK_NETFILTER = 12
_MAX_DRAINED = 1024


class Changes:
    """Tells of changes since it was made or last asked, and not what they were."""

    def __init__(self, protocol: int, groups: int) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._socket.bind((0, groups))

    @classmethod
    def of_interfaces(cls) -> Self:
        """RTMGRP_*: links, tc, each family's addresses, and IPv4's sysctls."""
        return cls(socket.NETLINK_ROUTE, 0x1 | 0x8 | 0x10 | 0x100 | 1 << 23)

    @classmethod
    def of_routes(cls) -> Self:
        return cls(socket.NETLINK_ROUTE, 0x40 | 0x400)

    @classmethod
    def of_routing(cls) -> Self:
        """Routes, each family's rules, and IPv6's sysctls."""
        return cls(socket.NETLINK_ROUTE, 0x40 | 0x400 | 0x80 | 1 << 18 | 1 << 24)

    @classmethod
    def of_nftables(cls) -> Self:
        return cls(_NETLINK_NETFILTER, 1 << 6)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    async def wait(self) -> None:
        await trio.lowlevel.wait_readable(self._socket)
        for _ in range(_MAX_DRAINED):
            try:
                self._socket.recv(1, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:  # lost news is still news
                    raise
