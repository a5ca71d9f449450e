"""What the eBPF datapaths need of a host, checked before anything is changed."""

import os
import platform
import re
import shutil
from pathlib import Path

from anycastd.datapath import libbpf
from anycastd.errors import Refusal, Unsupported

_CAPABILITIES = {"CAP_NET_ADMIN": 12, "CAP_NET_RAW": 13, "CAP_SYS_ADMIN": 21}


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
        can_home = libbpf.kernel_has_function("bpf_sk_assign_tcp_reqsk")
    except OSError:
        raise Unsupported(
            "The kernel does not describe itself in /sys/kernel/btf/vmlinux: "
            "boot one built with CONFIG_DEBUG_INFO_BTF, as distributions' kernels are."
        ) from None
    if not can_home:
        raise Unsupported(
            f"Linux {platform.release()} lacks bpf_sk_assign_tcp_reqsk: "
            "boot Linux 6.9 or newer (on Ubuntu 24.04, apt install linux-generic-hwe-24.04)."
        )


def find_tool(name: str) -> str | None:
    """Looks in sbin too, which the PATH of cron and of `su` lacks."""
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
