"""Moves chunks between disks: taking in what peers send, draining this shard, and restoring lost copies."""

import asyncio
import time

from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.pool.peer import AVOID_PEER_S
from kvgrid_cache.pool.tier import PooledPlacement
from kvgrid_cache.shard.store import Store
from kvgrid_cache.types.chunk import Chunk, page_aligned
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.status import SpreadCounts

_ROOM_TIMEOUT_S = 1.0
_PARALLEL_MOVES = 16
_TRIES = 3
_WATCH_S = 1.0
REPAIR_AFTER_S = 30.0
"""A shard that is merely restarting is back within this time, with its chunks."""


class Mover:
    def __init__(self, store: Store, placement: PooledPlacement) -> None:
        self._store, self._placement = store, placement

    async def adopt(self, origin: str, chunks: list[tuple[Chunk, int]], epochs: Epochs) -> list[bool]:
        """Fetches chunks from `origin` and writes them to this shard's disk."""
        self._store.advance_epochs(epochs)
        return list(await asyncio.gather(*(self._adopt(origin, chunk, used_at) for chunk, used_at in chunks)))

    async def spread(self) -> SpreadCounts:
        """Sends away every chunk on this disk that has too few copies on the disks that are staying."""
        slots = [slot for drive in self._store.disk.drives for slot in drive.table.published.values()]
        slots.sort(key=lambda slot: slot.rank, reverse=True)
        moved = 0
        for tries_left in reversed(range(_TRIES)):
            sent, slots = await self._send_all(slots)
            moved += sent
            if not (slots and tries_left):
                break
            await asyncio.sleep(AVOID_PEER_S)  # a peer that failed one call is passed over for this long
        return {"moved": moved, "not_moved": len(slots)}

    async def keep_copies(self) -> None:
        """Runs for ever, and spreads again some time after a disk has left or joined the pool."""
        before = self._placement.home_nodes
        while True:
            await asyncio.sleep(_WATCH_S)
            if before != self._placement.home_nodes:
                await asyncio.sleep(REPAIR_AFTER_S)
                before = self._placement.home_nodes
                await self.spread()

    async def _send_all(self, slots: list[Slot]) -> tuple[int, list[Slot]]:
        """Returns how many were sent, and those that should have been."""
        placement, queue = self._placement, iter(slots)
        sent: list[Slot] = []
        failed: list[Slot] = []

        async def work() -> None:
            for slot in queue:
                assert slot.chunk is not None
                key = slot.chunk.key
                if key in self._store.disk and (placement.needs_write(key) or not placement.is_on_a_disk(key)):
                    (sent if await placement.replicate(slot.chunk, slot.used_at) else failed).append(slot)
                await asyncio.sleep(0)

        await asyncio.gather(*(work() for _ in range(_PARALLEL_MOVES)))
        return len(sent), failed

    async def _adopt(self, origin: str, chunk: Chunk, used_at: int) -> bool:
        dram, disk = self._store.dram, self._store.disk
        if disk.touch(chunk.key, used_at):
            return True
        if not (self._placement.weight and disk.admit_write(chunk)):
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
            dram.release(slot)  # never published: passing chunks must not push out this node's own
