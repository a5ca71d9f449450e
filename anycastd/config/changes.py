"""What differs between two cluster files."""

import dataclasses
from collections.abc import Iterator, Mapping

from anycastd.config.model import Config, Node
from anycastd.config.steering_model import Steering

_TOLD_APART = (
    *("services", "nodes", "sites", "gateways", "appliances", "steering"),
    *("warnings", "key_file", "second_key_file"),
)
_NOT_HOMING = (*_TOLD_APART, "metrics", "routing")
_WORDS = {"secrets": "the keys", "routing": "[routing]"}


def differences(old: Config, new: Config) -> list[str]:
    """In words for a person."""
    settings = [
        f"changed {_WORDS.get(field.name, field.name)}"
        for field in dataclasses.fields(Config)
        if field.name not in _TOLD_APART and getattr(old, field.name) != getattr(new, field.name)
    ]
    return [
        *_compare("node", *({n.name: n for n in each.nodes if not n.site} for each in (old, new))),
        *_compare("host", *({n.name: n for n in each.nodes if n.site} for each in (old, new))),
        *_compare("site", *({site.name: site for site in each.sites} for each in (old, new))),
        *_compare("service", *({s.label: s for s in each.services} for each in (old, new))),
        *_compare("gateway", *({g.name: g for g in each.gateways} for each in (old, new))),
        *_compare("appliance", *({a.name: a for a in each.appliances} for each in (old, new))),
        *_of_steering(old.steering, new.steering),
        *settings,
    ]


def for_homing(config: Config, own: Node) -> object:
    """As much of it as this host's hooks and peers depend on."""
    site = config.site(own.site)
    return (
        {
            (n.name, n.slot, n.address, n.bind, n.xdp, n.site, n.directs, n.serves, n.sources)
            for n in (own, *config.peers_of(own))
        },
        {(s.prefix, s.ports, s.udp_ports, s.policy) for s in config.services},
        {(each.name, each.encapsulation, each.second_encapsulation) for each in config.sites},
        {each.name for each in config.sites if own.directs and each.standby == own.site},
        site and (site.table, site.hash_fields, site.hash_key, site.standby),
        [getattr(config, f.name) for f in dataclasses.fields(Config) if f.name not in _NOT_HOMING],
    )


def _of_steering(old: Steering, new: Steering) -> Iterator[str]:
    for kind in ("responder", "zone", "profile"):
        tables = ({each.name: each for each in getattr(one, f"{kind}s")} for one in (old, new))
        yield from _compare(kind, *tables)
    for key in ("locations", "latencies", "rate_limit"):
        if getattr(old, key) != getattr(new, key):
            yield f"changed {key}"


def _compare(kind: str, old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            verb = "added" if name not in old else "removed" if name not in new else "changed"
            yield f"{verb} {kind} {name}"
