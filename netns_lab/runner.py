"""Plays a scenario in a fresh lab, with or without the product, and judges what happened."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from netns_lab import servers
from netns_lab.product import Cluster
from netns_lab.scenarios import Scenario
from netns_lab.topology import Lab, Layout, Wire
from netns_lab.traffic import Tally


@dataclass(frozen=True)
class Setup:
    datapath: str | None = "auto"  # None: stock Linux, the control
    tunnel_family: int = 4
    wildcard: bool = False  # nginx listens on every address, not on the VIPs
    layout: Layout = field(default_factory=Layout)


@dataclass(frozen=True)
class Outcome:
    datapath: str | None
    tally: Tally
    wire: Wire

    @property
    def complaint(self) -> str | None:
        """Why this is not what the scenario claims."""
        if self.datapath is None:
            if not self.tally.failures or not self.wire.resets:
                return "stock Linux did not break, so the scenario proves nothing"
        elif self.tally.failures:
            return "; ".join(f"{n} times: {why}" for why, n in self.tally.failures.most_common(3))
        elif self.wire.resets:
            wire = self.wire
            return f"resets: {wire.server_resets} from nodes, {wire.client_resets} from the client"
        elif not self.wire.tunnelled:
            return "nothing was tunnelled, so the path was not split"
        return None


def equip(lab: Lab, setup: Setup) -> str | None:
    """Starts the servers, and the product unless this is the control. Returns its datapath."""
    servers.start_nginx(lab, wildcard=setup.wildcard)
    cluster = Cluster(lab, tunnel_family=setup.tunnel_family)
    if setup.datapath is None:
        return None
    cluster.start(setup.datapath)
    return str(cluster.status(lab.nodes[0])["datapath"])


def play(scenario: Scenario, setup: Setup) -> list[Outcome]:
    with Lab(setup.layout) as lab:
        return list(observe(scenario, lab, equip(lab, setup)))


def observe(scenario: Scenario, lab: Lab, datapath: str | None) -> Iterator[Outcome]:
    before = lab.wire()
    for tally in scenario(lab):
        now = lab.wire()
        yield Outcome(datapath, tally, now.since(before))
        before = now
