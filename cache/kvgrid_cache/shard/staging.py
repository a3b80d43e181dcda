"""Brings a prefix into the arena and holds it there."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import FIFOCache

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.eviction import Rank
from kvgrid_cache.policy.lower_tier import Locator, VerifiedChunk
from kvgrid_cache.policy.shares import Company, RecentUse
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.shard.fair_gate import FairGate
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Tier, page_aligned
from kvgrid_cache.types.errors import CorruptChunk
from kvgrid_cache.types.protocol import Shortfall

MAX_READS = 32
"""Enough to keep several drives and links busy."""
_FREE_SHARE_DIVISOR = 16
"""Keep 1/16 of the arena free, so that nodes fetching from each other cannot deadlock."""
_MAX_REMEMBERED_CORRUPT = 4096
_EVEN_USE_FACTOR = 2
"""Tenants whose recent reads differ by less soon take turns, so each must count on the other's backlog."""


class StagingOptions(NamedTuple):
    """How to stage one request's chunks."""

    locate: Locator
    chunk_bytes: int
    used_at: int
    tenant: bytes | None
    """Whose quota the new slots count against."""
    room_timeout_s: float
    read_timeout_s: float
    queued: bool = True
    """Requests take room one at a time, since partial prefixes would starve each other.

    A single chunk for a peer skips that queue, because the request at its head may be waiting for that peer.
    """
    priority: Rank | None = None
    """If it is given, only chunks of a lower rank are evicted."""


class StagedSlots(NamedTuple):
    """The leading chunks that arrived, and why there are no more. The slots stay in use until `Stager.release`."""

    slots: list[Slot]
    shortfall: Shortfall | None


@dataclass(slots=True, eq=False)
class _Load:
    """The read of one chunk into a slot. All requests that want the chunk share it."""

    slot: Slot
    task: asyncio.Task[None] = field(init=False)
    waiters: int = 0


@dataclass(slots=True)
class _Claims:
    """The slots that one request has acquired so far, in the order of its keys."""

    slots: list[Slot] = field(default_factory=list)
    loads: dict[int, _Load] = field(default_factory=dict)
    """By index into `slots`, for the chunks that were not in the arena."""


class Stager:
    """Acquires arena slots for a request's chunks, and fills those that are empty from the tiers below."""

    def __init__(self, dram: DramTier, background: Background) -> None:
        self._dram = dram
        self._background = background
        self._loads: dict[bytes, _Load] = {}
        self.company = Company()
        """Of the tenants whose requests have come to this node."""
        self.reads = RecentUse()
        """The bytes that each tenant has read. The one with the fewest gets room, and the sources, first."""
        self._room_queue = FairGate(1, self.reads)
        self._read_queues = defaultdict[str, FairGate](lambda: FairGate(MAX_READS, self.reads))
        """By source. A source serves its reads in their order of arrival, so tenants that share it queue here."""
        self._remote_loads = 0
        self.corrupt: FIFOCache[bytes, None] = FIFOCache(_MAX_REMEMBERED_CORRUPT)
        """Keys whose last read found damage. A tier drops such a chunk, so later requests would only find it gone."""
        self.leased = 0
        """References to slots that will end soon. A request that finds no room waits for them."""

    def __len__(self) -> int:
        return len(self._loads)

    def is_loading(self, key: bytes) -> bool:
        return key in self._loads and not self._loads[key].task.cancelling()

    def goes_before(self, other: bytes | None, tenant: bytes | None) -> bool:
        """Whether the reads that `other` has queued would delay this tenant's next."""
        return other == tenant or self.reads.of(other) <= _EVEN_USE_FACTOR * self.reads.of(tenant)

    def backlog_bytes(self, tenant: bytes | None, source: str) -> int:
        """The reads that would go before this tenant's next, and that the source's meter has not seen."""
        waiting = self._read_queues[source].waiting_bytes if source in self._read_queues else Counter()
        return sum(size for other, size in waiting.items() if self.goes_before(other, tenant))

    async def stage(self, keys: Sequence[bytes], options: StagingOptions) -> StagedSlots:
        claims = _Claims()
        arrived = 0
        shortfall = None
        try:
            shortfall = await self._claim_all(keys, options, claims)
            try:
                async with asyncio.timeout(options.read_timeout_s):
                    for key, slot in zip(keys, claims.slots, strict=False):
                        load = claims.loads.get(arrived)
                        if load is not None and not load.task.done():
                            await asyncio.wait([load.task])
                        if slot.chunk is None or slot.chunk.key != key:  # a slot gets its chunk once verified
                            shortfall = self._why_gone(key)
                            break
                        arrived += 1
            except TimeoutError:
                shortfall = Shortfall.DEADLINE
            return StagedSlots(claims.slots[:arrived], shortfall)
        except BaseException:
            arrived = 0
            raise
        finally:
            self.release(claims.slots[arrived:])
            # After one bad chunk the rest are still read, so that one recompute replaces all that are bad.
            keep_reading = shortfall in (Shortfall.LOST, Shortfall.CORRUPT)
            for load in claims.loads.values():
                load.waiters -= 1
                if not load.waiters and not keep_reading:
                    load.task.cancel()

    def release(self, slots: Sequence[Slot]) -> None:
        self.leased -= len(slots)
        for slot in slots:
            self._dram.release(slot)
        self._dram.room.fire()

    def detach_loads(self) -> None:
        """Call it after a clear. Loads under way still serve the requests that began them, and are never published."""
        self._loads.clear()

    async def _claim_all(self, keys: Sequence[bytes], options: StagingOptions, claims: _Claims) -> Shortfall | None:
        """Adds a slot to `claims` for each key, and returns why it stopped early."""
        needs_room = not all(key in self._dram.published or self.is_loading(key) for key in keys)
        queue = self._room_queue.hold(options.tenant) if options.queued and needs_room else nullcontext()
        try:
            async with asyncio.timeout(options.room_timeout_s), queue:
                for key in keys:
                    while not self._claim(key, options, claims):
                        shortfall = self._reason_not_to_wait(key, options, claims)
                        if shortfall is not None:
                            return shortfall
                        await self._dram.room.wait()
        except TimeoutError:
            return Shortfall.ARENA_FULL
        return None

    def _reason_not_to_wait(self, key: bytes, options: StagingOptions, claims: _Claims) -> Shortfall | None:
        if options.locate(key, ()) is None:
            return self._why_gone(key)
        slot_bytes = page_aligned(options.chunk_bytes)
        if options.tenant and not self._dram.fit_quota(options.tenant, slot_bytes, options.priority):
            return Shortfall.QUOTA  # to wait here would hold up the other tenants
        others_will_free_slots = self.leased != len(claims.slots) or self._dram.unwritten
        return None if others_will_free_slots else Shortfall.ARENA_FULL

    def _why_gone(self, key: bytes) -> Shortfall:
        return Shortfall.CORRUPT if key in self.corrupt else Shortfall.LOST

    def _claim(self, key: bytes, options: StagingOptions, claims: _Claims) -> bool:
        """Acquires the slot that holds `key`, or that it is being read into. False if there is no room or no source."""
        slot = self._dram.published.get(key)
        if slot is None:
            load = self._loads[key] if self.is_loading(key) else self._begin_load(key, options)
            if load is None:
                return False
            load.waiters += 1
            claims.loads[len(claims.slots)] = load
            slot = load.slot
        self._dram.acquire(slot)
        self.leased += 1
        claims.slots.append(slot)
        return True

    def _begin_load(self, key: bytes, options: StagingOptions) -> _Load | None:
        source = options.locate(key, ())
        if source is None:
            return None
        is_remote = source.tier is Tier.REMOTE
        slot_bytes = page_aligned(options.chunk_bytes)
        waits_for_peers = options.queued and (is_remote or self._remote_loads)
        if waits_for_peers and not self._leaves_room_for_peers(slot_bytes):
            return None
        slot = self._dram.allocate(slot_bytes, options.priority, options.tenant)
        if slot is None:
            return None
        load = _Load(slot)
        self._loads[key] = load
        if is_remote:
            self._remote_loads += 1

        def finish(_: object) -> None:
            if self._loads.get(key) is load:
                del self._loads[key]
            self._dram.release(slot)
            if is_remote:
                self._remote_loads -= 1
                self._dram.room.fire()

        load.task = self._background.spawn(self._fill(key, options, load))
        load.task.add_done_callback(finish)
        return load

    def _leaves_room_for_peers(self, slot_bytes: int) -> bool:
        free_afterwards = self._dram.capacity - self._dram.in_use_bytes - slot_bytes
        return free_afterwards >= max(slot_bytes, self._dram.capacity // _FREE_SHARE_DIVISOR)

    async def _fill(self, key: bytes, options: StagingOptions, load: _Load) -> None:
        found = await self._read_from_any_source(key, options, load)
        if found is None:
            return
        self.corrupt.pop(key, None)
        load.slot.chunk = found.chunk
        load.slot.checksum = found.checksum
        if self._loads.get(key) is load:
            self._dram.publish(load.slot, found.chunk, options.used_at)

    async def _read_from_any_source(self, key: bytes, options: StagingOptions, load: _Load) -> VerifiedChunk | None:
        size = options.chunk_bytes
        tried: list[str] = []
        while source := options.locate(key, tried):
            tried.append(source.name)
            try:
                async with self._turn_at(source.name, options):
                    self.reads.add(options.tenant, size)
                    with source.meter.transfer(size):
                        found = await source.read(key, size, self._dram.buffer(load.slot))
            except OSError as error:
                if isinstance(error, CorruptChunk):
                    self.corrupt[key] = None
                continue
            if found is not None and found.chunk.size == size:
                return found
        return None

    def _turn_at(self, source: str, options: StagingOptions) -> AbstractAsyncContextManager[None]:
        """A read for a peer has had its turn there."""
        if options.queued and self.company.is_shared:
            return self._read_queues[source].hold(options.tenant, options.chunk_bytes)
        return nullcontext()
