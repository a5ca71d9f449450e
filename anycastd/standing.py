"""Whether a node or a site wants new clients, for the DNS endpoints that follow it."""

import json
from collections.abc import Callable
from typing import Any

import trio

from anycastd.config import Node
from anycastd.homing import Homing

UNHEARD = "has not reported yet"

_PATIENCE = 1.0  # seconds for a peer's reply

Standing = dict[str, str | None]  # has `problem`, unless that is not known


def holder_of(host: Node) -> str:
    """The name by which an endpoint follows it."""
    return host.site if host.site and host.directs else host.name


def of_host(report: dict[str, Any], has_server: bool) -> Standing:
    """Takes the keeper's report."""
    if report["drain"]:
        return {"problem": "is drained"}
    if not has_server:
        return {"problem": "has no healthy server"}
    verdicts = {each["healthy"]: each["name"] for each in report["services"] if each["checked"]}
    if False in verdicts:
        return {"problem": f"fails the check of {verdicts[False]}"}
    return {} if None in verdicts else {"problem": None}


class Standings:
    """A host that does not say is as it last said."""

    def __init__(self, homing: Homing, own: Callable[[], Standing]) -> None:
        self._homing, self._own = homing, own
        self._problems: dict[str, str | None] = {}  # by host

    async def ask_about(self, holder: str) -> str | None:
        """What is wrong. A site wants clients while any director does."""
        role = self._homing.role
        hosts = [h.name for h in (role.node, *role.peers.values()) if holder_of(h) == holder]
        async with trio.open_nursery() as nursery:
            for name in hosts:
                nursery.start_soon(self._ask, name)
        problems = [self._problems.get(name, UNHEARD) for name in hosts]
        return min(filter(None, problems), default=UNHEARD) if all(problems) else None

    async def _ask(self, name: str) -> None:
        peering, said = self._homing.peering, Standing()
        if name == self._homing.role.node.name:
            said = self._own()
        elif (peer := peering.coordinator.peers.get(name)) and peer.is_silent:
            said = {"problem": "does not answer"}
        else:
            with trio.move_on_after(_PATIENCE):
                said = json.loads(await peering.query(name, b'{"query": "standing"}') or b"{}")
        if "problem" in said:
            self._problems[name] = said["problem"]
