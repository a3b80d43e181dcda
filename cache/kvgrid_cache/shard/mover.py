"""Moves chunks between disks: taking in what peers send, draining this shard, and restoring lost copies."""

import asyncio
import time
from typing import NamedTuple

from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.pool.peer import AVOID_PEER_S
from kvgrid_cache.pool.peer_table import PeerTable
from kvgrid_cache.pool.tier import PooledTier
from kvgrid_cache.shard.store import Store
from kvgrid_cache.types.chunk import Chunk, page_aligned
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.status import SpreadCounts

REPAIR_AFTER_S = 30.0
"""A shard that is merely restarting is back within this time, with its chunks."""
_ROOM_TIMEOUT_S = 1.0
_PARALLEL_MOVES = 16
_TRIES = 3
_WATCH_S = 1.0


class _SendOutcome(NamedTuple):
    """Of the chunks that lacked a copy, those that got one and those that did not."""

    sent: list[Slot]
    failed: list[Slot]


class Mover:
    """Copies chunks from peers to this node's disk, and from this disk to theirs. It runs on the shard's event loop."""

    def __init__(self, store: Store, pool: PooledTier, peers: PeerTable) -> None:
        self._store = store
        self._pool = pool
        self._peers = peers

    async def adopt(self, origin: str, chunks: list[tuple[Chunk, int]], epochs: Epochs) -> list[bool]:
        """Fetches chunks from `origin` and writes them to this shard's disk."""
        self._store.advance_epochs(epochs)
        adoptions = [self._adopt(origin, chunk, used_at) for chunk, used_at in chunks]
        return await asyncio.gather(*adoptions)

    async def spread(self) -> SpreadCounts:
        """Sends away every chunk on this disk that has too few copies on the disks that are not draining."""
        slots = [slot for drive in self._store.disk.drives for slot in drive.table.published.values()]
        slots.sort(key=lambda slot: slot.rank, reverse=True)
        moved = 0
        for tries_left in reversed(range(_TRIES)):
            outcome = await self._send_all(slots)
            moved += len(outcome.sent)
            slots = outcome.failed
            if not slots or not tries_left:
                break
            await asyncio.sleep(AVOID_PEER_S)
        return {"moved": moved, "not_moved": len(slots)}

    async def maintain_copies(self) -> None:
        """Runs for ever, and spreads again REPAIR_AFTER_S after a disk has left or joined the pool."""
        known_nodes = self._pool.home_nodes
        while True:
            await asyncio.sleep(_WATCH_S)
            if known_nodes != self._pool.home_nodes:
                await asyncio.sleep(REPAIR_AFTER_S)
                known_nodes = self._pool.home_nodes
                await self.spread()

    async def _send_all(self, slots: list[Slot]) -> _SendOutcome:
        queue = iter(slots)
        outcome = _SendOutcome(sent=[], failed=[])

        async def work() -> None:
            for slot in queue:
                assert slot.chunk is not None
                if self._lacks_a_copy(slot.chunk.key):
                    if await self._pool.replicate(slot.chunk, slot.used_at):
                        outcome.sent.append(slot)
                    else:
                        outcome.failed.append(slot)
                await asyncio.sleep(0)

        await asyncio.gather(*(work() for _ in range(_PARALLEL_MOVES)))
        return outcome

    def _lacks_a_copy(self, key: bytes) -> bool:
        if key not in self._store.disk:
            return False
        return self._pool.needs_write(key) or not self._pool.is_on_a_disk(key)

    async def _adopt(self, origin: str, chunk: Chunk, used_at: int) -> bool:
        dram = self._store.dram
        disk = self._store.disk
        if disk.touch(chunk.key, used_at):
            return True
        if not self._pool.weight or not disk.admit_write(chunk):
            return False
        slot = await self._allocate(page_aligned(chunk.size))
        if slot is None:
            return False
        dram.unwritten += 1
        try:
            found = await self._peers.peer(origin).read(chunk.key, chunk.size, dram.buffer(slot))
            return found is not None and await disk.write(chunk, used_at, dram.buffer(slot))
        except OSError:
            return False
        finally:
            dram.unwritten -= 1
            dram.release(slot)  # never published, so the next chunk that passes through reuses this slot

    async def _allocate(self, slot_bytes: int) -> Slot | None:
        dram = self._store.dram
        deadline = time.monotonic() + _ROOM_TIMEOUT_S
        while True:
            slot = dram.allocate(slot_bytes)
            if slot is not None or time.monotonic() > deadline:
                return slot
            await dram.room.wait(_ROOM_TIMEOUT_S)
