"""What a cluster file says of DNS steering. Domain names are in lower case, without a last dot."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from anycastd.config.check import Check
from anycastd.core.services import Address


class Span(NamedTuple):
    """Of addresses, with both ends."""

    first: Address
    last: Address


@dataclass(frozen=True)
class Responder:
    name: str
    listen: tuple[tuple[Address, int], ...]
    metrics: tuple[Address, int] | None = None


@dataclass(frozen=True)
class Zone:
    name: str
    nameservers: tuple[str, ...]
    contact: str  # an e-mail address
    serial: int = 1
    ttl: int = 3600
    negative_ttl: int = 30


@dataclass(frozen=True)
class Target:
    """A profile's endpoint. It has addresses, or a `cname`, or a `profile`."""

    name: str
    priority: int
    address: tuple[Address, ...] = ()
    cname: str | None = None
    profile: str | None = None
    state: str = "enabled"
    node: str | None = None
    checks: tuple[Check, ...] = ()  # one for each address, or for the name; or none
    weight: int = 1
    region: str | None = None
    regions: tuple[str, ...] = ()
    subnets: tuple[Span, ...] = ()
    coordinates: tuple[float, float] | None = None


@dataclass(frozen=True)
class Profile:
    name: str
    method: str
    endpoints: tuple[Target, ...]
    ttl: int
    domain: tuple[str, ...] = ()
    state: str = "enabled"
    short_ttl: int = 120
    limit: int = 8
    function: str | None = None
    fallback: str = "priority"


@dataclass(frozen=True)
class Steering:
    responders: tuple[Responder, ...] = ()
    zones: tuple[Zone, ...] = ()
    profiles: tuple[Profile, ...] = ()  # each after those that it nests
    directory: Path = Path()  # of the cluster file
    locations: str | None = None
    latencies: str | None = None
    rate_limit: int = 200

    def responder(self, name: str) -> Responder | None:
        return next((each for each in self.responders if each.name == name), None)

    @property
    def followed(self) -> dict[str, int]:
        """The nodes and sites whose health and drain an endpoint shares, with its longest TTL."""
        by_ttl = sorted(self.profiles, key=lambda profile: profile.ttl)
        return {e.node: profile.ttl for profile in by_ttl for e in profile.endpoints if e.node}
