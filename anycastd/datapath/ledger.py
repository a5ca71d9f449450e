"""What `run` has changed on the host besides the hooks, so that `teardown` can undo it.

It is kept in a map of the hooks, not in a file: it then lasts exactly as long as they do, whatever
happens to the run directory.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Self

from anycastd.datapath.libbpf import Map
from anycastd.errors import Refusal
from anycastd.ops.process import Process

# Of this record and of the maps that a new daemon adopts.
FORMAT = 1


@dataclass
class Ledger:
    # Of the last daemon: the hooks belong to a network namespace, which has room for only one.
    run_dir: str = ""
    process: list[int] = field(default_factory=list)
    identity: list[int] = field(default_factory=list)  # slots, slot and tunnel key

    made_conntrack_liberal: bool = False
    queue_rules: list[int] = field(default_factory=list)  # IP versions
    made_tables: list[int] = field(default_factory=list)  # likewise
    made_chains: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, table: Map) -> Self:
        record = json.loads(table.get(0).rstrip(b"\0"))
        if record.pop("format") != FORMAT:
            raise Refusal(
                "The hooks on this host are from a newer anycastd: "
                "run that version's `anycastd teardown` first."
            )
        return cls(**record)

    def living_daemon(self) -> Process | None:
        daemon = Process(*self.process)
        return daemon if daemon.is_alive else None

    def refuse_rival(self, daemon: Process) -> Refusal:
        return Refusal(
            f"An anycastd (pid {daemon.pid}) is running in this network namespace with "
            f"--run-dir {self.run_dir}: stop it first."
        )

    def write(self, table: Map) -> None:
        record = json.dumps({"format": FORMAT, **dataclasses.asdict(self)})
        table.put(0, record.encode().ljust(table.value_size, b"\0"))
