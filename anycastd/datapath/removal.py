"""Taking the hooks off, and undoing what came with them."""

import time
from collections.abc import Mapping
from pathlib import Path

from anycastd.core.flows import Ends
from anycastd.core.services import has_port
from anycastd.datapath import (
    conntrack,
    firewall,
    gre_device,
    hooks,
    network,
    reverse_path,
    sockets,
    tcprst,
)
from anycastd.datapath.ledger import Ledger
from anycastd.datapath.libbpf import TCX_EGRESS, TCX_INGRESS, XDP, Map

# Two retransmissions of a SYN-ACK, after which even a deferred accept goes ahead, and a margin.
_HANDSHAKE_PATIENCE = 5.0
_COOKIE_PATIENCE = 1.0
_POLL_INTERVAL = 0.02
_COOKIE_EPOCH_SHIFT = 36


def remove_hooks(run_dir: Path) -> bool:
    """Returns whether there were any."""
    if tcprst.is_configured():
        _remove_module_hooks(run_dir)
        return True
    # A daemon may have died between making the device and configuring the module.
    had_device = gre_device.remove()
    if tcprst.PATH.exists() and not hooks.are_on():  # such a host need not have libbpf
        return had_device
    return _remove_programs(run_dir) or had_device


def stop_daemon(ledger: Ledger, run_dir: Path) -> None:
    if daemon := ledger.living_daemon():
        if ledger.run_dir != str(run_dir):
            raise ledger.refuse_rival(daemon)
        daemon.stop(joins=True)  # its run directory was deleted


def _remove_module_hooks(run_dir: Path) -> None:
    with tcprst.Device() as device:
        stop_daemon(Ledger.decode(device.status().note), run_dir)
        # Any other homed handshake is the kernel's own, and ends without us.
        device.set_flags(device.status().flags | tcprst.Flag.NO_HOMING)
        if device.status().cookies_outstanding:
            time.sleep(_COOKIE_PATIENCE)
        undo_module(device)


def undo_module(device: tcprst.Device) -> None:
    """The GRE device goes first, so that it is never without its filter."""
    gre_device.remove()
    device.clear()


def _remove_programs(run_dir: Path) -> bool:
    maps = hooks.running_maps()
    if not maps:
        return False
    ledger = Ledger.read(maps["ledger"])
    stop_daemon(ledger, run_dir)
    # A client that has seen a folded ISN needs the ingress hook until its handshake is over.
    hooks.detach(TCX_EGRESS, hooks.all_interfaces())
    _await_handshakes(maps)
    undo(ledger)
    return True


def undo(ledger: Ledger) -> None:
    """The ingress hooks go last: they hold the ledger, so a failure leaves it for another try."""
    hooks.detach(XDP, network.interfaces_with_xdp())
    hooks.detach(TCX_EGRESS, hooks.all_interfaces())
    if ledger.made_conntrack_liberal and not conntrack.is_strict():
        conntrack.make_strict()
    if ledger.made_loopback_forward:
        reverse_path.undo()
    firewall.remove_rules(ledger)
    hooks.detach(TCX_INGRESS, hooks.all_interfaces())


def _await_handshakes(maps: Mapping[str, Map]) -> None:
    deadline = time.monotonic() + _HANDSHAKE_PATIENCE
    ports = maps["port_sets"].get(0)
    pending = _half_open(ports)
    cookies_until = memoryview(maps["cookies_until"].get(0)).cast("Q")[0]
    if cookies_until and cookies_until >= time.monotonic_ns() >> _COOKIE_EPOCH_SHIFT:
        time.sleep(_COOKIE_PATIENCE)  # a cookie leaves no state to wait on
    while pending and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
        pending &= _half_open(ports)


def _half_open(ports: bytes) -> set[Ends]:
    half_open = sockets.listing([sockets.State.SYN_RECEIVED])
    return {each.ends for each in half_open if has_port(ports, each.ends.port)}
