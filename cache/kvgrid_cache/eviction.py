"""The eviction order. Free of I/O and clocks, so a simulator can run it."""

import heapq
from typing import NamedTuple


class Rank(NamedTuple):
    """A chunk's worth; the lowest goes first.

    A request stamps its whole prefix with one time, so a chunk never ranks below its descendants and a prefix
    loses its tail before its head. That needs no links between chunks, which may lie on different nodes.
    """

    used_at: int
    shallowness: int

    @classmethod
    def of(cls, used_at: int, depth: int) -> "Rank":
        return cls(used_at, -depth)


class EvictionQueue:
    """Evictable keys, lowest rank first."""

    def __init__(self) -> None:
        self._live: dict[bytes, tuple[Rank, bytes]] = {}
        self._heap: list[tuple[Rank, bytes]] = []

    def put(self, key: bytes, rank: Rank) -> None:
        entry = self._live[key] = (rank, key)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = list(self._live.values())
            heapq.heapify(self._heap)

    def remove(self, key: bytes) -> None:
        self._live.pop(key, None)

    def lowest(self) -> bytes | None:
        while self._heap:
            entry = self._heap[0]
            if self._live.get(entry[1]) is entry:
                return entry[1]
            heapq.heappop(self._heap)
        return None
