"""From the results of checks, and an operator's drain, to what should become of each route."""

import enum
from collections.abc import Collection


class Stance(enum.StrEnum):
    ANNOUNCED = "announced"
    PREPENDED = "prepended"
    WITHDRAWN = "withdrawn"


DRAINS = {"withdraw": Stance.WITHDRAWN, "prepend": Stance.PREPENDED}


class Health:
    """Neither healthy nor unhealthy at first, so that a restart by itself moves no route."""

    def __init__(self, rise: int, fall: int) -> None:
        self.is_healthy: bool | None = None
        self.problem: str | None = None  # of the last check
        self._needed = {True: rise, False: fall}
        self._in_a_row = 0

    @property
    def has_result(self) -> bool:
        return self._in_a_row > 0

    def note(self, problem: str | None) -> bool:
        """Takes the result of a check. Returns whether that has changed the verdict."""
        has_passed = problem is None
        self._in_a_row = self._in_a_row + 1 if has_passed == (self.problem is None) else 1
        self.problem = problem
        if self._in_a_row < self._needed[has_passed] or self.is_healthy is has_passed:
            return False
        self.is_healthy = has_passed
        return True


def stance_for(verdicts: Collection[bool | None], drain: str | None) -> Stance | None:
    """Takes those of all services in a prefix. None: leave its route as it is."""
    if False in verdicts or drain == "withdraw":
        return Stance.WITHDRAWN
    if None in verdicts:
        return None
    return DRAINS[drain] if drain else Stance.ANNOUNCED
