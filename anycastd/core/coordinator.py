"""All that a node decides together with its peers, without I/O or a clock.

The daemon feeds it strays, the kernel's events and those of the sync streams, and calls `advance`
whenever `deadline` has come. The simulation does the same, on a virtual clock.
"""

import logging
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from anycastd.core import peers
from anycastd.core.announcer import REVIEW_INTERVAL, Announcer
from anycastd.core.asking import (
    OBSERVERS_PATIENCE,
    PATIENCE,
    Ask,
    Denied,
    Inquiry,
    Offer,
    Probe,
    Step,
)
from anycastd.core.claims import Claims
from anycastd.core.directory import Directory
from anycastd.core.flows import Stray, release_key
from anycastd.core.kernel import Tables, Wire
from anycastd.core.origin import Origins
from anycastd.core.path_mtu import PathMtu
from anycastd.core.peers import Contact, Peer, State
from anycastd.core.ranges import RangePlan
from anycastd.core.reset import reset_for
from anycastd.core.reset_log import Reason, ResetLog
from peer_sync import events
from peer_sync.streams import Member

log = logging.getLogger(__name__)

SWEEP_INTERVAL = 10.0  # seconds, at least
_SWEEP_REST = 20  # times as long as the last one took
_MOST_SWEEP_INTERVAL = 120.0
_MOST_LATENESS = 0.1


class Links(Protocol):
    """The sync streams, as peer_sync.transport.Mesh offers them."""

    def ask(self, peer: str, id_: int, questions: Sequence[bytes]) -> bool: ...

    def tell(self, peer: str, keys: Sequence[bytes]) -> bool: ...

    def flush(self) -> None: ...

    def hurry(self, peer: str) -> None: ...


class Coordinator:
    links: Links  # they need our callbacks, and so are set later
    _directory_type = Directory

    def __init__(
        self,
        member: Member,
        tables: Tables,
        wire: Wire,
        *,
        reset_hold: float,
        salt: int,
        origin_key: bytes,
        observes: bool = False,
        contacts: Mapping[str, Contact] | None = None,
    ) -> None:
        """One that observes asks about strays, and then only counts.

        Only a cluster with sites needs `contacts`. They hold this host too, and a site's directors
        in the order in which we prefer them.
        """
        self._has_sites = contacts is not None
        contacts = contacts or {name: Contact(slot, slot) for name, slot in member.roster.items()}
        self._places = {name: c.place for name, c in contacts.items() if c.place is not None}
        self.speakers: dict[int, str] = {}  # for each place, the peer in the best state
        self.resets = ResetLog()
        self._observes = observes
        self._origin_key = origin_key
        self.counters: Counter[str] = Counter()
        self.member = member
        self.announcer = Announcer(member.journal, tables, self.counters)
        self.directory = self._directory_type(member, tables, self.counters, self._places)
        self.claims = Claims(self.directory, self.counters)
        self.peers = {name: Peer(reset_hold) for name in member.mirrors}
        self.paths = {name: PathMtu() for name in member.mirrors}
        self.states = dict.fromkeys(self.peers, State.LOST)
        self._tables = tables
        self._wire = wire
        self._inquiry = Inquiry(self.counters, salt, OBSERVERS_PATIENCE if observes else PATIENCE)
        self._numbers = {name: contact.number for name, contact in contacts.items()}
        self._names = {number: name for name, number in self._numbers.items()}
        self._answers = dict(tables.probe_answers([self._numbers[name] for name in self.peers]))
        self._chores: deque[Iterator[None]] = deque()  # a sweep, a review, one for each peer
        self._abandoning: set[str] = set()
        self._unroutable: set[str] = set()  # peers to which the last probe could not be sent
        self._silent: set[str] = set()  # peers that are down, and have said no goodbye
        self._has_news = False  # of the peers' states
        self._reachable: list[int] = []  # slots
        self._next_tick = self._next_review = self._next_sweep = float("-inf")
        self._now = float("-inf")
        self._flushed = member.journal.number
        self._follow_states()

    def recover(self) -> Iterator[None]:
        """Reads back what the kernel kept. Run it to its end before anything else."""
        yield from self.directory.recover()
        yield from self.announcer.sweep()

    @property
    def deadline(self) -> float:
        if self._chores or self._has_news or self._flushed != self.member.journal.number:
            return float("-inf")
        return min(self._next_tick, self._inquiry.deadline)

    def advance(self, now: float) -> None:
        """Never takes long: what does is done a batch for each call."""
        if self._now == float("-inf"):
            self._next_tick, self._next_sweep = now, now + SWEEP_INTERVAL  # `recover` has swept
        self._now = now
        if now >= self._next_tick:
            # Without drift, and yet after a stall each probe gets its time.
            self._next_tick = max(self._next_tick, now - _MOST_LATENESS) + peers.PROBE_INTERVAL
            self._tick(now)
        if now >= self._inquiry.probe_deadline:
            for name in sorted(self._unroutable):
                self._probe(name)
            self._read_answers(self.peers)
            self._review_states(self.peers)
        self._heed_news()
        self._take(self._inquiry.advance(now))
        if self._chores:
            chore = self._chores.popleft()
            for _ in chore:
                self._chores.append(chore)
                break
        if self._flushed != self.member.journal.number:
            self._flushed = self.member.journal.number
            self.links.flush()

    def on_stray(self, now: float, stray: Stray) -> None:
        self._heed_news()
        self._take(self._inquiry.submit(now, stray))

    def on_flood(self, packet: bytes) -> None:
        self._wire.copy(self._reachable, packet)

    def on_copies_taken(self, slot: int, flows: Sequence[bytes]) -> None:
        """That peer's copies have fitted these connections. At most a batch."""
        if slot in self._names and self.links.tell(self._names[slot], flows):
            self.counters["claims_sent"] += len(flows)

    def on_sync(self, now: float, event: events.Event) -> None:
        peer = self.peers[event.peer]
        match event:
            case events.Learned(name, keys):
                self.directory.learned(name, keys)
                return
            case events.Forgotten(_, keys):
                self.directory.forgotten(keys)
                return
            case events.Told(name, keys):
                self.claims.take(now, name, keys)
                return
            case events.Answered(name, id_, verdicts):
                self._heed_news()
                self._take(self._inquiry.answered(now, self._numbers[name], id_, verdicts))
                return
            case events.Connected() | events.Disconnected():
                peer.takes_questions = isinstance(event, events.Connected)
            case events.Started(name):
                peer.reprieve()
                self._probe(name)
            case events.Left():
                peer.said_goodbye()
        self._read_answers([event.peer])
        self._review_states([event.peer])

    def _tick(self, now: float) -> None:
        self.directory.end_releases(now)
        self.resets.advance(now)
        self._read_answers(self.peers)
        for name, peer in self.peers.items():
            peer.probed()
            self._probe(name)
            for size in self.paths[name].tick(self._wire.mtu) if peer.answers_probes else ():
                self._wire.probe(self._numbers[name], size)
        self._review_states(self.peers)
        for name, mirror in self.member.mirrors.items():
            # Where only the tunnel fails, a peer that is down has gone on announcing.
            if self.states[name] is State.DOWN and mirror and not mirror.feeder:
                self._abandon(name)
        if now >= self._next_review:
            self._next_review = float("inf")
            self._chores.append(self._review())
        if now >= self._next_sweep:
            self._next_sweep = float("inf")
            self._chores.append(self._sweep(now))

    def _probe(self, name: str) -> None:
        if not self._wire.probe(self._numbers[name]):
            self._unroutable.add(name)
        elif name in self._unroutable:  # its silence was this host's doing
            self._unroutable.remove(name)
            if not self.peers[name].has_left:
                self.peers[name].reprieve()

    def _abandon(self, name: str) -> None:
        def drop(steps: Iterator[None]) -> Iterator[None]:
            yield from steps
            self._abandoning.remove(name)

        if name not in self._abandoning:
            self._abandoning.add(name)
            self._chores.append(drop(self.directory.abandon(name)))

    def _review(self) -> Iterator[None]:
        yield from self.announcer.review()
        while self.claims.lapse(self._now):
            yield
        self._next_review = self._now + REVIEW_INTERVAL

    def _sweep(self, began: float) -> Iterator[None]:
        yield from self.announcer.sweep()
        rest = max(SWEEP_INTERVAL, _SWEEP_REST * (self._now - began))
        self._next_sweep = self._now + min(rest, _MOST_SWEEP_INTERVAL)

    def _read_answers(self, names: Collection[str]) -> None:
        answers = self._tables.probe_answers([self._numbers[name] for name in names])
        for name in names:
            slot = self._numbers[name]
            (small, padded), before = answers[slot], self._answers[slot]
            self._answers[slot] = small, padded
            if (small, padded) != before:
                self.peers[name].answered()
            if padded != before[1]:
                self.paths[name].answered(padded & 0xFFFF)

    def _review_states(self, names: Collection[str]) -> None:
        for name in names:
            peer = self.peers[name]
            peer.is_caught_up = self.member.mirrors[name].is_current
            before, state = self.states[name], peer.state
            if (state is State.DOWN and not peer.has_left) != (name in self._silent):
                self._silent ^= {name}
                self._has_news = True
            if state is before:
                continue
            self._has_news, self.states[name] = True, state
            is_worse = before is State.SYNCED or state is State.DOWN
            why = "" if peer.answers_probes else ": probes through the tunnel get no answer"
            why = ": it said goodbye" if peer.has_left else why
            log.log(
                logging.WARNING if is_worse else logging.INFO, "Peer %s is %s%s.", name, state, why
            )
            if state is State.DOWN:
                self._abandon(name)
            elif state is State.LOST or before in (State.LOST, State.DOWN):
                self.links.hurry(name)

    def _heed_news(self) -> None:
        """Only before it matters: a thousand peers may change at once, and each time takes all."""
        if self._has_news:
            self._has_news = False
            self._follow_states()

    def _follow_states(self) -> None:
        states, numbers, self.speakers = self.states, self._numbers, {}
        self._tables.set_down([numbers[name] for name in states if states[name] is State.DOWN])
        for state in State:  # from the best
            for name, place in self._places.items():
                if states.get(name) is state:
                    self.speakers.setdefault(place, name)
        if self._has_sites:
            self._tables.set_speakers({at: numbers[name] for at, name in self.speakers.items()})
        by_slot = {numbers[name]: states[name] for _, name in sorted(self.speakers.items())}
        self._reachable = [slot for slot, state in by_slot.items() if state is not State.DOWN]
        self._inquiry.follow(by_slot, some_are_silent=bool(self._silent))

    def _take(self, steps: Iterable[Step]) -> None:
        for step in steps:
            match step:
                case Ask(id_, slots, questions):
                    for slot in slots:
                        if not self.links.ask(self._names[slot], id_, questions):
                            self.counters["asks_unsent"] += len(questions)
                case Offer(_, _, is_claimed) if self._observes:
                    self.counters["resets_preventable"] += is_claimed
                case Offer(slot, packet):
                    self._wire.offer(slot, packet)
                case Probe():
                    for name in sorted(self._silent):
                        self._probe(name)
                case Denied(strays):
                    self._reset([stray for stray in strays if not stray.is_answered])

    def _reset(self, strays: Sequence[Stray]) -> None:
        fits = self._tables.judge([stray.final_question for stray in strays])
        released = []
        for stray, fit in zip(strays, fits, strict=True):
            if fit:
                self.counters["resets_withheld"] += 1
            elif stray.is_for_stack and self._tables.release(stray):
                self.counters["released"] += 1
            elif not (packet := reset_for(stray.segment, self._places[self.member.name])):
                self.counters["dropped_unowned"] += 1
            elif stray.is_for_stack and stray.segment.ack is not None:
                # Only conntrack has forgotten it, perhaps, and would pick it up again.
                released.append(release_key(stray.flow, stray.segment.ack))
            else:
                self._wire.send_reset(packet)
                self.resets.note(self._now, stray.flow, *self._why_reset(stray))
        if released:
            self.directory.release(self._now, released)

    def _why_reset(self, stray: Stray) -> tuple[Reason, Sequence[str]]:
        origins = Origins.of_segment(self._origin_key, stray.segment)
        slot = RangePlan(self.member.slots).slot_of(origins.position(stray.segment.ack or 0))
        home = self.speakers.get(slot, "") if stray.segment.ack is not None else ""
        if self.states.get(home) is State.DOWN:
            return Reason.HOME_LEFT if self.peers[home].has_left else Reason.HOME_DOWN, [home]
        return Reason.PEERS_DOWN if self._silent else Reason.NO_OWNER, sorted(self._silent)
