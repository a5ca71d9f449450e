"""The scenarios, with stock nginx and curl, in every setup."""

import itertools
from collections import Counter

import pytest

from netns_lab import Lab, Layout, runner
from netns_lab.scenarios import SCENARIOS
from netns_lab.topology import Wire
from netns_lab.traffic import Tally


def complaints(outcomes):
    assert outcomes
    return [(each.tally.what, each.complaint) for each in outcomes if each.complaint]


@pytest.mark.parametrize("name", SCENARIOS)
def test_stock_linux_breaks(name):
    outcomes = runner.play(SCENARIOS[name], runner.Setup(datapath=None))
    assert not complaints(outcomes)
    assert all(each.tally.intact < each.tally.transfers / 2 for each in outcomes)


@pytest.mark.parametrize(
    ("tunnel", "offloads", "listen"),
    list(itertools.product(["tunnel4", "tunnel6"], ["offloads", "plain"], ["vip", "wildcard"])),
)
def test_downloads_and_uploads_survive(datapath, tunnel, offloads, listen):
    layout = Layout(offloads=offloads == "offloads")
    with Lab(layout) as lab:
        setup = runner.Setup(datapath, int(tunnel[-1]), listen == "wildcard", layout)
        assert runner.equip(lab, setup) == datapath
        for name in ("split-path", "route-change", "syn-only"):
            assert not complaints(list(runner.observe(SCENARIOS[name], lab, datapath))), name


@pytest.mark.parametrize("name", ["short-connections", "server-first"])
@pytest.mark.parametrize(("tunnel_family", "offloads"), [(4, True), (6, False)])
def test_short_connections_survive_loss(name, datapath, tunnel_family, offloads):
    setup = runner.Setup(datapath, tunnel_family, not offloads, Layout(offloads=offloads))
    assert not complaints(runner.play(SCENARIOS[name], setup))


@pytest.mark.parametrize(
    ("used", "failures", "wire", "complaint"),
    [
        (None, 0, Wire(0, 0, 0), "proves nothing"),
        (None, 1, Wire(0, 0, 0), "proves nothing"),
        ("bpf", 1, Wire(0, 0, 9), "1 times: wrong hash"),
        ("bpf", 0, Wire(0, 1, 9), "1 from nodes"),
        ("bpf", 0, Wire(1, 0, 9), "1 from the client"),
        ("bpf", 0, Wire(0, 0, 0), "nothing was tunnelled"),
    ],
)
def test_the_verdict_can_fail(used, failures, wire, complaint):
    tally = Tally("downloads", 2, +Counter({"wrong hash": failures}))
    assert complaint in runner.Outcome(used, tally, wire).complaint
