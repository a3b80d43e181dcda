"""One cache directory."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from kvgrid_cache.disk import format as disk_format
from kvgrid_cache.disk.format import Manifest, Record, pack_record
from kvgrid_cache.disk.io_queue import IoQueue
from kvgrid_cache.disk.payload_reader import PayloadReader
from kvgrid_cache.disk.recovery import Recovery
from kvgrid_cache.disk.slot_file import SlotFile, claim_directory
from kvgrid_cache.disk.table import DriveTable, OnChanges
from kvgrid_cache.policy.allocator import OnChange, Slot
from kvgrid_cache.policy.eviction import rank_of
from kvgrid_cache.policy.extents import ByteRange, Extent
from kvgrid_cache.policy.lower_tier import VerifiedChunk
from kvgrid_cache.types.chunk import PAGE_BYTES, Chunk, Tier
from kvgrid_cache.types.epochs import Epochs, cleared_by, sum_of_tenant_epochs
from kvgrid_cache.types.errors import CorruptChunk, SetupError
from kvgrid_cache.types.keys import KEY_BYTES

Pause = Callable[[], Awaitable[None]]
"""Long work awaits it after each step. It lets the event loop run, and may wait until the index has caught up."""
_POLL_S = 0.02
_GIB = 1 << 30
_KEYS_PER_ERASE = 128
_FIXED_OVERHEAD_BYTES = 8 * PAGE_BYTES
_BYTES_PER_OVERHEAD_BYTE = 4096
logger = logging.getLogger(__name__)


def slot_file_limit(budget: int) -> int:
    """Leaves room for two manifests and the file system's own blocks, so that `du` stays within the budget."""
    limit = budget - _FIXED_OVERHEAD_BYTES - budget // _BYTES_PER_OVERHEAD_BYTE
    return max(PAGE_BYTES, limit - limit % PAGE_BYTES)


def _byte_ranges(slots: list[Slot]) -> list[ByteRange]:
    """The slots' byte ranges, with neighbours joined."""
    runs: list[ByteRange] = []
    for slot in sorted(slots, key=lambda slot: slot.offset):
        start = slot.offset
        if runs and runs[-1].end == start:
            start = runs.pop().start
        runs.append(ByteRange(start, slot.offset + slot.extent.slot_bytes))
    return runs


class Drive:
    """Reads, writes and erases the chunks of one cache directory, which it locks until `close`.

    Any thread may open it. After that, only the shard's event loop may call it. It serves at once, and finds the chunks
    of earlier runs as it reopens.
    """

    def __init__(self, directory: Path, budget: int, threads: int, on_change: OnChange, on_changes: OnChanges) -> None:
        self.directory = directory
        self.corrupt = 0
        """How many chunks have failed their checksum."""
        self.corrupt_at = 0.0
        self.error: str | None = None
        """Why the last write failed, until one succeeds."""
        with ExitStack() as resources:
            resources.callback(os.close, claim_directory(directory))
            try:
                disk_format.check_manifest_format(directory)  # before any file is changed
                self.file = SlotFile(directory, slot_file_limit(budget))
                resources.callback(self.file.close)
                saved = disk_format.load_manifest(directory)  # only under the file's lock is it the last one
                self.manifest = saved or Manifest.fresh()
                if saved is None:
                    disk_format.save_manifest(directory, self.manifest)
            except OSError as error:
                raise SetupError(f"Cannot use {directory} as a cache directory: {error.strerror}.") from error
            self.table = DriveTable(PAGE_BYTES, self.file.limit, on_change, on_changes)
            extents = [extent for row in self.manifest.extents for extent in self.table.extents.restore(*row)]
            self.manifest = replace(self.manifest, extents=[])  # the table has them from now on
            self._recovery = Recovery(self.file, extents, threads)
            resources.callback(self._recovery.close)
            self._reader = PayloadReader(self.file, threads)
            resources.callback(self._reader.close)
            self._io = IoQueue(threads)
            resources.callback(self._io.close)
            self._resources = resources.pop_all()
        self._is_short_of_budget = self.file.limit < slot_file_limit(budget)
        self._is_cleared = cleared_by(self.manifest.epochs, Tier.DISK)
        self._saved = self.manifest
        self._saved_changes: int | None = None
        """The extents' count of changes when the manifest was last saved. None until this run has saved it."""
        self._reserved_changes = self.table.extents.changes
        """The file has room for the extents that were added before this count, and the saved manifest covers them."""
        self._sequence = time.time_ns()
        """It starts above the numbers of the records that are still to be read."""
        self._is_reopening = True
        self._has_leftovers = False
        self._forgotten = set(self.manifest.forgotten)
        self._being_forgotten: list[set[bytes]] = []
        self._saving = asyncio.Lock()
        self._erasing = asyncio.Lock()

    @property
    def unread_slots(self) -> int:
        return self._recovery.unread_slots

    def problems(self) -> list[str]:
        problems = [self.error] if self.error else []
        if self._is_short_of_budget:
            problems.append(
                f"its file system allows files of {self.file.limit / _GIB:,.0f} GiB, which is less than its part of "
                "cache.disk. Name more folders on this drive in cache.dirs, or use XFS."
            )
        return [f"{self.directory}: {problem}" for problem in problems]

    def reopen_now(self) -> None:
        """Blocks until it has found every chunk. Call this or `reopen`."""
        while self._recovery.next_read:
            to_erase = self._restore_batch()
            with self._erasing_leftovers():
                self._erase(_byte_ranges(to_erase))
            for slot in to_erase:
                self.table.release(slot)
        if self._forgotten:
            with self._erasing_leftovers():
                self.file.sync()
        self._end_reopening()

    async def reopen(self, pause: Pause) -> None:
        while read := self._recovery.next_read:
            await asyncio.wrap_future(read)
            await pause()
            with self._erasing_leftovers():
                await self._erase_slots(self._restore_batch())
        if self._forgotten:
            with self._erasing_leftovers():
                await self._io.write(self.file.sync)
        self._end_reopening()

    async def read(self, key: bytes, buffer: memoryview) -> VerifiedChunk | None:
        """Fills `buffer` and returns the chunk with its checksum. One that fails to verify is forgotten."""
        slot = self.table.published.get(key)
        if slot is None or slot.chunk is None or slot.extent.slot_bytes != PAGE_BYTES + len(buffer):
            return None
        if any(key in keys for keys in self._being_forgotten):
            return None
        chunk = slot.chunk

        def read_and_checksum() -> int | None:
            try:
                return self._reader.read(slot.offset, buffer, chunk.size)
            except OSError:
                return None

        self.table.acquire(slot)
        try:
            checksum = await self._io.read(read_and_checksum)
            if checksum is not None and checksum == slot.checksum:
                return VerifiedChunk(chunk, checksum)
            self.corrupt += 1
            self.corrupt_at = time.time()
            self.table.discard(slot)
            raise CorruptChunk(f"a chunk in {self.directory} is damaged")
        finally:
            self.table.release(slot)

    async def write(self, chunk: Chunk, used_at: int, buffer: memoryview, checksum_of: Callable[[], int]) -> bool:
        """False if the drive failed, or holds only chunks of a higher priority. An I/O thread calls `checksum_of`."""
        if self._is_cleared(chunk):
            return True
        if not len(chunk.key) == len(chunk.parent) == KEY_BYTES:
            raise ValueError(f"a chunk's key and its parent's must have {KEY_BYTES} bytes")
        slot = self.table.allocate(PAGE_BYTES + len(buffer), rank_of(used_at, chunk.depth), chunk.tenant)
        if slot is None:
            return False
        self._sequence += 1
        sequence = self._sequence
        salt = self.manifest.salt

        def checksum_and_write() -> int:
            record = Record(chunk, sequence, used_at, checksum_of())
            self.file.write(slot.offset, pack_record(record, salt, slot.offset), buffer)
            return record.checksum

        try:
            # Only a change of the extents needs a new manifest, for which a full file system has no room.
            if self._reserved_changes != self.table.extents.changes:
                await self._save_manifest()
            slot.checksum = await self._io.write(checksum_and_write)
            self.error = None
            if not self._is_cleared(chunk) and not self.table.publish(slot, chunk, used_at):
                # `forget` erases only the copy that the table knows, so a restart would bring this one back.
                await self._io.write(lambda: self._erase(_byte_ranges([slot])))
            return True
        except OSError as error:
            if self.error is None:
                logger.warning("Dropping writes to %s: %s", self.directory, error)
            self.error = error.strerror
            return False
        finally:
            self.table.release(slot)

    def set_epochs(self, epochs: Epochs) -> None:
        """Forgets what the epochs clear. `save_clears` makes that survive a restart."""
        changed_scopes = {scope for scope, epoch in epochs.items() if epoch != self.manifest.epochs.get(scope)}
        self.manifest = replace(self.manifest, epochs=dict(epochs))
        self._is_cleared = cleared_by(epochs, Tier.DISK)
        if changed_scopes - {Tier.DRAM}:
            self.table.discard_all(self._is_cleared)

    async def save_clears(self) -> None:
        """Records new clears, and erases what purged tenants have left. Raises OSError if it cannot do so yet."""
        if not self._clears_saved:
            await self.sync()
        async with self._erasing:
            purged = sum_of_tenant_epochs(self.manifest.epochs)
            if purged != self.manifest.erased:
                if self._is_reopening:
                    raise OSError(f"{self.directory} is still reopening, and will erase the tenant's bytes afterwards")
                await self._erase_free_space()
                await self._io.write(self.file.sync)
                self.manifest = replace(self.manifest, erased=purged)
                await self.sync()

    async def forget(self, keys: list[bytes]) -> None:
        """Removes chunks so that they do not come back with a restart either."""
        if self._is_reopening:
            self._set_forgotten(self._forgotten.union(keys))
        batch = set(keys)
        self._being_forgotten.append(batch)
        try:
            await self._erase_chunks(keys)
        finally:
            self._being_forgotten.remove(batch)
        if not self._clears_saved:
            await self._save_manifest()
        await self._io.write(self.file.sync)

    async def sync(self) -> None:
        await self._save_manifest()
        await self._io.write(self.file.sync)

    def close(self) -> None:
        self._resources.close()

    @property
    def _clears_saved(self) -> bool:
        return self.manifest == self._saved

    def _set_forgotten(self, keys: set[bytes]) -> None:
        self._forgotten = keys
        self.manifest = replace(self.manifest, forgotten=list(keys))

    @contextmanager
    def _erasing_leftovers(self) -> Iterator[None]:
        """A drive that cannot be written to still reopens."""
        try:
            yield
        except OSError:
            self._has_leftovers = True

    def _end_reopening(self) -> None:
        self._is_reopening = False
        if not self._has_leftovers:
            self._set_forgotten(set())

    def _restore_batch(self) -> list[Slot]:
        """Returns slots for the caller to erase and release."""
        headers = self._recovery.take()
        records, is_valid = headers.parse(self.manifest.salt, self._is_cleared)
        self._sequence = max(self._sequence, int(np.max(records["sequence"], where=is_valid, initial=0)))
        return self.table.restore(headers.extents, records, is_valid, unwanted=self._forgotten)

    async def _erase_free_space(self) -> None:
        """All of it, since an evicted chunk's bytes stay in its slot until that is used again."""
        offset = PAGE_BYTES
        end = await self._io.write(self.file.size)
        # One extent at a time, or writes would meanwhile find no free slot and evict. A write under way has its extent.
        end = max([end, *(extent.end for extent in list(self.table.extents)[-1:])])
        while offset < end:
            slots, offset = self.table.take_unpublished(offset)
            await self._erase_slots(slots)
            await asyncio.sleep(0)

    async def _erase_chunks(self, keys: list[bytes]) -> None:
        """Even if the drive fails, the table forgets them all."""
        failure: OSError | None = None
        async with self._erasing:
            for first in range(0, len(keys), _KEYS_PER_ERASE):
                slots = []
                for key in keys[first : first + _KEYS_PER_ERASE]:
                    if slot := self.table.published.get(key):
                        self.table.acquire(slot)
                        self.table.discard(slot)
                        slots.append(slot)
                try:
                    await self._erase_slots(slots)
                except OSError as error:
                    failure = error
                await asyncio.sleep(0)
        if failure is not None:
            raise failure

    async def _erase_slots(self, slots: list[Slot]) -> None:
        """Erases slots that the caller has acquired, and releases them.

        It waits for the reads and writes under way, and spares a slot that such a write publishes.
        """
        try:
            while any(slot.ref_count > 1 and not self.table.is_published(slot) for slot in slots):
                await asyncio.sleep(_POLL_S)
            runs = _byte_ranges([slot for slot in slots if not self.table.is_published(slot)])
            if runs:
                await self._io.write(lambda: self._erase(runs))
        finally:
            for slot in slots:
                self.table.release(slot)

    def _erase(self, runs: list[ByteRange]) -> None:
        for run in runs:
            self.file.erase(run.start, run.end)
            self.file.reserve(run.start, run.end)

    async def _save_manifest(self) -> None:
        async with self._saving:
            changes = self.table.extents.changes
            if changes == self._saved_changes and self._clears_saved:
                return
            manifest = self.manifest
            extents = list(self.table.extents)
            await self._io.write(lambda: self._write_manifest(manifest, extents))
            self._saved = manifest
            self._saved_changes = changes
            self._reserved_changes = changes

    def _write_manifest(self, manifest: Manifest, extents: list[Extent]) -> None:
        rows = [(extent.start, extent.slot_bytes, extent.count) for extent in extents]
        disk_format.save_manifest(self.directory, replace(manifest, extents=rows))
        for extent in extents:
            if extent.added_at >= self._reserved_changes:
                self.file.reserve(extent.start, extent.end)
