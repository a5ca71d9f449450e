"""What a later daemon, or `teardown`, must know of the routes. It lies in the run directory."""

import json
from dataclasses import asdict, dataclass, field
from ipaddress import ip_network
from pathlib import Path
from typing import Self

import trio

from anycastd.core.health import Stance
from anycastd.errors import Refusal
from anycastd.routing import kernel_table
from anycastd.routing.hook import Hook

_NAME, _FORMAT = "routing.json", 1


@dataclass
class Record:
    drain: str | None = None
    # What a command may have announced: from each prefix to that command.
    hooked: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        try:
            written = json.loads((run_dir / _NAME).read_text())
            if written["format"] == _FORMAT:
                return cls(written["drain"], written["hooked"])
        except FileNotFoundError:
            return cls()
        except (ValueError, KeyError, TypeError):
            pass
        raise Refusal(
            f"{run_dir / _NAME} is damaged, or from a newer anycastd. It says whether this node is "
            "drained: delete it to start undrained."
        )

    def write(self, run_dir: Path) -> None:
        if self == Record():
            (run_dir / _NAME).unlink(missing_ok=True)
            return
        run_dir.mkdir(mode=0o700, exist_ok=True)
        fresh = run_dir / f"{_NAME}.new"
        fresh.write_text(json.dumps({"format": _FORMAT, **asdict(self)}))
        fresh.rename(run_dir / _NAME)


async def withdraw_by_hook(prefix: str, command: list[str]) -> str | None:
    """Returns what went wrong."""
    [outcome] = (await Hook(command).apply({ip_network(prefix): Stance.WITHDRAWN})).values()
    return outcome.problem


def withdraw_all(run_dir: Path) -> bool:
    """With no daemon running. Returns whether there was any route."""
    hooked, held = Record.read(run_dir).hooked, kernel_table.read()
    kernel_table.write({})
    for prefix, command in hooked.items():
        if problem := trio.run(withdraw_by_hook, prefix, command):
            raise Refusal(
                f"Cannot withdraw {prefix} ({problem}). Mend that, or withdraw it yourself and "
                f"delete {run_dir / _NAME}; then run teardown again."
            )
    Record().write(run_dir)
    return bool(hooked or held)
