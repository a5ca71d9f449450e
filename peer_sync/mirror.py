"""Our copy of one peer's set of keys. It outlives the streams that feed it."""

from collections.abc import Iterable

from peer_sync.frames import MAX_BATCH
from peer_sync.journal import MAX_KEYS


class Mirror:
    """During a snapshot the old keys still count, until its end shows which have gone."""

    def __init__(self, max_keys: int = MAX_KEYS) -> None:
        self.incarnation: int | None = None
        self.number: int | None = None  # of the last change; None unless the copy is whole
        self.feeder: object = None  # the one stream that may write
        self.refused = 0  # keys for which there was no room
        self._max_keys = max_keys
        self._keys: set[bytes] = set()
        self._doubtful: set[bytes] = set()

    def __len__(self) -> int:
        return len(self._keys) + len(self._doubtful)

    def __contains__(self, key: bytes) -> bool:
        return key in self._keys or key in self._doubtful

    def add(self, keys: Iterable[bytes]) -> tuple[bytes, ...]:
        """Returns those that are new."""
        new = []
        for key in keys:
            if key in self._doubtful:
                self._doubtful.remove(key)
            elif key in self._keys:
                continue
            elif len(self._keys) < self._max_keys and len(self) < 2 * self._max_keys:
                new.append(key)
            else:
                self.refused += 1
                continue
            self._keys.add(key)
        return tuple(new)

    def remove(self, keys: Iterable[bytes]) -> tuple[bytes, ...]:
        """Returns those that were there."""
        gone = self._keys.intersection(keys)
        self._keys -= gone
        return tuple(sorted(gone))

    def doubt_all(self) -> None:
        self.number = None
        smaller, larger = sorted((self._keys, self._doubtful), key=len)
        larger |= smaller
        self._keys, self._doubtful = set(), larger

    def drop_doubtful(self) -> tuple[bytes, ...]:
        """Removes and returns one batch, so that the caller never stalls."""
        batch = tuple(self._doubtful.pop() for _ in range(min(MAX_BATCH, len(self._doubtful))))
        if not self._doubtful:
            self._doubtful = set()  # a set never shrinks
        return batch
