"""The scenarios. Each sets the router's faults and yields the outcome of each kind of traffic.

They know nothing of the product: the same one must fail without it and hold with it.
"""

from collections.abc import Callable, Iterator

from netns_lab import servers, traffic
from netns_lab.topology import FAMILIES, Lab
from netns_lab.traffic import MIB, Tally

Scenario = Callable[[Lab], Iterator[Tally]]

_BOTH_WAYS = (traffic.downloads, traffic.uploads)


def split_path(lab: Lab) -> Iterator[Tally]:
    """The router sprays every packet at random over the nodes."""
    lab.spray()
    for family in FAMILIES:
        for transfers in _BOTH_WAYS:
            yield transfers(lab, family, count=40)


def route_change(lab: Lab) -> Iterator[Tally]:
    """The route moves to another node in the middle of the transfers."""
    before, after = lab.nodes[:2]
    for family in FAMILIES:
        for transfers in _BOTH_WAYS:
            lab.pin(before)
            yield transfers(lab, family, count=10, size=4 * MIB, midway=lambda: lab.pin(after))


def syn_only(lab: Lab) -> Iterator[Tally]:
    """Only the SYN reaches the node that owns the connection."""
    lab.pin_syns(lab.nodes[0])
    for family in FAMILIES:
        for transfers in _BOTH_WAYS:
            yield transfers(lab, family, count=10)


def short_connections(lab: Lab) -> Iterator[Tally]:
    """10,000 short connections of each family, sprayed, under 1% loss."""
    lab.spray()
    lab.lose(0.01)
    for family in FAMILIES:
        yield traffic.short_connections(lab, family, count=10_000)


def server_first(lab: Lab) -> Iterator[Tally]:
    """A protocol in which the server speaks first, sprayed, under 1% loss."""
    lab.spray()
    lab.lose(0.01)
    with servers.greeters(lab):
        for family in FAMILIES:
            yield traffic.conversations(lab, family, count=1000)


SCENARIOS: dict[str, Scenario] = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (split_path, route_change, syn_only, short_connections, server_first)
}
