"""What a datapath is given, and what it offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from anycastd.config import Config, Node
from anycastd.core import gre
from anycastd.core.decision import View
from anycastd.core.flows import Stray
from anycastd.core.kernel import Tables, Wire
from anycastd.core.services import Address, ServiceTable
from anycastd.datapath.network import Network


@dataclass(frozen=True)
class Role:
    """A cluster as one of its nodes sees it."""

    config: Config
    node: Node
    run_dir: Path

    @cached_property
    def tunnel_keys(self) -> list[int]:
        """That we accept. We send with the first."""
        return [gre.derive_key(secret) for secret in self.config.secrets]

    @cached_property
    def tunnel_key(self) -> int:
        return self.tunnel_keys[0]

    @cached_property
    def peers(self) -> dict[int, Node]:
        return {peer.slot: peer for peer in self.config.nodes if peer != self.node}

    @cached_property
    def view(self) -> View:
        return View(self.config.plan, ServiceTable(self.config.services), self.peers)

    @property
    def tunnel_family(self) -> int:
        return self.node.address.version

    def tunnel_mtu(self, network: Network) -> int:
        return self.config.tunnel_mtu or network.mtu


class Listener(Protocol):
    """Takes what the hooks cannot settle. Neither call blocks."""

    def on_stray(self, stray: Stray) -> None: ...

    def on_connections(self, high_water: Sequence[bytes], closing: Sequence[bytes]) -> None: ...


class Datapath(Protocol):
    """Making one changes nothing on the host, and raises Unsupported if it cannot run there."""

    name: str

    @property
    def tables(self) -> Tables: ...

    @property
    def wire(self) -> Wire: ...

    def install(self, network: Network) -> None:
        """Puts the hooks on, or takes over those that are. They outlive this process."""

    def follow(self, network: Network) -> None:
        """Adapts to changed interfaces and routes."""

    async def serve(self, listener: Listener) -> None:
        """Does the daemon's share of the work until cancelled."""

    def hooked_interfaces(self) -> list[str]: ...

    def relayed(self) -> list[tuple[Address, int]]:
        """Service ports that the hooks leave alone, because NAT or a proxy answers for them."""

    def counters(self) -> dict[str, int]: ...
