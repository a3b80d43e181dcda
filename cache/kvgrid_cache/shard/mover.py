"""Moves chunks between disks: taking in what peers send, draining this shard, and restoring lost copies."""

import asyncio
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvgrid_cache.disk.passes import hottest_first
from kvgrid_cache.disk.table import DriveTable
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


@dataclass(slots=True)
class _SendOutcome:
    """Of a drive's chunks that lacked a copy, how many got one, and the rows of those that did not."""

    sent: int = 0
    failed: "array[int]" = field(default_factory=lambda: array("I"))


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
        disk = self._store.disk
        await disk.reopened.wait()
        queues = [await hottest_first(drive.table) for drive in disk.drives]
        moved = 0
        for tries_left in reversed(range(_TRIES)):
            sends = [self._send_all(drive.table, rows) for drive, rows in zip(disk.drives, queues, strict=True)]
            outcomes = await asyncio.gather(*sends)
            moved += sum(outcome.sent for outcome in outcomes)
            not_moved = sum(len(outcome.failed) for outcome in outcomes)
            if not not_moved or not tries_left:
                break
            queues = [iter(outcome.failed) for outcome in outcomes]
            await asyncio.sleep(AVOID_PEER_S)
        return {"moved": moved, "not_moved": not_moved}

    async def maintain_copies(self) -> None:
        """Runs for ever, and spreads again REPAIR_AFTER_S after a disk has left or joined the pool."""
        known_nodes = self._pool.home_nodes
        while True:
            await asyncio.sleep(_WATCH_S)
            if known_nodes != self._pool.home_nodes:
                await asyncio.sleep(REPAIR_AFTER_S)
                known_nodes = self._pool.home_nodes
                await self.spread()

    async def _send_all(self, table: DriveTable, rows: Iterator[int]) -> _SendOutcome:
        outcome = _SendOutcome()

        async def send(row: int, chunk: Chunk, used_at: int) -> None:
            if self._lacks_a_copy(chunk.key):
                if await self._pool.replicate(chunk, used_at):
                    outcome.sent += 1
                else:
                    outcome.failed.append(row)
            elif self._pool.draining and not await self._pool.confirm(chunk, used_at):  # the index may be wrong
                outcome.failed.append(row)

        async def work() -> None:
            for row in rows:
                slot = table.slot_in(row)
                if slot and slot.chunk:
                    await send(row, slot.chunk, slot.used_at)
                await asyncio.sleep(0)

        workers = max(1, _PARALLEL_MOVES // len(self._store.disk.drives))
        await asyncio.gather(*(work() for _ in range(workers)))
        return outcome

    def _lacks_a_copy(self, key: bytes) -> bool:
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
            return found is not None and await disk.write(chunk, used_at, dram.buffer(slot), found.checksum)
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
