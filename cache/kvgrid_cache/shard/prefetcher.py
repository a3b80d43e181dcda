"""Reads the chunks of waiting requests into the arena, and holds no slot once a chunk has arrived."""

import asyncio
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.shard.staging import MAX_READS, Stager, StagingOptions
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import page_aligned
from kvgrid_cache.types.protocol import Shortfall

_BUDGET_DIVISOR = 2
"""Chunks that were read for waiting requests take at most half of the arena. More would evict each other."""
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


@dataclass(slots=True)
class _Lane:
    """One tenant's requests, in their order of arrival."""

    prefetches: dict[Hashable, _Prefetch] = field(default_factory=dict)
    unread: OrderedDict[bytes, _Read] = field(default_factory=OrderedDict)
    spent_bytes: int = 0
    backlog_bytes: Counter[str] = field(default_factory=Counter)
    """By source, the size of `unread`."""


class Prefetcher:
    """Reads ahead, first for the tenant that has lately read least. Only the shard's event loop may call it."""

    def __init__(self, dram: DramTier, stager: Stager, background: Background) -> None:
        self._stager = stager
        self._background = background
        self._lanes: dict[bytes | None, _Lane] = {}
        self._tenant_of: dict[Hashable, bytes | None] = {}
        self._reading = 0
        self._free_bytes = dram.capacity // _BUDGET_DIVISOR

    def will_read(self, key: bytes, tenant: bytes | None) -> bool:
        return tenant in self._lanes and key in self._lanes[tenant].unread

    def free_bytes(self, tenant: bytes | None) -> int:
        """What the tenant may still take of the budget. Beside others, it leaves as much as it has taken."""
        if not self._stager.company.is_shared:
            return self._free_bytes
        spent_bytes = self._lanes[tenant].spent_bytes if tenant in self._lanes else 0
        return max(0, self._free_bytes - spent_bytes) // 2

    def backlog_bytes(self, tenant: bytes | None) -> Counter[str]:
        """By source, the reads that are about to begin, and would go before this tenant's next."""
        backlog: Counter[str] = Counter()
        for other, lane in self._lanes.items():
            if self._stager.goes_before(other, tenant):
                backlog.update(lane.backlog_bytes)
        return backlog

    def add(self, owner: Hashable, chunks: Iterable[WantedChunk], options: StagingOptions) -> None:
        """The caller must `end` it, since its chunks count against the budget until then."""
        self._tenant_of[owner] = options.tenant
        lane = self._lanes.setdefault(options.tenant, _Lane())
        lane.prefetches[owner] = _Prefetch(options, beyond_budget=deque(chunks), within_budget=[])
        self._advance()

    def end(self, owner: Hashable) -> None:
        """Reads that have begun go on, since the request may be about to ask for their chunks."""
        if owner not in self._tenant_of:
            return
        tenant = self._tenant_of.pop(owner)
        lane = self._lanes[tenant]
        prefetch = lane.prefetches[owner]
        for key in prefetch.within_budget:
            if key in lane.unread and lane.unread[key].owner == owner:
                _dequeue(lane, key)
        del lane.prefetches[owner]
        if not lane.prefetches:
            del self._lanes[tenant]
        spent_bytes = len(prefetch.within_budget) * page_aligned(prefetch.options.chunk_bytes)
        lane.spent_bytes -= spent_bytes
        self._free_bytes += spent_bytes
        self._advance()

    def _advance(self) -> None:
        for lane in sorted(self._lanes.values(), key=lambda lane: lane.spent_bytes):
            for owner, prefetch in lane.prefetches.items():
                self._spend_budget(lane, owner, prefetch)
                if prefetch.beyond_budget:
                    break
        self._begin_reads()

    def _spend_budget(self, lane: _Lane, owner: Hashable, prefetch: _Prefetch) -> None:
        chunk_bytes = prefetch.options.chunk_bytes
        slot_bytes = page_aligned(chunk_bytes)
        while prefetch.beyond_budget and self.free_bytes(prefetch.options.tenant) >= slot_bytes:
            key, source = prefetch.beyond_budget.popleft()
            if key not in lane.unread:
                self._free_bytes -= slot_bytes
                lane.spent_bytes += slot_bytes
                prefetch.within_budget.append(key)
                lane.unread[key] = _Read(owner, source)
                lane.backlog_bytes[source] += chunk_bytes

    def _begin_reads(self) -> None:
        """A request whose turn has come waits behind no more than `MAX_READS`."""
        tenants = [tenant for tenant, lane in self._lanes.items() if lane.unread]
        for tenant in sorted(tenants, key=self._stager.reads.of):
            lane = self._lanes[tenant]
            while lane.unread and self._reading < MAX_READS:
                key = next(iter(lane.unread))
                owner = _dequeue(lane, key)
                self._reading += 1
                self._background.spawn(self._read(key, owner, lane.prefetches[owner].options))

    async def _read(self, key: bytes, owner: Hashable, options: StagingOptions) -> None:
        """It does not queue for room, where it would hold up the requests whose turn has come."""
        shortfall: Shortfall | None = Shortfall.ARENA_FULL
        try:
            while shortfall is Shortfall.ARENA_FULL and owner in self._tenant_of:
                slots, shortfall = await self._stager.stage([key], options)
                self._stager.release(slots)
                if shortfall is Shortfall.ARENA_FULL:
                    await asyncio.sleep(_RETRY_S)
        finally:
            self._reading -= 1
        if shortfall in (Shortfall.DEADLINE, Shortfall.QUOTA):
            self.end(owner)
        self._begin_reads()


def _dequeue(lane: _Lane, key: bytes) -> Hashable:
    owner, source = lane.unread.pop(key)
    lane.backlog_bytes[source] -= lane.prefetches[owner].options.chunk_bytes
    if not lane.backlog_bytes[source]:
        del lane.backlog_bytes[source]
    return owner
