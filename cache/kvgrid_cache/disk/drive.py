"""One cache directory."""

import asyncio
import logging
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from kvgrid_cache.disk import format as disk_format
from kvgrid_cache.disk.format import Manifest, Record, pack_record, payload_checksum
from kvgrid_cache.disk.io_queue import IoQueue
from kvgrid_cache.disk.recovery import recover
from kvgrid_cache.disk.slot_file import SlotFile, claim_directory
from kvgrid_cache.policy.eviction import rank_of
from kvgrid_cache.policy.extents import ByteRange, Extent
from kvgrid_cache.policy.lower_tier import VerifiedChunk
from kvgrid_cache.policy.slots import OnChange, Slot, SlotTable
from kvgrid_cache.types.chunk import PAGE_BYTES, Chunk, Tier
from kvgrid_cache.types.epochs import Epochs, cleared_by, sum_of_tenant_epochs
from kvgrid_cache.types.errors import CorruptChunk, SetupError

_POLL_S = 0.02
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

    Any thread may open it. After that, only the shard's event loop may call it.
    """

    def __init__(self, directory: Path, budget: int, threads: int, on_change: OnChange) -> None:
        self.directory = directory
        self.table = SlotTable(PAGE_BYTES, slot_file_limit(budget), on_change)
        self.corrupt = 0
        """How many chunks have failed their checksum."""
        self.corrupt_at = 0.0
        self.error: str | None = None
        """Why the last write failed, until one succeeds."""
        with ExitStack() as resources:
            resources.callback(os.close, claim_directory(directory))
            try:
                saved = disk_format.load_manifest(directory)
                self.file = SlotFile(directory, slot_file_limit(budget))
                resources.callback(self.file.close)
                self.manifest = saved or Manifest.fresh()
                if saved is None:
                    disk_format.save_manifest(directory, self.manifest)
            except OSError as error:
                raise SetupError(f"Cannot use {directory} as a cache directory: {error.strerror}.") from error
            self._sequence = recover(self.file, self.manifest, self.table, threads)
            self._io = IoQueue(threads)
            resources.callback(self._io.close)
            self._resources = resources.pop_all()
        self._is_cleared = cleared_by(self.manifest.epochs, Tier.DISK)
        self._saved = self.manifest
        self._saved_changes: int | None = None
        """The extents' count of changes when the manifest was last saved. None until this run has saved it."""
        self._saving = asyncio.Lock()
        self._erasing = asyncio.Lock()

    async def read(self, key: bytes, buffer: memoryview) -> VerifiedChunk | None:
        """Fills `buffer` and returns the chunk with its checksum. One that fails to verify is forgotten."""
        slot = self.table.published.get(key)
        if slot is None or slot.chunk is None or slot.extent.slot_bytes != PAGE_BYTES + len(buffer):
            return None
        chunk = slot.chunk

        def read_and_checksum() -> int | None:
            try:
                self.file.read_payload(slot.offset, buffer)
            except OSError:
                return None
            return payload_checksum(buffer[: chunk.size])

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

    async def write(self, chunk: Chunk, used_at: int, buffer: memoryview) -> bool:
        """False if the drive failed, or holds only chunks of a higher priority."""
        if self._is_cleared(chunk):
            return True
        slot = self.table.allocate(PAGE_BYTES + len(buffer), rank_of(used_at, chunk.depth), chunk.tenant)
        if slot is None:
            return False
        self._sequence += 1
        sequence = self._sequence
        salt = self.manifest.salt

        def checksum_and_write() -> int:
            record = Record(chunk, sequence, used_at, payload_checksum(buffer[: chunk.size]))
            self.file.write(slot.offset, pack_record(record, salt, slot.offset), buffer)
            return record.checksum

        try:
            if self._saved_changes != self.table.extents.changes:
                await self._save_manifest()
            slot.checksum = await self._io.write(checksum_and_write)
            self.error = None
            if not self._is_cleared(chunk):
                self.table.publish(slot, chunk, used_at)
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
        """Records new clears, and erases what purged tenants have left."""
        if not self._clears_saved:
            await self.sync()
        async with self._erasing:
            purged = sum_of_tenant_epochs(self.manifest.epochs)
            if purged != self.manifest.erased:
                await self._erase_free_space()
                await self._io.write(self.file.sync)
                self.manifest = replace(self.manifest, erased=purged)
                await self.sync()

    async def forget(self, keys: list[bytes]) -> None:
        """Removes chunks so that they do not come back with a restart either."""
        async with self._erasing:
            slots = [self.table.published[key] for key in keys if key in self.table.published]
            for slot in slots:
                self.table.acquire(slot)
                self.table.discard(slot)
            await self._erase_slots(slots)
        await self._io.write(self.file.sync)

    async def sync(self) -> None:
        await self._save_manifest()
        await self._io.write(self.file.sync)

    def close(self) -> None:
        self._resources.close()

    @property
    def _clears_saved(self) -> bool:
        return self.manifest.epochs == self._saved.epochs and self.manifest.erased == self._saved.erased

    async def _erase_free_space(self) -> None:
        """All of it, since an evicted chunk's bytes stay in its slot until that is used again."""
        done: set[Extent] = set()
        while due := [extent for extent in self.table.extents if extent not in done]:
            for extent in due:  # one at a time, or writes would meanwhile find no free slot and evict
                done.add(extent)
                if extent in self.table.extents:
                    await self._erase_slots(self.table.take_unpublished(extent))
                await asyncio.sleep(0)
        for gap in self.table.extents.gaps():  # on this thread, or one could be given to a new extent meanwhile
            self.file.erase(gap.start, gap.end)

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
            with suppress(OSError):
                self.file.reserve(run.start, run.end)

    async def _save_manifest(self) -> None:
        async with self._saving:
            changes = self.table.extents.changes
            if changes == self._saved_changes and self._clears_saved:
                return
            rows = {(extent.start, extent.slot_bytes, extent.count): extent for extent in self.table.extents}
            added = [rows[row] for row in rows.keys() - set(self._saved.extents)]
            manifest = replace(self.manifest, extents=list(rows))
            await self._io.write(lambda: self._write_manifest(manifest, added))
            self._saved = manifest
            self._saved_changes = changes

    def _write_manifest(self, manifest: Manifest, added: list[Extent]) -> None:
        disk_format.save_manifest(self.directory, manifest)
        for extent in added:
            self.file.reserve(extent.start, extent.end)
