"""The inquiry's rules and bounds, one at a time. test_simulation.py has them together."""

from collections import Counter

import pytest

from anycastd.core import asking
from anycastd.core.asking import Ask, Denied, Inquiry, Offer, Probe
from anycastd.core.flows import Stray
from anycastd.core.peers import State
from anycastd.core.segment import ACK, RST, Segment

SYNCED, DEGRADED, LOST, DOWN = State


def stray(port=1, ack=100, network=0, flags=ACK):
    source = bytes([10, *divmod(network, 256), 1])
    segment = Segment(source, bytes(4), port, 80, 0, ack, flags, 0, False)
    return Stray.of(f"{network}:{port}:{ack}".encode(), segment)


class Desk:
    def __init__(self, *states):
        self.counters, self.now = Counter(), 0
        self.inquiry = Inquiry(self.counters, salt=0x9E3779B97F4A7C15)
        self.follow(*states)

    def follow(self, *states, silent=False):
        self.inquiry.follow(dict(enumerate(states, 1)), some_are_silent=silent)

    def submit(self, *strays):
        return [step for each in strays for step in self.inquiry.submit(self.now, each)]

    def advance(self):
        self.now = max(self.now, self.inquiry.deadline)
        return list(self.inquiry.advance(self.now))

    def answer(self, slot, ask, *verdicts):
        return list(self.inquiry.answered(self.now, slot, ask.id, verdicts))


def test_one_batch_goes_to_every_peer_that_is_not_down_and_all_must_say_no():
    desk = Desk(SYNCED, DOWN, SYNCED)
    dead, live = stray(1), stray(2)
    assert desk.submit(dead, live, stray(2, ack=200)) == []
    [ask] = desk.advance()
    assert (ask.slots, ask.questions) == ((1, 3), (dead.question, live.question))
    assert desk.answer(1, ask, False, True) == [
        Offer(1, b"0:2:100", True),
        Offer(1, b"0:2:200", True),
    ]
    assert desk.answer(1, ask, False, False) == desk.answer(2, ask, False, False) == []
    assert desk.answer(3, ask, False, True) == [Denied((dead,))]
    assert desk.inquiry.deadline == float("inf")


@pytest.mark.parametrize("states", [(), (DOWN,)])
def test_with_nobody_to_ask(states):
    desk = Desk(*states)
    desk.submit(stray())
    assert desk.advance() == [Denied((stray(),))]


@pytest.mark.parametrize("unsure", [DEGRADED, LOST])
def test_a_peer_that_cannot_be_asked_gets_the_segment_and_prevents_the_reset(unsure):
    desk = Desk(SYNCED, unsure)
    assert desk.submit(stray()) == [Offer(2, stray().packet)]
    [ask] = desk.advance()
    assert desk.answer(1, ask, False) == []
    assert desk.counters["resets_withheld"] == 1


def test_so_does_one_that_stays_silent():
    desk = Desk(SYNCED, SYNCED)
    desk.submit(stray())
    [ask] = desk.advance()
    desk.answer(1, ask, False)
    assert (desk.advance(), desk.now) == ([Offer(2, stray().packet)], asking.PATIENCE)
    assert desk.answer(2, ask, False) == []


def test_and_one_that_comes_back_meanwhile():
    desk = Desk(SYNCED, DOWN)
    desk.submit(stray())
    [ask] = desk.advance()
    desk.follow(SYNCED, SYNCED)
    assert desk.answer(1, ask, False) == [Offer(2, stray().packet)]


@pytest.mark.parametrize("then", [DOWN, DEGRADED])
def test_a_peer_that_is_down_by_silence_is_probed_once_more(then):
    desk = Desk()
    desk.follow(SYNCED, DOWN, silent=True)
    desk.submit(stray())
    [ask] = desk.advance()
    assert (desk.answer(1, ask, False), desk.advance()) == ([], [Probe()])
    desk.follow(SYNCED, then, silent=then is DOWN)
    assert desk.advance() == [Denied((stray(),)) if then is DOWN else Offer(2, stray().packet)]
    assert desk.now == asking.PROBE_PATIENCE


def test_a_no_holds_only_for_that_very_segment_and_the_latest_is_asked_about_next():
    desk = Desk(SYNCED)
    first, latest = stray(ack=2**32 - 5), stray(ack=20)
    desk.submit(first, stray(ack=10), latest, stray(ack=2**32 - 9))
    [ask] = desk.advance()
    assert desk.answer(1, ask, False) == [Denied((first,))]
    assert desk.advance() == [Ask(ask.id + 1, (1,), (latest.question,))]


def test_a_bare_reset_goes_to_all_who_have_its_ports():
    desk, reset = Desk(SYNCED, SYNCED), stray(ack=None, flags=RST)
    desk.submit(reset)
    [ask] = desk.advance()
    for slot in (1, 2):
        assert desk.answer(slot, ask, True) == [Offer(slot, reset.packet, True)]


def test_the_budgets():
    desk = Desk(SYNCED)
    desk.submit(*(stray(port) for port in range(600)))
    assert desk.counters == {"asks": 500, "dropped_over_budget": 100}
    desk.submit(*(stray(network=network) for network in range(1, 2001)))
    assert desk.counters == {"asks": 2000, "dropped_over_budget": 600}
    desk.now = 0.1
    desk.submit(*(stray(2, network=network) for network in range(1, 1001)))
    assert desk.counters["asks"] == 2200


def test_one_network_cannot_use_up_the_offers_and_each_goes_to_all_or_none():
    desk = Desk(DEGRADED, LOST, LOST)
    assert Counter(offer.slot for offer in desk.submit(*[stray()] * 2000)) == {
        1: 1333,
        2: 1333,
        3: 1333,
    }
    assert len(desk.submit(*(stray(network=network) for network in range(1, 3001)))) == 6000
    assert desk.counters["dropped_over_budget"] == 667 + 1000


def test_the_bounds_on_what_is_kept():
    desk = Desk(SYNCED)
    desk.submit(*(stray(ack=ack) for ack in range(100)))
    assert desk.counters["dropped_kept_full"] == 35
    [ask] = desk.advance()
    assert desk.answer(1, ask, True) == [
        Offer(1, stray(ack=n).packet, True) for n in (0, *range(36, 100))
    ]

    desk.submit(*(stray(port, ack) for port in range(200) for ack in range(50)))
    assert desk.counters["dropped_kept_full"] == 35 + 200 * 50 - asking.MAX_KEPT
    [ask] = desk.advance()
    assert len(desk.answer(1, ask, *[True] * len(ask.questions))) == asking.MAX_KEPT


def test_a_slow_peer_gets_fewer_and_larger_rounds():
    desk, asks = Desk(SYNCED), []
    for port in range(50):
        desk.now = port * 0.011
        desk.submit(stray(port))
        asks += desk.inquiry.advance(desk.now)
    assert len(asks) == asking.MAX_OPEN_ROUNDS
    desk.answer(1, asks[0], True)
    assert len(desk.advance()[0].questions) == 50 - asking.MAX_OPEN_ROUNDS
