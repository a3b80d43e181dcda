"""The work that a gateway has sent to each replica and to each node's shard, counted at dispatch."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvgrid_cache.index.feed import Load, ReadTimes

_RECENT_HALF_LIFE_S = 30.0
_RECENT_REQUESTS = 4
"""About this many requests for each replica count as recent.

With a longer memory, a replica that was idle or is new would win every tie until it had caught up.
"""
_FADE_INTERVAL_S = 1
_NEGLIGIBLE_REQUESTS = 0.01
NO_READS: ReadTimes = (0.0, 0.0, 0.0)


@dataclass(slots=True, eq=False)
class Booking:
    """One request's part of a replica's load."""

    replica: str
    work_s: float
    """The engine's predicted work before its first token. 0 once it has that token."""
    keys: Sequence[bytes]
    """The chunks that nobody held, which the replica is about to compute."""
    node: str
    reads_s: ReadTimes
    """Its predicted restore, which delays those of all replicas on the node."""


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
        self.reads: dict[str, ReadTimes] = {}
        """By node: the sum of its bookings' `reads_s`."""
        self._restores_by_node: Counter[str] = Counter()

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

    def book(
        self, replica: str, work_s: float, keys: Sequence[bytes], node: str = "", reads_s: ReadTimes = NO_READS
    ) -> Booking:
        load = self.own().setdefault(replica, Load())
        decay = 1 - 1 / (_RECENT_REQUESTS * len(self._loads))
        for other in self._loads.values():
            other.recent *= decay
        load.queued_s += work_s
        load.active += 1
        load.recent += 1
        self.computing.update(dict.fromkeys(keys, replica))
        self._count_restore(node, reads_s, 1)
        self._on_change()
        return Booking(replica, work_s, keys, node, reads_s)

    def prefilled(self, booking: Booking) -> None:
        """The request has its first token, and no longer delays other requests' by much."""
        load = self._loads[booking.replica]
        load.queued_s = max(0.0, load.queued_s - booking.work_s)
        for key in booking.keys:
            self.computing.pop(key, None)
        self._count_restore(booking.node, booking.reads_s, -1)
        booking.reads_s = NO_READS
        booking.work_s = 0.0
        booking.keys = ()
        self._on_change()

    def finished(self, booking: Booking) -> None:
        self.prefilled(booking)
        load = self._loads[booking.replica]
        load.active -= 1
        if not load.active:
            load.queued_s = 0.0  # so that no rounding error outlives the replica's requests

    def _count_restore(self, node: str, reads_s: ReadTimes, change: int) -> None:
        if reads_s == NO_READS:
            return
        self._restores_by_node[node] += change
        if not self._restores_by_node[node]:
            del self._restores_by_node[node]
            del self.reads[node]
            return
        before_s = self.reads.get(node, NO_READS)
        disk_s, remote_s, shared_s = (total + change * part for total, part in zip(before_s, reads_s, strict=True))
        self.reads[node] = (disk_s, remote_s, shared_s)
