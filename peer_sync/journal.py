"""A node's own set of keys, and the last changes to it."""

import itertools
import weakref
from collections import deque
from dataclasses import dataclass

from peer_sync.frames import MAX_BATCH, MAX_ITEM, Changes

MAX_KEYS = 1 << 21
MAX_BACKLOG = 1 << 16


@dataclass(frozen=True)
class Snapshot:
    number: int
    keys: tuple[bytes, ...]


class Journal:
    def __init__(self, max_keys: int = MAX_KEYS, max_backlog: int = MAX_BACKLOG) -> None:
        self.keys: set[bytes] = set()
        self.number = 0  # of the last change
        self._max_keys = max_keys
        self._backlog: deque[tuple[bytes, bool]] = deque(maxlen=max_backlog)
        self._snapshot: weakref.ref[Snapshot] | None = None

    def add(self, key: bytes) -> bool:
        """Returns False, and changes nothing, if the set is full."""
        if len(key) > MAX_ITEM:
            raise ValueError(f"a key has at most {MAX_ITEM} bytes, not {len(key)}")
        if key not in self.keys:
            if len(self.keys) >= self._max_keys:
                return False
            self.keys.add(key)
            self._record(key, True)
        return True

    def remove(self, key: bytes) -> None:
        if key in self.keys:
            self.keys.remove(key)
            self._record(key, False)

    def can_resume(self, after: int) -> bool:
        return 0 <= self.number - after <= len(self._backlog)

    def changes(self, after: int) -> Changes:
        """The next batch, for a number from which we can resume."""
        behind = self.number - after
        batch = list(itertools.islice(reversed(self._backlog), max(behind - MAX_BATCH, 0), behind))
        batch.reverse()
        keys, present = tuple(key for key, _ in batch), bytes(added for _, added in batch)
        return Changes(after, keys, present, is_latest=behind <= MAX_BATCH)

    def snapshot(self) -> Snapshot:
        """Peers that need one at the same time, as all do after our restart, share one copy."""
        snapshot = self._snapshot() if self._snapshot else None
        if snapshot is None or not self.can_resume(snapshot.number):
            snapshot = Snapshot(self.number, tuple(self.keys))
            self._snapshot = weakref.ref(snapshot)
        return snapshot

    def _record(self, key: bytes, present: bool) -> None:
        self._backlog.append((key, present))
        self.number += 1
