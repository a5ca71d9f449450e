"""Whether a node or a site wants new clients, for the DNS endpoints that follow it."""

import json
from collections.abc import Callable
from typing import Any

import trio

from anycastd.homing import Homing

_PATIENCE = 1.0  # seconds for a peer's reply


def of_host(report: dict[str, Any], has_server: bool) -> str | None:
    """What is wrong. Takes the keeper's report."""
    if report["drain"]:
        return "is drained"
    if not has_server:
        return "has no healthy server"
    sick = next((each["name"] for each in report["services"] if each["healthy"] is False), None)
    return f"fails the check of {sick}" if sick else None


async def ask_about(
    homing: Homing, own: Callable[[], str | None], holder: str, before: str | None
) -> str | None:
    """A site wants clients while any director does. A host whose daemon is away is as before."""
    problems: list[str | None] = []

    async def ask(name: str) -> None:
        peering, problem = homing.peering, before
        if name == homing.role.node.name:
            problem = own()
        elif (peer := peering.coordinator.peers.get(name)) and peer.is_silent:
            problem = "does not answer"
        else:
            with trio.move_on_after(_PATIENCE):
                reply = await peering.query(name, b'{"query": "standing"}')
                problem = json.loads(reply or b"{}").get("problem", before)
        problems.append(problem)

    async with trio.open_nursery() as nursery:
        for each in (homing.role.node, *homing.role.peers.values()):
            if each.site == holder if each.directs else each.name == holder:
                nursery.start_soon(ask, each.name)
    return min(filter(None, problems)) if problems and all(problems) else None
