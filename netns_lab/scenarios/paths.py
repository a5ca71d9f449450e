"""Paths that split, under connections that stay inside their home range."""

from collections.abc import Iterator

from netns_lab import servers, traffic
from netns_lab.scale import scaled
from netns_lab.stage import Stage
from netns_lab.topology import FAMILIES
from netns_lab.traffic import MIB, Tally

_BOTH_WAYS = (traffic.downloads, traffic.uploads)


def split_path(stage: Stage) -> Iterator[Tally]:
    """The router sprays every packet at random over the nodes."""
    lab = stage.lab
    lab.spray()
    for family in FAMILIES:
        for transfers in _BOTH_WAYS:
            yield transfers(lab, family, count=scaled(40, emulated=4))


def route_change(stage: Stage) -> Iterator[Tally]:
    """The route moves to another node in the middle of the transfers."""
    lab = stage.lab
    before, after = lab.nodes[:2]
    for family in FAMILIES:
        for transfers in _BOTH_WAYS:
            lab.pin(before)
            yield transfers(
                lab,
                family,
                count=scaled(10, emulated=2),
                size=4 * MIB,
                midway=lambda: lab.pin(after),
            )


def syn_only(stage: Stage) -> Iterator[Tally]:
    """Only the SYN reaches the node that owns the connection."""
    lab = stage.lab
    lab.pin_syns(lab.nodes[0])
    for family in FAMILIES:
        for transfers in _BOTH_WAYS:
            yield transfers(lab, family, count=scaled(10, emulated=2))


def short_connections(stage: Stage) -> Iterator[Tally]:
    """Many short connections, sprayed, under 1% loss."""
    lab = stage.lab
    lab.spray()
    lab.lose(0.01)
    for family in FAMILIES:
        yield traffic.short_connections(lab, family, count=scaled(10_000, emulated=500))


def server_first(stage: Stage) -> Iterator[Tally]:
    """A protocol in which the server speaks first, sprayed, under 1% loss."""
    lab = stage.lab
    lab.spray()
    lab.lose(0.01)
    with servers.greeters(lab):
        for family in FAMILIES:
            yield traffic.conversations(lab, family, count=scaled(1000, emulated=200))
