"""The run directory: a lock, which names the daemon that holds it, and the control socket."""

import contextlib
import fcntl
import json
import os
import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from anycastd.errors import Refusal

DEFAULT = Path("/run/anycastd")
CONTROL_SOCKET = "control.sock"

_LOCK = "anycastd.lock"
_FLOCK = struct.Struct("hhqqi")  # type, whence, start, length, pid


@dataclass(frozen=True)
class Record:
    """What the lock file says of the last daemon that started here."""

    boot: str
    namespace: int
    made_directory: bool


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def holder(path: Path) -> int | None:
    """The process that holds the directory. Never ask about one's own: that would release it."""
    try:
        with (path / _LOCK).open("rb") as file:
            question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))
    except (FileNotFoundError, NotADirectoryError):
        return None
    return None if kind == fcntl.F_UNLCK else int(pid)


def is_signed(path: Path) -> bool:
    """Whether a daemon has put its hooks on from here, and nobody has torn them down."""
    try:
        return bool(json.loads((path / _LOCK).read_text())["boot"] == boot_id())
    except (OSError, ValueError, KeyError, TypeError):
        return False


class Claim:
    """The directory, while this process holds its lock."""

    def __init__(self, path: Path, lock: int, made_directory: bool) -> None:
        self._path = path
        self._lock = lock
        try:
            self.record: Record | None = Record(**json.loads(os.pread(lock, 4096, 0)))
        except (ValueError, TypeError):
            self.record = None
        self._made_directory = made_directory or bool(self.record and self.record.made_directory)

    def sign(self, namespace: int) -> None:
        self.record = Record(boot_id(), namespace, self._made_directory)
        os.ftruncate(self._lock, 0)
        os.pwrite(self._lock, json.dumps(asdict(self.record)).encode(), 0)

    def clear(self) -> None:
        self.record = None

    def release(self) -> None:
        if self.record is None:
            for name in (CONTROL_SOCKET, _LOCK):
                (self._path / name).unlink(missing_ok=True)
            if self._made_directory:
                with contextlib.suppress(OSError):  # somebody else keeps a file there
                    self._path.rmdir()
        os.close(self._lock)


@contextlib.contextmanager
def claim(path: Path) -> Iterator[Claim]:
    """Leaves no trace unless the claim is signed."""
    made_directory = not path.exists()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise Refusal(
            f"Cannot use {path} as the run directory ({error.strerror}): "
            "name another with --run-dir."
        ) from None
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise Refusal(
            f"Another anycastd (pid {holder(path)}) is using {path}: "
            "stop it first, which leaves its hooks on for this one to take over."
        ) from None
    held = Claim(path, lock, made_directory)
    try:
        yield held
    finally:
        held.release()
