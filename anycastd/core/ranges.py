"""Home ranges: how the 32-bit sequence space is shared out among the nodes."""

from dataclasses import dataclass

SPACE = 1 << 32
SLOT_COUNTS = tuple(1 << bits for bits in range(1, 9))


@dataclass(frozen=True, slots=True)
class Span:
    """The sequence numbers from `first` up to and including `last`, which may wrap around."""

    first: int
    last: int

    def __contains__(self, number: int) -> bool:
        return (number - self.first) % SPACE < len(self)

    def __len__(self) -> int:
        return (self.last - self.first) % SPACE + 1


@dataclass(frozen=True, slots=True)
class RangePlan:
    slots: int

    def __post_init__(self) -> None:
        if self.slots not in SLOT_COUNTS:
            raise ValueError(f"slots must be a power of two from 2 to 256, not {self.slots}")

    @property
    def range_bits(self) -> int:
        return 33 - self.slots.bit_length()

    @property
    def entropy_bits(self) -> int:
        """How much of an ISN stays unpredictable: the start window is an eighth of the range."""
        return self.range_bits - 3

    @property
    def guesses_for_a_cookie(self) -> int:
        """Eight numbers are right at any time: one for each of four MSS, in two epochs."""
        return (1 << self.entropy_bits) // 8

    @property
    def bytes_before_high_water(self) -> int:
        """What a connection can send below the high-water mark, wherever it starts."""
        return self.high_water(0) - len(self.start_window(0))

    @property
    def bytes_at_home(self) -> int:
        """What a connection can send inside its range, wherever it starts."""
        return len(self.home_range(0)) - len(self.start_window(0))

    def slot_of(self, number: int) -> int:
        return number % SPACE >> self.range_bits

    def home_range(self, slot: int) -> Span:
        return self._from_start(slot, self.range_bits)

    def start_window(self, slot: int) -> Span:
        return self._from_start(slot, self.entropy_bits)

    def high_water(self, slot: int) -> int:
        home = self.home_range(slot)
        return home.first + len(home) * 3 // 4

    def _from_start(self, slot: int, bits: int) -> Span:
        if not 0 <= slot < self.slots:
            raise ValueError(f"there is no slot {slot} among {self.slots}")
        first = slot << self.range_bits
        return Span(first, first + (1 << bits) - 1)
