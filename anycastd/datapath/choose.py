"""From `--datapath` to a datapath."""

import logging
from collections.abc import Callable, Mapping

from anycastd.datapath import NAMES
from anycastd.datapath.bpf import BpfDatapath, BpfQueueDatapath
from anycastd.datapath.interface import Datapath, Role
from anycastd.datapath.module import ModuleDatapath, ModuleQueueDatapath
from anycastd.errors import Unsupported

log = logging.getLogger(__name__)

_MAKERS: Mapping[str, Callable[[Role], Datapath]] = {
    "bpf": BpfDatapath,
    "bpf-queue": BpfQueueDatapath,
    "module": ModuleDatapath,
    "module-queue": ModuleQueueDatapath,
}


def choose(wanted: str, role: Role) -> Datapath:
    if wanted != "auto":
        return _MAKERS[wanted](role)
    obstacles: dict[str, Unsupported] = {}
    for name in NAMES:
        try:
            datapath = _MAKERS[name](role)
        except Unsupported as obstacle:
            obstacles[name] = obstacle
            continue
        for other, reason in obstacles.items():
            log.info("Datapath %s cannot run. %s", other, reason)
        log.info("Chose datapath %s, the first that this host can run.", name)
        return datapath
    raise Unsupported(
        f"No datapath can run here.\n  bpf: {obstacles['bpf']}\n  module: {obstacles['module']}"
    )
