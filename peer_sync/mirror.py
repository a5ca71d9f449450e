"""Our copy of one peer's set of keys. It outlives the streams that feed it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from peer_sync.shards import Shards


class Mirror:
    """During a snapshot the old keys still count, until its end shows which have gone."""

    def __init__(self) -> None:
        self.incarnation: int | None = None
        self.number: int | None = None  # of the last change; None unless the copy is whole
        self.feeder: object = None  # the one stream that may write
        self.is_current = False  # that stream lives, and has brought all that the peer has
        self.refused = 0  # keys for which there was no room
        self._keys = Shards()  # each with the generation in which the peer last named it
        self._generation = 0

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: bytes) -> bool:
        return key in self._keys

    def parts(self) -> Iterator[list[bytes]]:
        """All keys. The mirror may change between two parts."""
        return (list(self._keys.part(index)) for index in self._keys.indexes())

    def among(self, keys: Mapping[int, set[bytes]]) -> list[bytes]:
        return self._keys.among(keys)

    def add(self, keys: Sequence[bytes], room: int) -> tuple[bytes, ...]:
        """Takes no more than `room` new keys, and returns those."""
        new, refused = self._keys.put(keys, self._generation, room)
        self.refused += len(refused)
        return tuple(new)

    def remove(self, keys: Iterable[bytes]) -> tuple[bytes, ...]:
        """Returns those that were there."""
        return tuple(filter(self._keys.discard, keys))

    def doubt_all(self) -> None:
        self.number, self.is_current = None, False
        self._generation += 1

    def drop_doubtful(self) -> Iterator[tuple[bytes, ...]]:
        """Removes the keys that are in doubt now, and not named again before their turn comes.

        Each step takes one part, so that the caller never stalls, and may find none there.
        """
        generation = self._generation
        return (
            self.remove(
                [key for key, named in self._keys.part(index).items() if named < generation]
            )
            for index in self._keys.indexes()
        )

    def abandon(self) -> Iterator[tuple[bytes, ...]]:
        """Ends the stream, so that the next brings a snapshot, and drops every key as above."""
        self.feeder = None
        self.doubt_all()
        return self.drop_doubtful()
