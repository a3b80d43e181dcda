"""The eviction order. Free of I/O and clocks, so a simulator can run it."""

import heapq

Rank = int
PINNED: Rank = 1 << 100
"""Added to the rank of a pinned prefix's chunks, which then go only when nothing else can."""


def rank_of(used_at: int, depth: int) -> Rank:
    """A chunk's priority. The lowest is evicted first.

    A request stamps its whole prefix with one time, so a chunk never ranks below its descendants and a prefix
    loses its tail before its head. That needs no links between chunks, which may lie on different nodes.
    """
    return (used_at << 33) - depth


class EvictionQueue:
    """Evictable keys, lowest rank first. A hit costs no heap work: a risen key is moved when it reaches the top."""

    def __init__(self) -> None:
        self._ranks: dict[bytes, Rank] = {}
        self._queued_at: dict[bytes, Rank] = {}
        self._heap: list[tuple[Rank, bytes]] = []

    def put(self, key: bytes, rank: Rank) -> None:
        self._ranks[key] = rank
        if (queued_at := self._queued_at.get(key)) is None or rank < queued_at:
            self._queued_at[key] = rank
            heapq.heappush(self._heap, (rank, key))
            if len(self._heap) > 2 * len(self._ranks) + 64:
                self._queued_at = dict(self._ranks)
                self._heap = [(rank, key) for key, rank in self._ranks.items()]
                heapq.heapify(self._heap)

    def remove(self, key: bytes) -> None:
        self._ranks.pop(key, None)

    def lowest(self) -> bytes | None:
        while self._heap:
            queued_at, key = self._heap[0]
            if (rank := self._ranks.get(key)) == queued_at:
                return key
            heapq.heappop(self._heap)
            if self._queued_at.get(key) == queued_at:
                del self._queued_at[key]
                if rank is not None:
                    self.put(key, rank)
        return None
