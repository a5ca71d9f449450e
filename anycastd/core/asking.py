"""Ask before reset, without I/O or a clock: strays and answers in, steps to take out.

The first stray of a connection opens a case, and later ones wait in it. Cases are gathered into a
round, which goes to every synced peer as one batch. A case ends with the first yes, or with the
round.

That a peer is down is old news: it, or this node's own link, may have come back a moment ago. So
before a denial that passes over such a peer, it is probed once more.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from anycastd.core.budget import Budget
from anycastd.core.flows import Stray
from anycastd.core.kernel import BATCH
from anycastd.core.peers import State
from anycastd.core.ranges import SPACE
from anycastd.core.segment import RST

ASKS_PER_SECOND = 2000
ASKS_PER_SECOND_AND_PREFIX = 500
OFFERS_PER_SECOND = 10_000  # to peers that have not said yes
OFFERS_PER_SECOND_AND_PREFIX = 4000
PATIENCE = 1.0  # seconds, for the answers of a round
OBSERVERS_PATIENCE = 5.0  # no segment waits for its answers
PROBE_PATIENCE = 0.35  # for the answer to that last probe
MAX_KEPT = 8192  # segments
MAX_FOLLOWERS = 64  # in one case; the oldest makes room
MAX_ROUND = BATCH  # questions; a kernel judges a round in one call
MAX_OPEN_ROUNDS = 32  # then cases wait, and make the next one larger

# Seconds between rounds, each of which costs a frame for every peer.
_LEAST_GAP, _GAP_BY_PEER = 0.01, 0.001
_PROBE_GAP = 0.1


@dataclass(frozen=True)
class Ask:
    id: int
    slots: tuple[int, ...]
    questions: tuple[bytes, ...]


@dataclass(frozen=True)
class Offer:
    """Tunnel this packet to that peer's kernel, which takes it if it fits and else drops it."""

    slot: int
    packet: bytes
    is_claimed: bool = False  # that peer has said yes


@dataclass(frozen=True)
class Denied:
    """Every peer that is not down has said that these fit nothing there."""

    strays: tuple[Stray, ...]


@dataclass(frozen=True)
class Probe:
    """The peers that are down by silence."""


Step = Ask | Offer | Denied | Probe


@dataclass
class _Case:
    stray: Stray  # the one that we ask about
    followers: deque[Stray] = field(default_factory=lambda: deque(maxlen=MAX_FOLLOWERS))
    is_open: bool = True
    is_claimed: bool = False

    @property
    def question(self) -> bytes:
        return self.stray.final_question if self.stray.is_returned else self.stray.question


@dataclass
class _Round:
    cases: list[_Case]
    deadline: float
    awaited: set[int]
    unsure: tuple[int, ...]  # they had each segment when it came
    heard: set[int] = field(default_factory=set)


def _key(stray: Stray) -> tuple[bytes, bool]:
    """What draws no reset must not stand for a segment that does."""
    return stray.flow, bool(stray.segment.flags & RST) or stray.segment.is_error


class Inquiry:
    """Run every iterator that it returns to its end."""

    def __init__(self, counters: Counter[str], salt: int, patience: float = PATIENCE) -> None:
        self._counters = counters
        self._patience = patience
        self._asks = Budget(ASKS_PER_SECOND, ASKS_PER_SECOND_AND_PREFIX, salt)
        self._offers = Budget(OFFERS_PER_SECOND, OFFERS_PER_SECOND_AND_PREFIX, salt)
        self._synced: tuple[int, ...] = ()
        self._unsure: tuple[int, ...] = ()  # they may own a connection, and cannot be asked
        self._cases: dict[tuple[bytes, bool], _Case] = {}
        self._kept = 0
        self._gathered: list[_Case] = []
        self._rounds: dict[int, _Round] = {}  # oldest first
        self._ids = itertools.count(1)
        self._next_round = self._next_probe = float("-inf")
        self._some_are_silent = False
        self._unprobed: list[_Round] = []  # denied, but for the last probe
        self._probed: deque[_Round] = deque()

    def follow(self, states: Mapping[int, State], *, some_are_silent: bool) -> None:
        """Takes the state of every peer, by slot, and whether any is down without a goodbye."""
        self._some_are_silent = some_are_silent
        self._synced = tuple(slot for slot, state in states.items() if state is State.SYNCED)
        self._unsure = tuple(
            slot for slot, state in states.items() if state in (State.DEGRADED, State.LOST)
        )

    @property
    def deadline(self) -> float:
        """When `advance` next has something to do."""
        oldest = next(iter(self._rounds.values()), None)
        return min(
            self._next_round if self._has_round else float("inf"),
            oldest.deadline if oldest else float("inf"),
            self._next_probe if self._unprobed else float("inf"),
            self.probe_deadline,
        )

    @property
    def probe_deadline(self) -> float:
        """From then on, `advance` needs the peers' very latest states."""
        return self._probed[0].deadline if self._probed else float("inf")

    @property
    def _has_round(self) -> bool:
        return bool(self._gathered) and len(self._rounds) < MAX_OPEN_ROUNDS

    def submit(self, now: float, stray: Stray) -> Iterator[Step]:
        yield from self._offer(now, self._unsure, [stray])
        if self._unsure and not self._synced:
            self._counters["resets_withheld"] += 1
        else:
            self._keep(now, stray)

    def advance(self, now: float) -> Iterator[Step]:
        for id_ in [id_ for id_, each in self._rounds.items() if each.deadline <= now]:
            yield from self._end_round(now, id_)
        while now >= self.probe_deadline:
            yield from self._conclude(now, self._probed.popleft())
        if self._unprobed and now >= self._next_probe:
            self._next_probe = now + _PROBE_GAP
            for round_ in self._unprobed:
                round_.deadline = now + PROBE_PATIENCE
            self._probed += self._unprobed
            self._unprobed = []
            yield Probe()
        if self._has_round and now >= self._next_round:
            cases, self._gathered = self._gathered[:MAX_ROUND], self._gathered[MAX_ROUND:]
            self._next_round = now + max(_LEAST_GAP, _GAP_BY_PEER * len(self._synced))
            id_ = next(self._ids)
            self._rounds[id_] = _Round(cases, now + self._patience, set(self._synced), self._unsure)
            if self._synced:
                yield Ask(id_, self._synced, tuple(case.question for case in cases))
            else:
                yield from self._end_round(now, id_)

    def answered(self, now: float, slot: int, id_: int, verdicts: Sequence[bool]) -> Iterator[Step]:
        round_ = self._rounds.get(id_)
        if round_ is None or slot not in round_.awaited:
            return
        round_.awaited.remove(slot)
        round_.heard.add(slot)
        for case in itertools.compress(round_.cases, verdicts):
            if not case.is_open:
                continue
            self._counters["owners_found"] += not case.is_claimed
            case.is_claimed = True
            strays = [case.stray, *case.followers]
            # A bare reset also fits a leftover socket, so it goes to all who say yes.
            if case.stray.segment.ack is not None:
                self._close(case)
            yield from (Offer(slot, stray.packet, True) for stray in strays)
        if not round_.awaited:
            yield from self._end_round(now, id_)

    def _keep(self, now: float, stray: Stray) -> None:
        case = self._cases.get(_key(stray))
        if self._kept >= MAX_KEPT:
            self._counters["dropped_kept_full"] += 1
        elif case and len(case.followers) == MAX_FOLLOWERS:
            self._counters["dropped_kept_full"] += 1
            case.followers.append(stray)
        elif case:
            self._kept += 1
            case.followers.append(stray)
        elif self._asks.spend(now, stray.segment.source):
            self._counters["asks"] += 1
            self._kept += 1
            self._cases[_key(stray)] = case = _Case(stray)
            self._gathered.append(case)
        else:
            self._counters["dropped_over_budget"] += 1

    def _close(self, case: _Case) -> None:
        case.is_open = False
        self._kept -= 1 + len(case.followers)
        del self._cases[_key(case.stray)]

    def _end_round(self, now: float, id_: int) -> Iterator[Step]:
        round_ = self._rounds.pop(id_)
        is_denied = self._have_all_spoken(round_) and not all(c.is_claimed for c in round_.cases)
        if is_denied and self._some_are_silent:
            self._unprobed.append(round_)
        else:
            yield from self._conclude(now, round_)

    def _have_all_spoken(self, round_: _Round) -> bool:
        return not self._unsure and round_.heard.issuperset(self._synced)

    def _conclude(self, now: float, round_: _Round) -> Iterator[Step]:
        cases = [case for case in round_.cases if case.is_open]
        for case in cases:
            self._close(case)
        cases = [case for case in cases if not case.is_claimed]
        if not self._have_all_spoken(round_):
            self._counters["resets_withheld"] += len(cases)
            told = round_.heard.union(round_.unsure)
            untold = [slot for slot in (*self._synced, *self._unsure) if slot not in told]
            strays = [stray for case in cases for stray in (case.stray, *case.followers)]
            yield from self._offer(now, untold, strays)
        elif cases:
            yield Denied(tuple(case.stray for case in cases))
            for case in cases:
                if successor := _successor(case):
                    self._keep(now, successor)

    def _offer(self, now: float, slots: Sequence[int], strays: Sequence[Stray]) -> Iterator[Step]:
        for stray in strays if slots else ():
            if stray.is_returned:  # its sender has seen to that, and it could come back again
                continue
            if self._offers.spend(now, stray.segment.source, len(slots)):
                yield from (Offer(slot, stray.packet) for slot in slots)
            else:
                self._counters["dropped_over_budget"] += 1


def _successor(case: _Case) -> Stray | None:
    """The follower that deserves a case of its own.

    A client heeds only the reset for its latest ACK number, and one that downloads will send no
    further segment to draw another.
    """
    asked = case.stray.segment.ack or 0
    others = (stray for stray in case.followers if (stray.segment.ack or 0) != asked)
    return max(
        others,
        key=lambda stray: ((stray.segment.ack or 0) - asked + SPACE // 2) % SPACE,
        default=None,
    )
