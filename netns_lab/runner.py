"""Plays a scenario in a fresh lab, with or without the product, and judges what happened."""

import contextlib
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from netns_lab import servers
from netns_lab.product import PORTS, Cluster
from netns_lab.recorder import recording
from netns_lab.scenarios import Scenario
from netns_lab.sites import Sites, layout_for
from netns_lab.stage import Broken, Dice, Stage
from netns_lab.strategies import REDIRECT, Strategy
from netns_lab.topology import Lab, Layout, Wire
from netns_lab.traffic import Tally


@dataclass(frozen=True)
class Setup:
    datapath: str | None = "auto"  # None: the control. Or several, as `Cluster.start` takes them.
    tunnel_family: int = 4
    wildcard: bool = False  # nginx listens on every address, not on the VIPs
    layout: Layout = field(default_factory=Layout)
    encapsulation: str = "gre"
    dice: Dice = field(default_factory=Dice)
    strategy: Strategy = field(default_factory=Strategy)


@dataclass(frozen=True)
class Outcome:
    datapath: str | None
    tally: Tally
    wire: Wire

    @property
    def complaint(self) -> str | None:
        """Why this is not what the scenario claims."""
        tally, wire = self.tally, self.wire
        if self.datapath is None:
            if not tally.failures or not (wire.resets or tally.wants_resets or tally.may_stall):
                return "the control did not break, so the scenario proves nothing"
        elif tally.failures:
            return "; ".join(f"{n} times: {why}" for why, n in tally.failures.most_common(3))
        elif tally.wants_resets:
            return None if wire.server_resets else "no node sent a reset"
        elif wire.resets and not tally.allows_resets:
            return f"resets: {wire.server_resets} from nodes, {wire.client_resets} from the client"
        elif tally.needs_tunnel and not wire.tunnelled:
            return "nothing was tunnelled, so the path was not split"
        return None


def equip(
    lab: Lab,
    setup: Setup,
    slots: int | None = None,
    ports: Sequence[int] = PORTS,
    kind: type[Cluster] | None = None,
) -> Stage:
    """Starts the servers, and the product unless this is the control."""
    kind = kind or (Sites if any("-" in node.name for node in lab.nodes) else Cluster)
    if setup.datapath and setup.strategy.name == REDIRECT:
        servers.start_redirecting_nginx(lab)
    else:
        servers.start_nginx(lab, wildcard=setup.wildcard or kind is not Cluster)  # for their checks
    cluster = kind(
        lab,
        tunnel_family=setup.tunnel_family,
        encapsulation=setup.encapsulation,
        slots=slots,
        ports=ports,
        strategy=setup.strategy,
    )
    if setup.datapath is None:
        return Stage(lab, cluster, None, setup.dice)
    if setup.strategy.name == "option":
        cluster.equip_client()
    if setup.dice.upgrade_from:
        cluster.programs = dict.fromkeys(lab.nodes, setup.dice.upgrade_from)
    cluster.start(setup.datapath)
    chosen = [
        cluster.status(node)["datapath"] for node in lab.nodes[: setup.datapath.count(",") + 1]
    ]
    return Stage(lab, cluster, ",".join(chosen), setup.dice)


def play(
    scenario: Scenario, setup: Setup, *, control: bool = False, captures: Path | None = None
) -> list[Outcome]:
    """Of the datapath, a control takes at most the hooks. `captures` is a directory to fill."""
    with Lab(layout_for(scenario.hosts, setup.layout) if scenario.hosts else setup.layout) as lab:
        own = replace(setup, datapath=None) if control else setup
        stage = equip(lab, own, scenario.slots, scenario.ports, scenario.cluster)
        if control and scenario.control_has_hooks:
            stage.cluster.start(setup.datapath or "auto")
            for node in lab.nodes:
                stage.cluster.stop(node, signal.SIGKILL)
        with recording(stage, captures) if captures else contextlib.nullcontext():
            return list(observe(scenario, stage))


def observe(scenario: Scenario, stage: Stage) -> Iterator[Outcome]:
    before = stage.lab.wire()
    try:
        for tally in scenario.play(stage):
            now = stage.lab.wire()
            yield Outcome(stage.datapath, tally, now.since(before))
            before = now
    except Broken as broken:
        tally = Tally("the rest", 1, Counter([str(broken)]))
        yield Outcome(stage.datapath, tally, stage.lab.wire().since(before))
