"""The one sysctl that we change; kernel/bpf/conntrack.h says why."""

import errno
import socket
import subprocess
from pathlib import Path

from pyroute2 import NetlinkError, NFCTSocket
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttr, NFCTAttrTuple

from anycastd.datapath.requirements import find_tool

_BE_LIBERAL = Path("/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal")
_FLAG_BE_LIBERAL = 0x08
_TIME_WAIT, _CLOSE = 7, 8


def ensure_loaded() -> bool:
    """Whether the kernel has conntrack.

    The module tracks nothing until a firewall asks it to. But the programs can use its functions
    only if it is there when they load, and a firewall or Docker may start after us.
    """
    if not _BE_LIBERAL.exists() and (modprobe := find_tool("modprobe")):
        subprocess.run([modprobe, "nf_conntrack"], capture_output=True, check=False)
    return _BE_LIBERAL.exists()


def is_strict() -> bool:
    return _BE_LIBERAL.exists() and _BE_LIBERAL.read_text().strip() == "0"


def make_liberal() -> None:
    _BE_LIBERAL.write_text("1")


def make_strict() -> None:
    """Exempts the connections of the moment first: strict tracking would cut the homed ones."""
    if not _BE_LIBERAL.exists():
        return
    for family in (socket.AF_INET, socket.AF_INET6):
        _exempt_tracked(family)
    _BE_LIBERAL.write_text("0")


class _Liberal(NFCTAttr):  # type: ignore[misc]
    def attrs(self) -> list[object]:
        flags = {"value": (_FLAG_BE_LIBERAL, _FLAG_BE_LIBERAL)}  # the bits, and their mask
        both = [[f"CTA_PROTOINFO_TCP_FLAGS_{way}", flags] for way in ("ORIGINAL", "REPLY")]
        return [["CTA_PROTOINFO_TCP", {"attrs": both}]]


def _exempt_tracked(family: int) -> None:
    with NFCTSocket(nfgen_family=family) as netlink:
        live = [
            NFCTAttrTuple.from_netlink(family, entry.get("CTA_TUPLE_ORIG"))
            for entry in netlink.dump()
            if entry.get(("CTA_PROTOINFO", "CTA_PROTOINFO_TCP", "CTA_PROTOINFO_TCP_STATE"))
            not in (None, _TIME_WAIT, _CLOSE)
        ]
        for addresses in live:
            try:
                netlink.entry("set", tuple_orig=addresses, protoinfo=_Liberal())
            except NetlinkError as error:
                if error.code != errno.ENOENT:  # it has ended meanwhile
                    raise
