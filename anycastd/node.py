"""`anycastd run`: wires a datapath, the peers, the control socket and the network together."""

import logging
import resource
import signal
import socket
from collections import Counter
from pathlib import Path
from typing import Any

import trio

from anycastd import peering
from anycastd.config import Config
from anycastd.datapath import counters, network, requirements
from anycastd.datapath.changes import Changes
from anycastd.datapath.choose import choose
from anycastd.datapath.interface import Datapath, Role
from anycastd.errors import Refusal
from anycastd.follower import Follower, survey
from anycastd.ops import alarms, control_server, rundir

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@network.netlink_errors_as_os_errors()
def run(config: Config, name: str, datapath_name: str, run_dir: Path) -> None:
    node = config.node(name)
    requirements.require_privileges()
    if not config.secrets:
        raise Refusal("This user may not read the cluster's key files: use sudo.")
    role = Role(config, node, run_dir)

    # Two streams for each peer, and those that have yet to greet.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    # A stop waits until the hooks are wholly on or wholly off again.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    with (
        rundir.claim(run_dir) as claim,
        Changes.of_interfaces() as interfaces,
        Changes.of_routes() as routes,
    ):
        found = survey(role)
        if not found.has_local_address:
            raise Refusal(
                f"{node.local_address}, the address of node {name}, is not on this host: "
                "check --node, or behind NAT give the node a `bind` address."
            )
        datapath = choose(datapath_name, role)
        with control_server.listening(run_dir) as control, peering.listening(role) as sync:
            datapath.install(found)
            claim.sign(network.namespace_cookie())
            _warn_of_gaps(role, found)
            trio.run(_Daemon(role, datapath, found).serve, control, sync, interfaces, routes)


def _warn_of_gaps(role: Role, found: network.Network) -> None:
    for warning in role.config.warnings:
        log.warning("%s", warning)
    for prefix in role.view.services.ports_by_prefix:
        if prefix.num_addresses == 1 and not network.is_local(prefix.network_address):
            log.warning("The service address %s is not on this host.", prefix.network_address)
    for peer in role.peers.values():
        if peer.address not in found.routes:
            log.warning("There is no route to %s (%s).", peer.name, peer.address)
    if role.tunnel_mtu(found) > found.mtu:
        log.warning(
            "tunnel_mtu is %d, but the way to the peers takes only %d bytes: set it lower.",
            role.tunnel_mtu(found),
            found.mtu,
        )


class _Daemon:
    def __init__(self, role: Role, datapath: Datapath, found: network.Network) -> None:
        self._role = role
        self._datapath = datapath
        self._peering = peering.Peering(role, datapath)
        self._follower = Follower(role, datapath, found, self._peering.narrow_paths)
        self._is_leaving = False

    async def serve(
        self, control: socket.socket, sync: socket.socket, interfaces: Changes, routes: Changes
    ) -> None:
        commands = {"status": self._status, "leave": self._leave}
        with trio.open_signal_receiver(*_SIGNALS) as signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._peering.serve, sync)
                nursery.start_soon(alarms.watch, self._counters)
                nursery.start_soon(self._follower.serve, interfaces, routes)
                nursery.start_soon(control_server.serve, control, commands)
                log.info(
                    "Node %s is ready: slot %d, datapath %s, on %s.",
                    self._role.node.name,
                    self._role.node.slot,
                    self._datapath.name,
                    ", ".join(self._datapath.hooked_interfaces()),
                )
                while await anext(signals) == signal.SIGHUP:
                    log.warning("SIGHUP is ignored: restart the daemon to apply a changed file.")
                if self._is_leaving:
                    await self._peering.say_goodbye()
                nursery.cancel_scope.cancel()
        if self._is_leaving:
            log.info("Stopped by `anycastd teardown`.")
        else:
            log.info("Stopped. The hooks stay on until `anycastd teardown`.")

    def _leave(self) -> dict[str, Any]:
        """`teardown` is about to stop us, and the hooks will not stay."""
        self._is_leaving = True
        return {}

    def _counters(self) -> dict[str, int]:
        total = Counter(self._datapath.counters()) + self._peering.counters()
        return dict.fromkeys(counters.ALL, 0) | total

    def _status(self) -> dict[str, Any]:
        role = self._role
        interfaces = self._datapath.hooked_interfaces()
        return {
            "node": role.node.name,
            "slot": role.node.slot,
            "ready": bool(interfaces),
            "datapath": self._datapath.name,
            "interfaces": interfaces,
            "encapsulation": role.config.encapsulation,
            "tunnel_mtu": role.tunnel_mtu(self._follower.network),
            **self._peering.report(),
            "relayed": [
                {"address": str(address), "port": port}
                for address, port in self._datapath.relayed()
            ],
            "counters": self._counters(),
        }
