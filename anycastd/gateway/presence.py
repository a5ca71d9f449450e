"""Finding and removing what a gateway or an appliance has left on a host.

Every `run` and `teardown` looks, so this imports little.
"""

import contextlib
from pathlib import Path

from anycastd.datapath import hooks, removal, tcprst
from anycastd.datapath.ledger import Ledger
from anycastd.datapath.libbpf import TCX_INGRESS, Program
from anycastd.errors import Refusal
from anycastd.gateway import devices

# By role: the program on each interface's ingress, and the role's own devices.
PROGRAMS = {"gateway": "anycastd_gate", "appliance": "anycastd_open"}
PAIRS = {"gateway": devices.CUTTER, "appliance": devices.PASSAGE}


def running(kind: str) -> Program | None:
    with contextlib.suppress(Refusal):  # a host that cannot use eBPF
        found = (hooks.ours(each, TCX_INGRESS, PROGRAMS[kind]) for each in hooks.all_interfaces())
        return next(filter(None, found), None)
    return None


def require_none_but(kind: str) -> None:
    """Two roles' hooks would take each other's packets."""
    present = [other for other in PROGRAMS if other != kind and running(other)]
    if kind in PROGRAMS and (tcprst.is_configured() or hooks.are_on()):
        present.append("node")
    if present:
        raise Refusal(
            f"This network namespace has the hooks of another role ({present[0]}): "
            "run `anycastd teardown` first."
        )


def remove(run_dir: Path) -> bool:
    """Returns whether there was anything."""
    found = False
    for kind in PROGRAMS:
        if program := running(kind):
            removal.stop_daemon(Ledger.read(program.maps()["ledger"]), run_dir)
        found |= undo(kind) or bool(program)
    return found


def undo(kind: str) -> bool:
    """Returns whether it had devices. An appliance's other program goes with them."""
    if running(kind):
        hooks.detach(TCX_INGRESS, hooks.all_interfaces(), PROGRAMS[kind])
    return devices.remove(PAIRS[kind])
