"""Reads one copy of the KV that ranks share from a chunk with every rank's copy, as release f25a8d7 stored it."""

import asyncio
import mmap
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from kvgrid_cache.disk.format import payload_checksum
from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.lower_tier import Locator, Source, VerifiedChunk
from kvgrid_cache.tasks import in_thread
from kvgrid_cache.types.chunk import Tier, page_aligned
from kvgrid_cache.types.keys import NO_PARENT, twin_key
from kvgrid_cache.types.rates import Meter

_MAX_CONCURRENT_READS = 4
"""Each needs room for a whole chunk, which is 137 MiB for DeepSeek V3 on 8 ranks."""
_ROOM_TIMEOUT_S = 1.0
_NAME_PREFIX = "every rank: "


class EveryRankChunks:
    """Finds the twin of a one-copy chunk that no lower tier holds. Only the shard's event loop may call it."""

    def __init__(self, dram: DramTier) -> None:
        self._dram = dram
        self._turns = asyncio.Semaphore(_MAX_CONCURRENT_READS)
        self._meters: dict[tuple[str, int], Meter] = {}
        """By source and number of ranks. They count the bytes that are kept, which the restore planner asks about."""

    def extend(self, locate: Locator, ranks: int) -> Locator:
        """`locate` must have been looked up for the keys and for their twins."""

        def locate_either(key: bytes, tried: Collection[str]) -> Source | None:
            source = locate(key, tried)
            if source is not None:
                return source
            tried_for_twin = [name.removeprefix(_NAME_PREFIX) for name in tried if name.startswith(_NAME_PREFIX)]
            source = locate(twin_key(key), tried_for_twin)
            if source is None:
                return None
            meter = self._meters.setdefault((source.name, ranks), Meter())
            return _FirstRank(source, ranks, meter, self._dram, self._turns)

        return locate_either


class _FirstRank:
    """A `Source` that reads a chunk's twin from another, verifies all of it, and keeps the first rank's part."""

    def __init__(self, source: Source, ranks: int, meter: Meter, dram: DramTier, turns: asyncio.Semaphore) -> None:
        self.name = _NAME_PREFIX + source.name
        self.tier = source.tier
        self.meter = meter
        self._source = source
        self._ranks = ranks
        self._dram = dram
        self._turns = turns

    async def read(self, key: bytes, size: int, buffer: memoryview) -> VerifiedChunk | None:
        twin_size = size * self._ranks
        async with self._turns, self._room_for(page_aligned(twin_size)) as twin_buffer:
            if twin_buffer is None:
                return None
            with self._source.meter.transfer(twin_size):
                twin = await self._source.read(twin_key(key), twin_size, twin_buffer)
            if twin is None or twin.chunk.size != twin_size:
                return None
            checksum = await in_thread(lambda: _copy_front(twin_buffer, buffer, size))
        parent = NO_PARENT if twin.chunk.parent == NO_PARENT else twin_key(twin.chunk.parent)
        return VerifiedChunk(replace(twin.chunk, key=key, parent=parent, size=size), checksum)

    @asynccontextmanager
    async def _room_for(self, size: int) -> AsyncIterator[memoryview | None]:
        """A slot of another size costs the arena a whole extent. Only a peer needs one, since NIXL reaches no more."""
        if self.tier is not Tier.REMOTE:
            yield memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
            return
        slot = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_ROOM_TIMEOUT_S):
                while (slot := self._dram.allocate(size)) is None:
                    await self._dram.room.wait()
        if slot is None:
            yield None
            return
        try:
            yield self._dram.buffer(slot)
        finally:
            self._dram.release(slot)


def _copy_front(source: memoryview, slot: memoryview, size: int) -> int:
    """Returns the checksum. It zeroes the slot's padding, which goes to disk too."""
    slot[:size] = source[:size]
    slot[size:] = bytes(len(slot) - size)
    return payload_checksum(slot[:size])
