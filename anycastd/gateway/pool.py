"""A gateway's appliances, what is known of their health, and the rows."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anycastd.config import Appliance, Gateway
from anycastd.core.services import Address
from anycastd.director.table import Server, Table
from anycastd.ops.checks import Healths, healths_for


class Pool:
    def __init__(self, gateway: Gateway, appliances: Sequence[Appliance], known: Healths) -> None:
        """Blocks while it hashes."""
        self.appliances = {each.name: each for each in appliances}
        self._checks = {
            each.name: dataclasses.replace(gateway.check, address=each.address)
            for each in appliances
        }
        self.healths = healths_for(self._checks.values(), known)
        servers = (Server(each.name, each.weight, each.state) for each in appliances)
        self._table = Table("maglev", gateway.hash_key, servers)
        packed = b"".join(self.appliances[name].address.packed for name in self._table.names)
        self._addresses = np.frombuffer(packed, np.uint32)
        self._rows: Mapping[str, int] = {}

    @property
    def healthy(self) -> set[str]:
        return {name for name, check in self._checks.items() if self.healths[check].is_healthy}

    def encode(self) -> tuple[bytes, set[Address]]:
        """Each row's address, and the appliances that keep the flows that they have.

        With none healthy, all count as healthy: the check may be wrong, and nothing is let past.
        """
        healthy = self.healthy or set(self.appliances)
        rows = self._table.rows(healthy)
        owners = rows.server if rows else self._table.last_resort(healthy, ())
        counts = np.bincount(owners, minlength=len(self.appliances)).tolist()
        self._rows = dict(zip(self._table.names, counts, strict=True))
        return self._addresses[owners].tobytes(), {self.appliances[n].address for n in healthy}

    def problem(self, name: str) -> str | None:
        return self.healths[self._checks[name]].problem

    def report(self, flows: Mapping[Address, int]) -> list[dict[str, Any]]:
        healthy = self.healthy
        return [
            {
                "name": name,
                "address": str(each.address),
                "state": each.state,
                "weight": each.weight,
                "healthy": name in healthy,
                "rows": self._rows[name],
                "flows": flows.get(each.address, 0),
                "problem": self.problem(name),
            }
            for name, each in self.appliances.items()
        ]
