"""Limits what a node writes to its drives, whose endurance runs out before their bandwidth does."""

import time
from collections.abc import Callable

_DAY_S = 86_400
_ALLOWANCE_AT_START_S = 3600


class WriteBudget:
    """A token bucket of bytes. It saves up to one day's allowance, so that quiet hours pay for busy ones."""

    def __init__(self, bytes_per_day: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds_per_byte = _DAY_S / bytes_per_day if bytes_per_day else 0.0
        self._clock = clock
        self._spent_until = clock() - _ALLOWANCE_AT_START_S
        """The allowance that has accrued up to this time is spent."""
        self.refused = 0

    def admit(self, size: int) -> bool:
        """Whether `size` bytes may be written. It counts a refusal, and spends nothing."""
        now = self._clock()
        self._spent_until = max(self._spent_until, now - _DAY_S)
        allowed = self._spent_until + size * self._seconds_per_byte <= now
        if not allowed:
            self.refused += 1
        return allowed

    def spend(self, size: int) -> None:
        """A negative size gives back what was not written after all."""
        self._spent_until += size * self._seconds_per_byte
