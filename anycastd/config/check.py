"""A health check, for any role."""

from dataclasses import dataclass

from anycastd.core.services import Address


@dataclass(frozen=True)
class Check:
    type: str
    address: Address
    port: int
    path: str = "/"
    host: str | None = None
    command: tuple[str, ...] = ()
    interval: float = 0.5
    timeout: float = 1
    rise: int = 3
    fall: int = 3
    resolves: str | None = None  # a name to look up for each try, in place of the address
