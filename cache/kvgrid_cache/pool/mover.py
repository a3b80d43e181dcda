"""Moves chunks between disks: taking in what peers send, draining this shard, and restoring lost copies."""

import asyncio
import time
from collections import Counter

from kvgrid_cache.chunk import Chunk, page_aligned
from kvgrid_cache.pool.placement import PooledPlacement
from kvgrid_cache.store import Store

_ROOM_TIMEOUT_S = 1.0
_PARALLEL_MOVES = 16
_WATCH_S = 1.0
REPAIR_AFTER_S = 30.0
"""A shard that is merely restarting is back within this time, with its chunks."""


class Mover:
    def __init__(self, store: Store, placement: PooledPlacement) -> None:
        self._store, self._placement = store, placement

    async def adopt(self, origin: str, chunks: list[tuple[Chunk, int]], epochs: dict[str, int]) -> list[bool]:
        """Fetches chunks from `origin` and writes them to this shard's disk."""
        self._store.advance_epochs(epochs)
        return list(await asyncio.gather(*(self._adopt(origin, chunk, used_at) for chunk, used_at in chunks)))

    async def spread(self) -> dict[str, int]:
        """Sends away every chunk on this disk that has too few copies on the disks that are staying."""
        disk, counts = self._store.disk, Counter(moved=0, not_moved=0)
        slots = [slot for drive in disk.drives for slot in drive.table.published.values()]
        most_valuable_first = iter(sorted(slots, key=lambda slot: slot.rank, reverse=True))

        async def work() -> None:
            for slot in most_valuable_first:
                if slot.chunk is not None and slot.chunk.key in disk and self._placement.needs_write(slot.chunk.key):
                    counts["moved" if await self._placement.replicate(slot.chunk, slot.used_at) else "not_moved"] += 1
                await asyncio.sleep(0)

        await asyncio.gather(*(work() for _ in range(_PARALLEL_MOVES)))
        return dict(counts)

    async def keep_copies(self) -> None:
        """Runs for ever, and spreads again some time after a disk has left the pool."""
        before: set[str] = set()
        while True:
            await asyncio.sleep(_WATCH_S)
            if left := before - self._placement.home_nodes:
                await asyncio.sleep(REPAIR_AFTER_S)
            before = self._placement.home_nodes
            if left:
                await self.spread()

    async def _adopt(self, origin: str, chunk: Chunk, used_at: int) -> bool:
        dram, disk = self._store.dram, self._store.disk
        if disk.touch(chunk.key, used_at):
            return True
        if not self._placement.weight:
            return False
        deadline = time.monotonic() + _ROOM_TIMEOUT_S
        while (slot := dram.allocate(page_aligned(chunk.size))) is None:
            if time.monotonic() > deadline:
                return False
            await dram.room.wait(_ROOM_TIMEOUT_S)
        dram.unwritten += 1
        try:
            found = await self._placement.peer(origin).read(chunk.key, chunk.size, dram.buffer(slot))
            return found is not None and await disk.write(chunk, used_at, dram.buffer(slot))
        except OSError:
            return False
        finally:
            dram.unwritten -= 1
            dram.unpin(slot)  # never published: passing chunks must not push out this node's own
