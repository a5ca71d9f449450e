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

# Of this record and of the maps that a new daemon adopts.
FORMAT = 1


@dataclass
class Ledger:
    run_dir: str = ""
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

    def write(self, table: Map) -> None:
        record = json.dumps({"format": FORMAT, **dataclasses.asdict(self)})
        table.put(0, record.encode().ljust(table.value_size, b"\0"))
