"""What profiles need besides the cluster file: locations, latencies and functions."""

import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import trio

from anycastd.config.steering_model import Steering
from anycastd.errors import Refusal
from anycastd.steering import maxmind, tables


class Finder(Protocol):
    @property
    def find(self) -> Callable[[int], tuple[Any, int]]: ...


Table = Mapping[int, Finder]  # by family


@dataclass
class Sources:
    tables: dict[str, Table] = field(default_factory=dict)  # by their keys under [steering]
    functions: dict[str, Callable[..., object]] = field(default_factory=dict)
    stamps: dict[str, object] = field(default_factory=dict)  # by which to tell that a file is new


async def load(steering: Steering, before: Sources | None = None) -> Sources:
    sources = Sources()
    for kind in tables.READERS:
        if name := getattr(steering, kind):
            path = steering.directory / name
            try:
                now = await trio.Path(path).stat()
                sources.stamps[kind] = stamp = path, now.st_ino, now.st_size, now.st_ctime_ns
                is_known = before and before.stamps.get(kind) == stamp
                sources.tables[kind] = (
                    before.tables[kind] if before and is_known else await _read(kind, path)
                )
            except OSError as error:
                raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    modules: dict[str, object] = {}
    for profile in steering.profiles:
        if profile.function:
            sources.functions[profile.function] = await trio.to_thread.run_sync(
                _import, profile.function, steering.directory, modules
            )
    return sources


async def _read(kind: str, path: Path) -> Table:
    if kind == "locations" and await trio.to_thread.run_sync(maxmind.is_database, path):
        return await trio.to_thread.run_sync(maxmind.read, path)
    command = [sys.executable, "-P", "-m", tables.__name__, kind, str(path)]
    result = await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False)
    if result.returncode:
        said = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Refusal(said or f"The reader of {path} was killed: is there enough memory?")
    table: Table = pickle.loads(result.stdout)
    return table


def _import(written: str, directory: Path, modules: dict[str, object]) -> Callable[..., object]:
    """A file is run anew for each reload, and a module imported once."""
    place, _, name = written.rpartition(":")
    try:
        if place not in modules:
            is_file = place.endswith(".py")
            modules[place] = (
                _run(directory / place) if is_file else pkgutil.resolve_name(f"{place}:")
            )
        function: object = getattr(modules[place], name)
    except (Exception, SystemExit) as error:
        raise Refusal(f"Cannot load {written}: {type(error).__name__}: {error}.") from None
    if not callable(function):
        raise Refusal(f"{written} is no function: name one.")
    return function


def _run(path: Path) -> types.ModuleType:
    module = types.ModuleType(f"anycastd_function_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # where dataclasses look for it
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module
