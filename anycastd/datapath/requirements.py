"""What the datapaths need of a host, checked before anything is changed."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from anycastd.core.services import ServiceTable
from anycastd.core.strategies import Policy
from anycastd.datapath import libbpf, tcprst
from anycastd.errors import Refusal, Unsupported

_CAPABILITIES = {"CAP_NET_ADMIN": 12, "CAP_NET_RAW": 13, "CAP_SYS_ADMIN": 21}
_SINCE_6_1 = "bpf_mem_cache_alloc"  # with which a hash map takes memory only as it fills


def require_privileges() -> None:
    status = Path("/proc/self/status").read_text()
    held = int(re.findall(r"^CapEff:\s*(\w+)", status, re.MULTILINE)[0], 16)
    if missing := [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]:
        raise Refusal(f"This needs root, and lacks {', '.join(missing)}: run it with sudo.")


def not_permitted() -> Refusal:
    return Refusal(
        "The kernel does not let this process use eBPF: "
        "run it as root on the host itself, not in an unprivileged container."
    )


def require_kernel() -> None:
    try:
        is_recent = libbpf.kernel_has_function(_SINCE_6_1)
    except OSError:
        raise Unsupported(
            "The kernel does not describe itself in /sys/kernel/btf/vmlinux: "
            "boot one built with CONFIG_DEBUG_INFO_BTF, as distributions' kernels are."
        ) from None
    if not is_recent:
        raise Unsupported(f"Linux {platform.release()} is too old: boot Linux 6.1 or newer.")


def require_timestamps(services: ServiceTable) -> None:
    setting = Path("/proc/sys/net/ipv4/tcp_timestamps")
    if services.uses(Policy.BY_TIMESTAMP) and setting.read_text().strip() == "0":
        raise Refusal(
            'A service has strategy = "timestamp", but this host sends no TCP timestamps: '
            "set net.ipv4.tcp_timestamps to 1, or choose another strategy."
        )


def require_module() -> None:
    if not tcprst.PATH.exists() and (failure := load_module("tcprst")):
        if "Key was rejected" in failure or "Required key" in failure:
            raise Unsupported(
                "The kernel refuses the tcprst module's signature, as under Secure Boot: "
                "enrol DKMS's key (mokutil --import /var/lib/dkms/mok.pub) and reboot."
            )
        raise Unsupported(
            f"The tcprst module cannot be loaded ({failure}): run `anycastd install-module`."
        )
    try:
        with tcprst.Device():
            pass
    except OSError as error:
        raise Unsupported(
            f"Cannot open {tcprst.PATH} ({error.strerror}): "
            "run this as root on the host itself, or give the container that device."
        ) from None


def load_module(name: str) -> str | None:
    """Returns what went wrong."""
    if not (modprobe := find_tool("modprobe")):
        return "there is no modprobe"
    result = subprocess.run(
        [modprobe, name],
        capture_output=True,
        text=True,
        env=os.environ | {"LC_ALL": "C"},
        check=False,
    )
    words = " ".join(result.stderr.split()) or "modprobe failed"
    return re.sub(r"^modprobe: [A-Z]+: ", "", words).rstrip(".") if result.returncode else None


def find_tool(name: str) -> str | None:
    """Looks in sbin too, which the PATH of cron and of `su` lacks."""
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
