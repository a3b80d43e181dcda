"""Limits what a node writes to its drives, whose endurance runs out before their bandwidth does."""

import time
from collections.abc import Callable

_DAY_S = 86_400
_AT_START_S = 3600


class WriteBudget:
    """An allowance that accrues evenly. Up to a day's worth is saved, so that quiet hours pay for busy ones."""

    def __init__(self, bytes_per_day: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds_per_byte, self._clock = _DAY_S / bytes_per_day if bytes_per_day else 0.0, clock
        self._spent_until = clock() - _AT_START_S
        self.refused = 0

    def admit(self, size: int) -> bool:
        """Counts a refusal, and spends nothing."""
        self._spent_until = max(self._spent_until, self._clock() - _DAY_S)
        allowed = self._spent_until + size * self._seconds_per_byte <= self._clock()
        self.refused += not allowed
        return allowed

    def spend(self, size: int) -> None:
        """A negative size gives back what was not written after all."""
        self._spent_until += size * self._seconds_per_byte
