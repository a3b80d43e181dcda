"""Reads the chunks of waiting requests into the arena, and holds no slot once a chunk has arrived."""

import asyncio
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.shard.staging import Stager, StagingOptions
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import page_aligned
from kvgrid_cache.types.protocol import Shortfall

_BUDGET_DIVISOR = 2
"""Chunks that were read for waiting requests take at most half of the arena. More would evict each other."""
_MAX_READS = 32
"""Enough to keep several drives and links busy. A request whose turn has come waits behind no more than these."""
_RETRY_S = 0.2


class WantedChunk(NamedTuple):
    """A chunk that is not in the arena, and the name of the source that has it."""

    key: bytes
    source: str


@dataclass(slots=True, eq=False)
class _Prefetch:
    """The reads for one request."""

    options: StagingOptions
    beyond_budget: deque[WantedChunk]
    within_budget: list[bytes]


class _Read(NamedTuple):
    """A read that is within the budget and has not begun."""

    owner: Hashable
    source: str


class Prefetcher:
    """Reads ahead for requests in their order of arrival. Only the shard's event loop may call it."""

    def __init__(self, dram: DramTier, stager: Stager, background: Background) -> None:
        self._stager = stager
        self._background = background
        self._prefetches: dict[Hashable, _Prefetch] = {}
        self._unread: OrderedDict[bytes, _Read] = OrderedDict()
        self._reading = 0
        self.free_bytes = dram.capacity // _BUDGET_DIVISOR
        """What is left of the budget."""
        self.backlog_bytes: Counter[str] = Counter()
        """By source, the reads that are about to begin."""

    def will_read(self, key: bytes) -> bool:
        return key in self._unread

    def add(self, owner: Hashable, chunks: Iterable[WantedChunk], options: StagingOptions) -> None:
        """The caller must `end` it, since its chunks count against the budget until then."""
        self._prefetches[owner] = _Prefetch(options, beyond_budget=deque(chunks), within_budget=[])
        self._advance()

    def end(self, owner: Hashable) -> None:
        """Reads that have begun go on, since the request may be about to ask for their chunks."""
        prefetch = self._prefetches.get(owner)
        if prefetch is None:
            return
        for key in prefetch.within_budget:
            if key in self._unread and self._unread[key].owner == owner:
                self._dequeue(key)
        del self._prefetches[owner]
        self.free_bytes += len(prefetch.within_budget) * page_aligned(prefetch.options.chunk_bytes)
        self._advance()

    def _advance(self) -> None:
        for owner, prefetch in self._prefetches.items():
            self._spend_budget(owner, prefetch)
            if prefetch.beyond_budget:
                break
        self._begin_reads()

    def _spend_budget(self, owner: Hashable, prefetch: _Prefetch) -> None:
        chunk_bytes = prefetch.options.chunk_bytes
        slot_bytes = page_aligned(chunk_bytes)
        while prefetch.beyond_budget and self.free_bytes >= slot_bytes:
            key, source = prefetch.beyond_budget.popleft()
            if key not in self._unread:
                self.free_bytes -= slot_bytes
                prefetch.within_budget.append(key)
                self._unread[key] = _Read(owner, source)
                self.backlog_bytes[source] += chunk_bytes

    def _begin_reads(self) -> None:
        while self._unread and self._reading < _MAX_READS:
            key = next(iter(self._unread))
            owner = self._dequeue(key)
            self._reading += 1
            self._background.spawn(self._read(key, owner, self._prefetches[owner].options))

    def _dequeue(self, key: bytes) -> Hashable:
        owner, source = self._unread.pop(key)
        self.backlog_bytes[source] -= self._prefetches[owner].options.chunk_bytes
        if not self.backlog_bytes[source]:
            del self.backlog_bytes[source]
        return owner

    async def _read(self, key: bytes, owner: Hashable, options: StagingOptions) -> None:
        """It does not queue for room, where it would hold up the requests whose turn has come."""
        shortfall: Shortfall | None = Shortfall.ARENA_FULL
        try:
            while shortfall is Shortfall.ARENA_FULL and owner in self._prefetches:
                slots, shortfall = await self._stager.stage([key], options)
                self._stager.release(slots)
                if shortfall is Shortfall.ARENA_FULL:
                    await asyncio.sleep(_RETRY_S)
        finally:
            self._reading -= 1
        if shortfall in (Shortfall.DEADLINE, Shortfall.QUOTA):
            self.end(owner)
        self._begin_reads()
