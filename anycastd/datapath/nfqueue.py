"""Strays from NFQUEUE."""

import errno
import os
import socket
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import cast

import trio

from anycastd.datapath.firewall import MARK_FORWARD, MARK_TRANSLATED, QUEUE_NUMBER
from anycastd.errors import Refusal, Unsupported

MAX_QUEUED = 8192  # packets; the kernel drops and counts the rest

# NetfilterQueue.run() returns only when the queue is empty, and would starve every other task.
_BATCH = 64
_BUFFER_BYTES = 16 << 20
_SO_RCVBUFFORCE = 33
# More than the library asks for: its 4,096 bytes cut a full message, which then gets no verdict.
_MESSAGE_BYTES = 8192
_STATISTICS = Path("/proc/thread-self/net/netfilter/nfnetlink_queue")


class _Batch:
    """Stands in for the queue's socket, and runs dry after a batch."""

    def __init__(self, source: socket.socket) -> None:
        self._source = source
        self._left = _BATCH

    def recv(self, _size: int) -> bytes:
        if not self._left:
            raise BlockingIOError(errno.EAGAIN, "the batch is full")
        self._left -= 1
        return self._source.recv(_MESSAGE_BYTES, socket.MSG_DONTWAIT)


# Takes a packet, the slot to forward it to, if there is one, and whether NAT answers for its port.
Handler = Callable[[bytes, int | None, bool], None]


class StrayQueue:
    _handle: Handler

    def __init__(self) -> None:
        try:
            from netfilterqueue import NetfilterQueue, Packet
        except ImportError:
            raise Unsupported(
                "anycastd cannot load netfilterqueue: "
                "install its library (apt install libnetfilter-queue1)."
            ) from None

        def take(packet: Packet) -> None:
            payload = packet.get_payload()
            packet.drop()
            if packet.mark & MARK_FORWARD:
                self._handle(payload, packet.mark & 0xFF, False)
            else:
                self._handle(payload, None, bool(packet.mark & MARK_TRANSLATED))

        try:
            self._queue = NetfilterQueue()
            with warnings.catch_warnings(action="ignore"):  # of the buffer, which we set below
                self._queue.bind(QUEUE_NUMBER, take, max_len=MAX_QUEUED)
        except OSError:
            if _statistics():
                raise Refusal(
                    f"Another program is reading NFQUEUE {QUEUE_NUMBER}: stop it first."
                ) from None
            raise Unsupported(
                "The kernel has no NFQUEUE: load the module nfnetlink_queue."
            ) from None
        self._socket = socket.socket(fileno=os.dup(self._queue.get_fd()))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)

    async def serve(self, handle: Handler) -> None:
        """Drops each packet, and hands it on. Between two calls, packets wait."""
        self._handle = handle
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            self._queue.run_socket(cast(socket.socket, _Batch(self._socket)))

    def arrivals(self) -> int:
        """Changes with each packet that reaches the queue, even a full one."""
        return sum((_statistics() or [])[5:8])

    def overflows(self) -> int:
        """The library swallows ENOBUFS, so only the kernel knows."""
        fields = _statistics()
        return fields[5] + fields[6] if fields else 0


def _statistics() -> list[int] | None:
    lines = _STATISTICS.read_text().splitlines() if _STATISTICS.exists() else []
    rows = ([int(field) for field in line.split()] for line in lines)
    return next((row for row in rows if row[0] == QUEUE_NUMBER), None)
