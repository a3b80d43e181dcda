"""One limit per minute of one tenant, as one gateway counts it."""

from collections.abc import Callable

from kvgrid_cache.index.feed import Spending

_MINUTE_S = 60


class TokenBucket:
    """Holds at most a minute's allowance, and refills evenly.

    Every gateway has a copy, from which it also takes what the others report. What is spent beyond the allowance
    leaves a debt, so the limit holds on average even though the reports come late.
    """

    def __init__(self, per_minute: int, clock: Callable[[], float]) -> None:
        self.per_minute = per_minute
        self._clock = clock
        self._level = float(per_minute)
        self._filled_at = clock()
        self._unreported = 0
        self._has_spent = False

    @property
    def level(self) -> float:
        """It is negative while the tenant is in debt."""
        now = self._clock()
        refill = (now - self._filled_at) * self.per_minute / _MINUTE_S
        self._level = min(self.per_minute, self._level + refill)
        self._filled_at = now
        return self._level

    def wait_s(self, amount: int) -> float:
        """How long it will take until the bucket holds `amount`, if nothing else is spent."""
        return max(0.0, amount - self.level) * _MINUTE_S / self.per_minute

    def spend(self, amount: int) -> None:
        """A negative amount is a refund."""
        self._level = self.level - amount
        self._unreported += amount
        self._has_spent = True

    def resize(self, per_minute: int) -> None:
        """A raised limit adds its increase at once. A lowered one only caps what is left."""
        self._level = self.level + max(0, per_minute - self.per_minute)
        self.per_minute = per_minute

    def take_report(self) -> Spending:
        report = Spending(self._unreported, self.level)
        self._unreported = 0
        return report

    def learn(self, report: Spending) -> None:
        """A gateway that has just started lacks the earlier reports, so it takes over a lower level."""
        level = self.level
        self._level = level - report.spent if self._has_spent else min(level, report.left)
