"""The work a gateway has sent to each replica, counted at dispatch and added to what other gateways report."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvgrid_cache.index.feed import Load

_RECENT_HALF_LIFE_S = 30.0
_RECENT_REQUESTS = 4
"""About this many requests for each replica count as recent.

With a longer memory, a replica that was idle or is new would win every tie until it had caught up.
"""
_FADE_INTERVAL_S = 1
_NEGLIGIBLE_REQUESTS = 0.01


@dataclass(slots=True, eq=False)
class Booking:
    """One request's part of a replica's load."""

    replica: str
    work_s: float
    """The predicted work before its first token. 0 once it has that token."""
    keys: Sequence[bytes]
    """The chunks that nobody held, which the replica is about to compute."""


class LoadBook:
    """Counts the load that one gateway has put on each replica. Whoever calls `book` must later call `finished`."""

    def __init__(
        self, on_change: Callable[[], None] = lambda: None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._on_change = on_change
        self._clock = clock
        self._loads: dict[str, Load] = {}
        self._faded_at = clock()
        self.computing: dict[bytes, str] = {}
        """The replica that is about to compute each chunk. The index cannot show these chunks yet."""

    def own(self) -> dict[str, Load]:
        """This gateway's load on each replica. The caller must not change it."""
        elapsed_s = self._clock() - self._faded_at
        if elapsed_s >= _FADE_INTERVAL_S:
            self._faded_at += elapsed_s
            for replica, load in list(self._loads.items()):
                load.recent *= 0.5 ** (elapsed_s / _RECENT_HALF_LIFE_S)
                if not load.active and load.recent < _NEGLIGIBLE_REQUESTS:
                    del self._loads[replica]
        return self._loads

    def total(self, others: Iterable[dict[str, Load]]) -> dict[str, Load]:
        """The sum of this gateway's loads and those of the `others`."""
        total = self.own()
        for loads in others:
            total = dict(total)  # a gateway that is alone copies nothing
            for replica, load in loads.items():
                known = total.get(replica) or Load()
                total[replica] = Load(
                    known.queued_s + load.queued_s, known.active + load.active, known.recent + load.recent
                )
        return total

    def book(self, replica: str, work_s: float, keys: Sequence[bytes]) -> Booking:
        load = self.own().setdefault(replica, Load())
        decay = 1 - 1 / (_RECENT_REQUESTS * len(self._loads))
        for other in self._loads.values():
            other.recent *= decay
        load.queued_s += work_s
        load.active += 1
        load.recent += 1
        self.computing.update(dict.fromkeys(keys, replica))
        self._on_change()
        return Booking(replica, work_s, keys)

    def prefilled(self, booking: Booking) -> None:
        """The request has its first token, and no longer delays other requests' by much."""
        load = self._loads[booking.replica]
        load.queued_s = max(0.0, load.queued_s - booking.work_s)
        for key in booking.keys:
            self.computing.pop(key, None)
        booking.work_s = 0.0
        booking.keys = ()
        self._on_change()

    def finished(self, booking: Booking) -> None:
        self.prefilled(booking)
        load = self._loads[booking.replica]
        load.active -= 1
        if not load.active:
            load.queued_s = 0.0  # so that no rounding error outlives the replica's requests
