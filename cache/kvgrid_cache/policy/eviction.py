"""The eviction order. Free of I/O and clocks, so a simulator can run it."""

import heapq

Rank = int
KEPT: Rank = 1 << 100
"""Added to the rank of a pinned prefix's chunks, which then go only when nothing else can."""


def rank_of(used_at: int, depth: int) -> Rank:
    """A chunk's worth; the lowest goes first.

    A request stamps its whole prefix with one time, so a chunk never ranks below its descendants and a prefix
    loses its tail before its head. That needs no links between chunks, which may lie on different nodes.
    """
    return (used_at << 33) - depth


class EvictionQueue:
    """Evictable keys, lowest rank first. A hit costs no heap work: a risen key is moved when it reaches the top."""

    def __init__(self) -> None:
        self._ranks: dict[bytes, Rank] = {}
        self._filed_under: dict[bytes, Rank] = {}
        self._heap: list[tuple[Rank, bytes]] = []

    def put(self, key: bytes, rank: Rank) -> None:
        self._ranks[key] = rank
        if (filed := self._filed_under.get(key)) is None or rank < filed:
            self._filed_under[key] = rank
            heapq.heappush(self._heap, (rank, key))
            if len(self._heap) > 2 * len(self._ranks) + 64:
                self._filed_under = dict(self._ranks)
                self._heap = [(rank, key) for key, rank in self._ranks.items()]
                heapq.heapify(self._heap)

    def remove(self, key: bytes) -> None:
        self._ranks.pop(key, None)

    def lowest(self) -> bytes | None:
        while self._heap:
            filed, key = self._heap[0]
            if (rank := self._ranks.get(key)) == filed:
                return key
            heapq.heappop(self._heap)
            if self._filed_under.get(key) == filed:
                del self._filed_under[key]
                if rank is not None:
                    self.put(key, rank)
        return None
