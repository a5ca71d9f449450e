"""The profiles as they run: whose endpoints are healthy, and from a query to addresses. No I/O."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dns.name

from anycastd.config.steering_model import Profile, Steering, Target
from anycastd.steering.function import Function
from anycastd.steering.methods import METHODS, Asker, Picker, Standing
from anycastd.steering.sources import Sources

MAX_ADDRESSES = 2000  # in one answer, which then still fits TCP

_WANTED = (4, 6, 0)  # the family of the addresses that a query asks for, if any

# Packed addresses or else a name on the wire, and the TTL.
Answer = tuple[Sequence[bytes], bytes | None, int]
# What is wrong with an endpoint's address of each family, or under 0 with its name or profile.
Diagnosis = Callable[[Target], Mapping[int, str]]


class _Endpoint:
    def __init__(self, target: Target, child: "Steered | None", is_on: bool) -> None:
        self.target, self.child = target, child
        self.cname = dns.name.from_text(target.cname).to_wire() if target.cname else None
        self.addresses = {
            wanted: tuple(each.packed for each in target.address if each.version == wanted)
            for wanted in _WANTED
        }
        self.is_active: bool = (
            is_on and target.state == "enabled" and (not child or child.is_active)
        )
        self.offers = child.offers if child else {0, *(each.version for each in target.address)}
        if target.cname:
            self.offers = set(_WANTED)
        self.healthy: set[int] = set()  # of what it offers
        self.problem: str | None = None
        self.answers = 0

    def examine(self, diagnose: Diagnosis) -> None:
        problems = diagnose(self.target)
        able = self.child.healthy if self.child else self.offers
        self.healthy = set() if 0 in problems else able - problems.keys()
        if self.healthy == {0}:
            self.healthy = set()
        nested = "it has no healthy endpoint" if self.child and not able else None
        self.problem = "; ".join(dict.fromkeys(problems.values())) or nested
        if not self.is_active:
            self.problem = None


class Steered:
    """One profile."""

    def __init__(
        self,
        profile: Profile,
        others: Mapping[str, "Steered"],
        sources: Sources,
        counters: Counter[str],
    ) -> None:
        self.profile = profile
        self.endpoints = [
            _Endpoint(each, others.get(each.profile or ""), profile.state == "enabled")
            for each in profile.endpoints
        ]
        self._active = [i for i, each in enumerate(self.endpoints) if each.is_active]
        self.is_active: bool = bool(self._active)
        self.offers: set[int] = {f for i in self._active for f in self.endpoints[i].offers}
        self.healthy: set[int] = set()
        self.gives_name: bool = any(
            each.cname or (each.child and each.child.gives_name)
            for each in (self.endpoints[i] for i in self._active)
        )
        # A resolver uses a CNAME for every type, so the type must not decide whether there is one.
        # It never does under `geographic`.
        self._ignores_type = self.gives_name and profile.method != "geographic"
        self._method = (
            Function(profile, sources, counters)
            if profile.method == "function"
            else METHODS[profile.method](profile, sources.tables)
        )
        self._standings: dict[int, Standing] = {}
        self._pickers: dict[int, Picker] = {}

    def examine(self, diagnose: Diagnosis) -> None:
        """After the profiles that it nests."""
        for each in self.endpoints:
            each.examine(diagnose)
        self.healthy = {wanted for i in self._active for wanted in self.endpoints[i].healthy}
        for wanted in _WANTED:
            standing = Standing(self._active, self._usable(wanted))
            if standing != self._standings.get(wanted):
                self._standings[wanted] = standing
                self._pickers[wanted] = self._method.picker(standing)

    def _usable(self, wanted: int) -> list[int]:
        every = [(i, self.endpoints[i]) for i in self._active]
        able = [(i, e.offers, e.healthy if self.healthy else e.offers) for i, e in every]
        if self._ignores_type:
            whole = [i for i, offers, healthy in able if healthy == offers]
            return whole or [i for i, _, healthy in able if healthy]
        if self.profile.method == "subnet":  # whose endpoint keeps its clients if it lacks a family
            return [i for i, offers, healthy in able if healthy and wanted not in offers - healthy]
        return [i for i, _, healthy in able if wanted in healthy]

    def answer(self, asker: Asker) -> Answer:
        """A name stands alone in DNS: it is the answer if it comes first, and is else left out."""
        picked, ttl = self._pickers[asker.wanted](asker)
        addresses: Sequence[bytes] = ()
        for index in picked:
            each = self.endpoints[index]
            more: Sequence[bytes] = each.addresses[asker.wanted]
            if self._ignores_type and each.healthy and asker.wanted not in each.healthy:
                more = ()
            cname = each.cname
            if each.child:
                more, cname, own_ttl = each.child.answer(asker)
                ttl = min(ttl, own_ttl)
            if cname and len(picked) > 1:
                ttl = min(ttl, self.profile.short_ttl)
            if cname and index == picked[0]:
                each.answers += 1
                return (), cname, ttl
            if more:
                each.answers += 1
                addresses = [*addresses, *more] if addresses else more
        if len(picked) > 1:
            addresses = list(dict.fromkeys(addresses))[:MAX_ADDRESSES]
        return addresses, None, ttl

    def report(self) -> dict[str, Any]:
        return {
            "name": self.profile.name,
            "method": self.profile.method,
            "domains": self.profile.domain,
            "state": self.profile.state,
            "healthy": bool(self.healthy),
            "endpoints": [
                {
                    "name": each.target.name,
                    "state": each.target.state,
                    "healthy": bool(each.healthy) if each.is_active else None,
                    "problem": each.problem,
                    "answers": each.answers,
                }
                for each in self.endpoints
            ],
        }


class Profiles:
    """It answers once it has been examined."""

    def __init__(self, steering: Steering, sources: Sources, counters: Counter[str]) -> None:
        self.by_name: dict[str, Steered] = {}
        for each in steering.profiles:
            self.by_name[each.name] = Steered(each, self.by_name, sources, counters)

    @property
    def endpoints(self) -> dict[tuple[str, str], _Endpoint]:
        return {(n, e.target.name): e for n, each in self.by_name.items() for e in each.endpoints}

    def examine(self, diagnose: Diagnosis) -> None:
        for each in self.by_name.values():
            each.examine(diagnose)

    def count_on_from(self, before: "Profiles") -> None:
        earlier = before.endpoints
        for key, each in self.endpoints.items():
            each.answers = earlier[key].answers if key in earlier else 0
