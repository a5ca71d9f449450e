"""Our programs on the interfaces' tc and XDP hooks.

They are attached directly, not by links, so they stay without a process or a pinned file to hold
them. A later process finds them by asking the interfaces, and their maps by asking the programs.
Pins were rejected: their file system goes with the mount namespace of `ip netns exec` or of a
systemd unit, and would take the hooks along.
"""

import contextlib
import errno
import socket
from collections.abc import Iterable, Iterator

from anycastd.datapath import libbpf, requirements, tc_filters
from anycastd.datapath.ledger import Ledger
from anycastd.datapath.libbpf import TCX_EGRESS, TCX_INGRESS, Map, Program
from anycastd.datapath.programs import HOLDER, NAMES, TC_HOOKS
from anycastd.errors import Refusal

LOOPBACK = 1


def are_filters(hook: int) -> bool:
    return hook in TC_HOOKS and not libbpf.has_tcx()


def all_ours(ifindex: int, hook: int, name: str | None = None) -> list[Program]:
    """Without a name, those of homing. There are two only while one gets ahead of the other."""
    try:
        find = tc_filters.programs if are_filters(hook) else libbpf.attached_programs
        return [each for each in find(ifindex, hook) if each.name == (name or NAMES[hook])]
    except PermissionError:
        raise requirements.not_permitted() from None


def ours(ifindex: int, hook: int, name: str | None = None) -> Program | None:
    return next(iter(all_ours(ifindex, hook, name)), None)


def all_interfaces() -> list[int]:
    return [index for index, _ in socket.if_nameindex()]


def running_maps() -> dict[str, Map]:
    """The maps of the hooks that are on, by name. Empty if none are."""
    if holder := ours(LOOPBACK, TCX_INGRESS, HOLDER):
        return holder.maps()
    for ifindex in all_interfaces():
        for hook in TC_HOOKS:
            if program := ours(ifindex, hook):
                return program.maps()
    return {}


def _ledger() -> Ledger | None:
    """Asks nothing of a host that cannot have hooks."""
    try:
        maps = running_maps()
    except Refusal:
        return None
    return Ledger.read(maps["ledger"]) if maps else None


def are_on() -> bool:
    """Not if `teardown` has left only translation."""
    return bool((ledger := _ledger()) and not ledger.reaper)


def only_translate() -> bool:
    return bool((ledger := _ledger()) and ledger.reaper)


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    """An interface may go at any moment."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def attach(program: Program, hook: int, interfaces: Iterable[int]) -> None:
    """On tcx or XDP. A new one goes first, and one that replaces another takes its place."""
    for ifindex in interfaces:
        present = all_ours(ifindex, hook, program.name)
        with unless_gone():
            if program.id not in (each.id for each in present):
                program.attach(ifindex, hook, replacing=present.pop(0) if present else None)
            for each in present:
                if each.id != program.id:
                    each.detach(ifindex, hook)


def detach(hook: int, interfaces: Iterable[int], name: str | None = None) -> None:
    for ifindex in interfaces:
        with unless_gone(), contextlib.suppress(FileNotFoundError):
            if are_filters(hook):
                tc_filters.detach(ifindex, hook, name or NAMES[hook])
                continue
            for each in all_ours(ifindex, hook, name):
                each.detach(ifindex, hook)


def detach_all() -> None:
    """But for XDP. The holder goes last, so that a failure leaves the ledger for another try."""
    for hook in (TCX_EGRESS, TCX_INGRESS):
        detach(hook, all_interfaces())
    detach(TCX_INGRESS, [LOOPBACK], HOLDER)


def is_hooked(ifindex: int) -> bool:
    return bool(ours(ifindex, TCX_INGRESS))
