"""Our programs on the interfaces' tcx and XDP hooks.

They are attached directly, not by links, so they stay without a process or a pinned file to hold
them. A later process finds them by asking the interfaces, and their maps by asking the programs.
Pins were rejected: their file system goes with the mount namespace of `ip netns exec` or of a
systemd unit, and would take the hooks along.
"""

import errno
import socket
from collections.abc import Iterable

from anycastd.datapath import libbpf, requirements
from anycastd.datapath.libbpf import TCX_EGRESS, TCX_INGRESS, Map, Program
from anycastd.datapath.programs import NAMES, TC_HOOKS
from anycastd.errors import Refusal


def ours(ifindex: int, hook: int, name: str | None = None) -> Program | None:
    """Without a name, that of homing."""
    try:
        programs = list(libbpf.attached_programs(ifindex, hook))
    except PermissionError:
        raise requirements.not_permitted() from None
    return next((each for each in programs if each.name == (name or NAMES[hook])), None)


def all_interfaces() -> list[int]:
    return [index for index, _ in socket.if_nameindex()]


def running_maps() -> dict[str, Map]:
    """The maps of the hooks that are on, by name. Empty if none are."""
    for ifindex in all_interfaces():
        for hook in TC_HOOKS:
            if program := ours(ifindex, hook):
                return program.maps()
    return {}


def are_on() -> bool:
    """Asks nothing of a host that cannot have them."""
    try:
        return bool(running_maps())
    except Refusal:
        return False


def attach(program: Program, hook: int, interfaces: Iterable[int]) -> None:
    for ifindex in interfaces:
        present = ours(ifindex, hook, program.name)
        if not present or present.id != program.id:
            try:
                program.attach(ifindex, hook, replacing=present)
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise


def detach(hook: int, interfaces: Iterable[int], name: str | None = None) -> None:
    for ifindex in interfaces:
        if present := ours(ifindex, hook, name):
            try:
                present.detach(ifindex, hook)
            except OSError as error:
                if error.errno not in (errno.ENODEV, errno.ENOENT):
                    raise


def is_hooked(ifindex: int) -> bool:
    return bool(ours(ifindex, TCX_INGRESS) and ours(ifindex, TCX_EGRESS))
