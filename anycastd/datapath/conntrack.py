"""The one sysctl that we change; kernel/bpf/conntrack.h says why."""

from pathlib import Path

from anycastd.datapath import ctnetlink
from anycastd.datapath.requirements import load_module

_BE_LIBERAL = Path("/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal")


def ensure_loaded() -> bool:
    """Whether the kernel has conntrack.

    The module tracks nothing until a firewall asks it to. But the programs can use its functions
    only if it is there when they load, and a firewall or Docker may start after us.
    """
    if not _BE_LIBERAL.exists():
        load_module("nf_conntrack")
    return _BE_LIBERAL.exists()


def is_tracking() -> bool:
    count = _BE_LIBERAL.with_name("nf_conntrack_count")
    return count.exists() and int(count.read_text()) > 0


def is_strict() -> bool:
    return _BE_LIBERAL.exists() and _BE_LIBERAL.read_text().strip() == "0"


def make_liberal() -> None:
    _BE_LIBERAL.write_text("1")


def make_strict() -> None:
    """Exempts the connections of the moment first: strict tracking would cut the homed ones."""
    if not _BE_LIBERAL.exists():
        return
    ctnetlink.make_entries_liberal()
    _BE_LIBERAL.write_text("0")
