"""Moves chunks between disks: taking in what peers send, draining this shard, and restoring lost copies."""

import asyncio
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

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
class Progress:
    """How far `Mover.spread` has got."""

    moved: int = 0
    left: int | None = None
    """The chunks that are still to be looked at, or that no disk has taken. None until they were counted."""


class Mover:
    """Copies chunks from peers to this node's disk, and from this disk to theirs. It runs on the shard's event loop."""

    def __init__(self, store: Store, pool: PooledTier, peers: PeerTable) -> None:
        self._store = store
        self._pool = pool
        self._peers = peers
        self._arriving: set[asyncio.Future[list[bool]]] = set()

    async def adopt(self, origin: str, chunks: list[tuple[Chunk, int]], epochs: Epochs) -> list[bool]:
        """Fetches chunks from `origin` and writes them to this shard's disk."""
        self._store.advance_epochs(epochs)
        adoptions = asyncio.gather(*(self._adopt(origin, chunk, used_at) for chunk, used_at in chunks))
        self._arriving.add(adoptions)
        adoptions.add_done_callback(self._arriving.discard)
        return await adoptions

    async def spread(self, progress: Progress | None = None) -> SpreadCounts:
        """Sends away every chunk on this disk that has too few copies on the disks that are not draining.

        Pinned chunks go first, and then the most recently used, so it may be cancelled when time is up.
        """
        progress = progress or Progress()
        disk = self._store.disk
        await disk.reopened.wait()
        if self._arriving:  # their senders count on this disk
            await asyncio.wait(self._arriving)
        await self._store.flush()
        tables = [drive.table for drive in disk.drives]
        queues = [await hottest_first(table) for table in tables]
        progress.left = sum(table.chunks for table in tables)
        for tries_left in reversed(range(_TRIES)):
            sends = [self._send_all(table, rows, progress) for table, rows in zip(tables, queues, strict=True)]
            failed = await asyncio.gather(*sends)
            progress.left = sum(map(len, failed))
            if not progress.left or not tries_left:
                break
            queues = [iter(rows) for rows in failed]
            await asyncio.sleep(AVOID_PEER_S)
        return {"moved": progress.moved, "not_moved": progress.left}

    async def maintain_copies(self) -> None:
        """Runs for ever, and spreads again REPAIR_AFTER_S after a disk has left or joined the pool."""
        known_nodes = self._pool.home_nodes
        while True:
            await asyncio.sleep(_WATCH_S)
            if known_nodes != self._pool.home_nodes:
                await asyncio.sleep(REPAIR_AFTER_S)
                known_nodes = self._pool.home_nodes
                if not self._pool.draining:  # the drain does it
                    await self.spread()

    async def _send_all(self, table: DriveTable, rows: Iterator[int], progress: Progress) -> "array[int]":
        """Returns the rows of the chunks that lack a copy, and that no disk has taken."""
        failed = array("I")
        began = time.time_ns()

        async def is_safe(chunk: Chunk, used_at: int) -> bool:
            if self._lacks_a_copy(chunk.key):
                sent = await self._pool.replicate(chunk, used_at)
                progress.moved += sent
                return sent
            return not self._pool.draining or await self._pool.confirm(chunk, used_at)  # the index may be wrong

        async def work() -> None:
            for row in rows:
                slot = table.slot_in(row)
                if slot and slot.chunk:
                    # A full disk refuses a chunk that is older than its own, so a pinned one goes as if just used.
                    if not await is_safe(slot.chunk, began if slot.pinned else slot.used_at):
                        failed.append(row)
                    elif progress.left:
                        progress.left -= 1
                await asyncio.sleep(0)

        workers = max(1, _PARALLEL_MOVES // len(self._store.disk.drives))
        await asyncio.gather(*(work() for _ in range(workers)))
        return failed

    def _lacks_a_copy(self, key: bytes) -> bool:
        return self._pool.needs_write(key) or not self._pool.is_on_a_disk(key)

    async def _adopt(self, origin: str, chunk: Chunk, used_at: int) -> bool:
        dram = self._store.dram
        disk = self._store.disk
        if not self._pool.weight:  # also if it has the chunk, or two draining nodes could each count on the other
            return False
        if disk.touch(chunk.key, used_at):
            return True
        if not disk.admit_write(chunk):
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
