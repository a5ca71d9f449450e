"""Keeps a datapath in step with the host's interfaces and routes, and the ways to the peers."""

import dataclasses
import logging
from collections.abc import Callable, Mapping

import trio

from anycastd.core.services import Address
from anycastd.datapath import network
from anycastd.datapath.changes import Changes
from anycastd.datapath.interface import Datapath, Role

log = logging.getLogger(__name__)

# Seconds between two surveys. A host with full BGP tables never stops changing its routes, but an
# interface resets strays until it is hooked.
_REST_FOR_ROUTES, _REST_FOR_INTERFACES = 1.0, 0.02
_REST_BY_WORK = 3  # times as long as the survey took, if that is less than the rest for routes
_PATHS_INTERVAL = 0.25


def survey(role: Role) -> network.Network:
    return network.survey(role.node.local_address, [peer.address for peer in role.peers.values()])


class Follower:
    def __init__(
        self,
        role: Role,
        datapath: Datapath,
        found: network.Network,
        narrow_paths: Callable[[], Mapping[Address, int]],
    ) -> None:
        self.network = found
        self._role = role
        self._datapath = datapath
        self._narrow_paths = narrow_paths
        self._adapting = trio.Lock()

    async def serve(self, interfaces: Changes, routes: Changes) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._catch_up)  # a predecessor may have taken the news
            nursery.start_soon(self._follow, interfaces, _REST_FOR_INTERFACES)
            nursery.start_soon(self._follow, routes, _REST_FOR_ROUTES)
            while True:
                await trio.sleep(_PATHS_INTERVAL)
                if self._narrow_paths() != self.network.narrow_paths:
                    await self._catch_up()

    async def retry_xdp(self) -> None:
        async with self._adapting:
            self._datapath.xdp.try_again()
            await trio.to_thread.run_sync(self._adapt, self._narrow_paths())

    async def _follow(self, changes: Changes, least_rest: float) -> None:
        while True:
            await changes.wait()
            took = await self._catch_up()
            await trio.sleep(max(least_rest, min(_REST_BY_WORK * took, _REST_FOR_ROUTES)))

    async def _catch_up(self) -> float:
        """Returns how long that took."""
        async with self._adapting:
            began = trio.current_time()
            while True:
                if await trio.to_thread.run_sync(self._adapt, self._narrow_paths()):
                    return trio.current_time() - began
                await trio.sleep(_REST_FOR_ROUTES)

    def _adapt(self, narrow_paths: Mapping[Address, int]) -> bool:
        try:
            found = dataclasses.replace(survey(self._role), narrow_paths=narrow_paths)
            self._datapath.follow(found)
        except OSError as error:
            log.warning("Could not follow a change of the network, and will try again: %s", error)
            return False
        self._log_news(self.network, found)
        self.network = found
        return True

    def _log_news(self, before: network.Network, now: network.Network) -> None:
        role = self._role
        if (mtu := role.tunnel_mtu(now)) != role.tunnel_mtu(before):
            log.warning("The tunnel's MTU is now %d.", mtu)
        if before.has_local_address and not now.has_local_address:
            log.warning("%s, this node's address, has left the host.", role.node.local_address)
        for peer in role.peers.values():
            narrow = now.narrow_paths.get(peer.address)
            if narrow == before.narrow_paths.get(peer.address):
                continue
            if narrow:
                log.warning(
                    "The way to %s drops packets of more than %d bytes, so the tunnel keeps to "
                    "that. With it as tunnel_mtu, no start has to find that out again.",
                    peer.name,
                    narrow,
                )
            else:
                log.info("The way to %s no longer keeps the tunnel under %d bytes.", peer.name, mtu)
