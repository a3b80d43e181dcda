"""The eviction order. Free of I/O and clocks, so a simulator can run it."""

import heapq
from typing import Generic, TypeVar

Key = TypeVar("Key", bytes, int)
Rank = int
PINNED: Rank = 1 << 100
"""Added to the rank of a pinned prefix's chunks, which then go only when nothing else can."""
_DEPTH_BITS = 33
_STALE_ENTRIES_ALLOWED = 64
"""The heap is rebuilt once its stale entries outnumber the keys by this many."""


def rank_of(used_at: int, depth: int) -> Rank:
    """A chunk's priority. The lowest is evicted first.

    A request stamps its whole prefix with one time, so a chunk never ranks below its descendants and a prefix
    loses its tail before its head. That needs no links between chunks, which may lie on different nodes.
    """
    return (used_at << _DEPTH_BITS) - depth


class EvictionQueue(Generic[Key]):
    """Evictable keys, lowest rank first.

    A hit costs no heap work: a key whose rank has risen is moved only when its old entry reaches the top.
    """

    def __init__(self) -> None:
        self._ranks: dict[Key, Rank] = {}
        self._queued_ranks: dict[Key, Rank] = {}
        """The rank of each key's lowest entry in the heap."""
        self._heap: list[tuple[Rank, Key]] = []

    def put(self, key: Key, rank: Rank) -> None:
        self._ranks[key] = rank
        queued_rank = self._queued_ranks.get(key)
        if queued_rank is None or rank < queued_rank:
            self._queued_ranks[key] = rank
            heapq.heappush(self._heap, (rank, key))
            if len(self._heap) > 2 * len(self._ranks) + _STALE_ENTRIES_ALLOWED:
                self._rebuild()

    def remove(self, key: Key) -> None:
        self._ranks.pop(key, None)

    def lowest(self) -> Key | None:
        """The key to evict next. It stays in the queue."""
        while self._heap:
            queued_rank, key = self._heap[0]
            rank = self._ranks.get(key)
            if rank == queued_rank:
                return key
            heapq.heappop(self._heap)
            if self._queued_ranks.get(key) == queued_rank:
                del self._queued_ranks[key]
                if rank is not None:
                    self.put(key, rank)
        return None

    def _rebuild(self) -> None:
        self._queued_ranks = dict(self._ranks)
        self._heap = [(rank, key) for key, rank in self._ranks.items()]
        heapq.heapify(self._heap)
