"""`anycastd drain` and `undrain`, which wait for the routes to move and the connections to end."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from anycastd.errors import Refusal
from anycastd.ops import control

_ROUTES_PATIENCE = 15.0  # seconds
_ROUTES_INTERVAL, _CENSUS_INTERVAL = 0.05, 1.0


def await_routes(run_dir: Path) -> Mapping[str, Any]:
    """Returns the status, once each route is what the daemon wants it to be."""
    deadline = time.monotonic() + _ROUTES_PATIENCE
    while True:
        status = control.ask(run_dir, "status")
        if not (
            wrong := [r for r in status["routes"] if not r["wanted"] or r["state"] != r["wanted"]]
        ):
            return status
        if time.monotonic() > deadline:
            why = wrong[0]["problem"] or "its checks have no verdict yet"
            raise Refusal(
                f"The daemon goes on, but {wrong[0]['prefix']} is not seen to have moved. {why}."
            )
        time.sleep(_ROUTES_INTERVAL)


def count_down(run_dir: Path, timeout: float | None) -> Iterator[Mapping[str, Any]]:
    """A census each second, until no connection is left, none begins, and DNS has forgotten us."""
    began, last_syns = time.monotonic(), None
    while True:
        census = control.ask(run_dir, "census")
        seconds, syns = time.monotonic() - began, census["syns"]
        is_cached = seconds < (census.get("dns_ttl") or 0)
        is_over = not census["connections"] and syns == last_syns and not is_cached
        new = 0 if last_syns is None else syns - last_syns
        yield {
            "seconds": round(seconds),
            "connections": census["connections"],
            "new": new,
            "done": is_over,
        }
        if is_over:
            return
        if census["can_drain"] and not census["drain"]:
            raise Refusal("Somebody has undrained this node.")
        if timeout is not None and seconds >= timeout:
            if is_cached and not census["connections"]:
                raise Refusal(f"After {timeout:g} s, resolvers may still send clients here.")
            raise Refusal(f"After {timeout:g} s, connections are still open: see `anycastd flows`.")
        last_syns = syns
        time.sleep(_CENSUS_INTERVAL)
