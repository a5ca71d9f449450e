"""What a cluster file says, once it is known to be sound."""

from dataclasses import dataclass, field
from pathlib import Path

from anycastd.core.ranges import RangePlan
from anycastd.core.services import Address, Service
from anycastd.errors import Refusal


@dataclass(frozen=True)
class Node:
    name: str
    slot: int
    address: Address
    bind: Address | None = None

    @property
    def local_address(self) -> Address:
        return self.bind or self.address


@dataclass(frozen=True)
class Config:
    services: tuple[Service, ...]
    nodes: tuple[Node, ...]
    key_file: Path
    # The one in use, then any other that is accepted. Empty if this user may not read them all.
    secrets: tuple[bytes, ...] = field(repr=False)
    second_key_file: Path | None = None
    slots: int = 16
    reset_hold: float = 5
    tunnel_mtu: int | None = None
    encapsulation: str = "gre"
    second_encapsulation: str | None = None
    geneve_port: int = 6081
    sync_port: int = 7473
    warnings: tuple[str, ...] = ()

    @property
    def plan(self) -> RangePlan:
        return RangePlan(self.slots)

    @property
    def encapsulations(self) -> set[str]:
        """That are accepted."""
        return {self.encapsulation, self.second_encapsulation or self.encapsulation}

    def node(self, name: str) -> Node:
        for node in self.nodes:
            if node.name == name:
                return node
        names = ", ".join(node.name for node in self.nodes)
        raise Refusal(f"The cluster file has no node {name!r}: give --node one of {names}.")
