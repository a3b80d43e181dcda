"""The work a gateway has sent to each replica, counted at dispatch and added to what other gateways report."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvgrid_cache.index.feed import Load

_RECENT_HALF_LIFE_S = 30.0
_RECENT_REQUESTS = 4
"""Per replica. With a longer memory, one that was idle or is new would win every tie until it had caught up."""


@dataclass(slots=True, eq=False)
class Booking:
    replica: str
    work_s: float
    keys: Sequence[bytes]
    """Chunks that nobody held, which the replica will now compute."""


class LoadBook:
    def __init__(self, on_change: Callable[[], None] = lambda: None, clock: Callable[[], float] = time.monotonic):
        self._on_change, self._clock = on_change, clock
        self._loads: dict[str, Load] = {}
        self._faded_at = clock()
        self.computing: dict[bytes, str] = {}

    def own(self) -> dict[str, Load]:
        if (elapsed := self._clock() - self._faded_at) >= 1:
            self._faded_at += elapsed
            for replica, load in list(self._loads.items()):
                load.recent *= 0.5 ** (elapsed / _RECENT_HALF_LIFE_S)
                if not load.active and load.recent < 0.01:
                    del self._loads[replica]
        return self._loads

    def total(self, others: Iterable[dict[str, Load]]) -> dict[str, Load]:
        total = self.own()
        for loads in others:
            total = dict(total)
            for replica, load in loads.items():
                known = total.get(replica) or Load()
                total[replica] = Load(
                    known.queued_s + load.queued_s, known.active + load.active, known.recent + load.recent
                )
        return total

    def book(self, replica: str, work_s: float, keys: Sequence[bytes]) -> Booking:
        load = self.own().setdefault(replica, Load())
        kept = 1 - 1 / (_RECENT_REQUESTS * len(self._loads))
        for other in self._loads.values():
            other.recent *= kept
        load.queued_s += work_s
        load.active += 1
        load.recent += 1
        self.computing.update(dict.fromkeys(keys, replica))
        self._on_change()
        return Booking(replica, work_s, keys)

    def prefilled(self, booking: Booking) -> None:
        """The request has its first token, and no longer delays others' by much."""
        load = self._loads[booking.replica]
        load.queued_s = max(0.0, load.queued_s - booking.work_s)
        for key in booking.keys:
            self.computing.pop(key, None)
        booking.work_s, booking.keys = 0.0, ()
        self._on_change()

    def finished(self, booking: Booking) -> None:
        self.prefilled(booking)
        load = self._loads[booking.replica]
        load.active -= 1
        if not load.active:
            load.queued_s = 0.0  # no rounding error outlives its requests
