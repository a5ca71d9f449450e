"""What the doctor looks at, and what it says."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from anycastd.datapath import hooks, requirements, tcprst
from anycastd.datapath.interface import Role
from anycastd.errors import Refusal


class Finding(NamedTuple):
    subject: str
    verdict: str  # ok, warning, failed or unknown
    detail: str
    remedy: str | None = None

    @classmethod
    def of(cls, subject: str, refusal: Refusal) -> Self:
        """A refusal names its cause, then a colon, then what to do."""
        cause, _, remedy = str(refusal).rpartition(": ")
        return cls(subject, "failed", f"{cause}.", remedy[:1].upper() + remedy[1:])


def ok(subject: str, detail: str) -> Finding:
    return Finding(subject, "ok", detail)


def warning(subject: str, detail: str, remedy: str) -> Finding:
    return Finding(subject, "warning", detail, remedy or None)


def failed(subject: str, detail: str, remedy: str) -> Finding:
    return Finding(subject, "failed", detail, remedy)


@dataclass
class Patient:
    role: Role
    status: Mapping[str, Any] | None  # of its daemon

    @functools.cached_property
    def obstacle_to_ebpf(self) -> Refusal | None:
        try:
            requirements.require_kernel()
        except Refusal as refusal:
            return refusal
        return None

    @property
    def uses_ebpf(self) -> bool:
        """Or would, with `--datapath auto`."""
        if self.status:
            return bool(self.status["datapath"].startswith("bpf"))
        return not tcprst.is_configured() and not self.obstacle_to_ebpf

    @property
    def has_hooks(self) -> bool:
        return tcprst.is_configured() or (not self.obstacle_to_ebpf and hooks.are_on())
