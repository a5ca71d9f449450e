"""What the rules need of the kernel. A datapath provides it, and so does the simulation.

A flow is a connection's addresses and ports, as flows.py packs them. No call takes more than
`BATCH` of them, or blocks. Where a site's director or server is meant, its number takes the place
of a slot.
"""

import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Protocol

from anycastd.core.flows import Stray

BATCH = 1024


class Fit(enum.IntEnum):
    NOTHING = 0
    NO_SOCKET = 1  # a cookie, or a connection that has just closed
    SOCKET = 2


class Tables(Protocol):
    """They outlive the daemon."""

    def judge(self, questions: Sequence[bytes]) -> bytes:
        """A Fit for each, by line 2 of the decision."""

    def locate(self, flows: Sequence[bytes]) -> Sequence[int | None]:
        """For each that has a socket here, the ACK number that it waits for."""

    def announce(self, flows: Sequence[bytes]) -> Sequence[bytes]:
        """Has the close hook watch them. Returns those for which there is room."""

    def withdraw(self, flows: Sequence[bytes]) -> None: ...

    def announced(self) -> Iterator[Sequence[bytes]]:
        """Batches, between which the table may change."""

    def learn(self, slot: int, flows: Sequence[bytes]) -> int:
        """Returns for how many there was no room."""

    def forget(self, flows: Sequence[bytes]) -> None: ...

    def learned(self) -> Iterator[Sequence[tuple[bytes, int]]]:
        """Batches of flows and slots."""

    def release(self, stray: Stray) -> bool:
        """Gives it to this host's stack. False if these hooks need a `release_key` for that."""

    def set_down(self, slots: Collection[int]) -> None:
        """Turns the hints to these peers off, and those to the others on."""

    def set_speakers(self, numbers: Mapping[int, int]) -> None:
        """By slot, the director that takes a site's strays. Only in a cluster with sites."""

    def probe_answers(self, slots: Collection[int]) -> Mapping[int, tuple[int, int]]:
        """By slot, two numbers that change with each answer: to small probes, and to padded ones.

        The low 16 bits of the second are the length of the last.
        """


class Wire(Protocol):
    """A packet that cannot be sent is counted and lost."""

    @property
    def mtu(self) -> int:
        """Of the tunnel, by the file or the interfaces."""

    def probe(self, slot: int, padded_to: int | None = None) -> bool:
        """Returns whether the host could send it."""

    def offer(self, slot: int, packet: bytes) -> None: ...

    def copy(self, slots: Collection[int], packet: bytes) -> None:
        """Offers it to each."""

    def send_reset(self, packet: bytes) -> None: ...
