"""A node's drives as one tier, striped by key."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvgrid_cache.disk.drive import Drive, Pause
from kvgrid_cache.disk.format import payload_checksum, slot_bytes_for
from kvgrid_cache.disk.passes import promote_ancestors
from kvgrid_cache.disk.simulated_speed import SimulatedSpeed
from kvgrid_cache.disk.table import OnChanges
from kvgrid_cache.disk.write_budget import WriteBudget
from kvgrid_cache.policy.lower_tier import Locator, Source, VerifiedChunk
from kvgrid_cache.policy.slots import OnChange, Slot
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.keys import KEY_BYTES, split_keys
from kvgrid_cache.types.rates import Meter, Totals

_STRIPE_KEY_BYTES = 4
"""This many of a key's first bytes choose its drive."""
_MAX_SLOTS_TO_WAIT_FOR = 10_000
"""Drives with no more slots than this reopen before they serve, which takes under a second."""


class DiskLocation(NamedTuple):
    """Where a chunk lies on this node's drives."""

    drive: Drive
    slot: Slot


class DiskTier:
    """The `LowerTier` of a node's own drives, and its one `Source`. It has no drives if its budget is 0."""

    name = Tier.DISK.value
    tier = Tier.DISK

    def __init__(
        self,
        directories: Sequence[Path],
        budget: int,
        threads: int,
        on_change: OnChange,
        daily_writes: int | None = None,
        simulated_read_rate: int | None = None,
        on_changes: OnChanges | None = None,
    ) -> None:
        """Blocks while it opens the files. Unless the drives are small, `reopen` then finds their chunks.

        Reopening and clears tell `on_changes` of many keys at once. Without it, they tell `on_change` of each.
        """
        self._on_change = on_change
        self._on_changes = on_changes or self._note_each
        self._drives_with_strays: dict[Drive, None] = {}
        """They hold chunks that now stripe to another drive, because the list of directories has changed."""
        self.reopened = asyncio.Event()
        self.meter = Meter()
        self.written = Totals()
        self.write_budget = WriteBudget(daily_writes)
        self._simulated_speed = SimulatedSpeed(simulated_read_rate) if simulated_read_rate else None
        self.drives: list[Drive] = []
        if not budget:
            directories = []
        with ExitStack() as opened:
            for number, directory in enumerate(directories):
                on_one = partial(self._note_one, number)
                drive = Drive(directory, budget // len(directories), threads, on_one, partial(self._note_many, number))
                opened.callback(drive.close)
                self.drives.append(drive)
                drive.table.begin_reopening()
            if self.unread_slots <= _MAX_SLOTS_TO_WAIT_FOR:
                self._reopen_now()
            self._opened = opened.pop_all()
        self.capacity = sum(drive.table.capacity for drive in self.drives)

    def __iter__(self) -> Iterator[bytes]:
        return (key for drive in self.drives for key in drive.table.published)

    def __contains__(self, key: bytes) -> bool:
        return self._drive_with(key) is not None

    @property
    def unread_slots(self) -> int:
        return sum(drive.unread_slots for drive in self.drives)

    async def reopen(self, pause: Pause) -> None:
        """Finds the chunks of earlier runs while the tier serves. Until it has found a chunk, that is a miss."""
        if self.reopened.is_set():
            return
        turn = asyncio.Lock()

        async def pause_in_turn() -> None:  # or the steps of all drives could fall into one round of the event loop
            async with turn:
                await pause()

        await asyncio.gather(*(drive.reopen(pause_in_turn) for drive in self.drives))
        for _ in promote_ancestors([drive.table for drive in self.drives]):
            await pause()
        self._end_reopening()

    def key_batches(self) -> Iterator[bytes]:
        """The keys, concatenated, a few thousand at a time. The tier may change between two batches."""
        return (keys for drive in self.drives for keys in drive.table.key_batches())

    def find(self, key: bytes) -> DiskLocation | None:
        drive = self._drive_with(key)
        return DiskLocation(drive, drive.table.published[key]) if drive else None

    async def lookup(self, keys: Iterable[bytes]) -> Locator:
        return self.locate

    def locate(self, key: bytes, tried: Collection[str]) -> Source | None:
        return self if self._drive_with(key) and self.name not in tried else None

    async def read(self, key: bytes, size: int, buffer: memoryview) -> VerifiedChunk | None:
        drive = self._drive_with(key)
        if drive is None:
            return None
        if self._simulated_speed:
            return await self._simulated_speed.read(size, partial(drive.read, key, buffer))
        return await drive.read(key, buffer)

    def touch(self, key: bytes, used_at: int) -> bool:
        """Returns whether a drive holds `key`."""
        for drive in self._drives_to_ask(key):  # noqa: SIM110, since a generator would slow every hit
            if drive.table.touch(key, used_at):
                return True
        return False

    def needs_write(self, key: bytes) -> bool:
        return bool(self.drives) and key not in self

    async def persist(self, slot: Slot, buffer: memoryview) -> bool:
        chunk = slot.chunk
        assert chunk is not None

        def checksum_once() -> int:
            if slot.checksum is None:
                slot.checksum = payload_checksum(buffer[: chunk.size])
            return slot.checksum

        return await self._write(chunk, slot.used_at, buffer, checksum_once)

    async def write(self, chunk: Chunk, used_at: int, buffer: memoryview, checksum: int | None = None) -> bool:
        """False if the write budget or the drive refused the chunk. Pass the payload's `checksum` if it is known."""

        def checksum_of() -> int:
            return payload_checksum(buffer[: chunk.size]) if checksum is None else checksum

        return await self._write(chunk, used_at, buffer, checksum_of)

    def admit_write(self, chunk: Chunk) -> bool:
        return bool(self.drives) and self.write_budget.admit(slot_bytes_for(chunk))

    def set_quotas(self, limits: dict[bytes, int]) -> None:
        for drive in self.drives:
            drive.table.set_quotas({tenant: limit // len(self.drives) for tenant, limit in limits.items()})

    def set_epochs(self, epochs: Epochs) -> None:
        for drive in self.drives:
            drive.set_epochs(epochs)

    async def forget(self, keys: list[bytes]) -> None:
        await asyncio.gather(*(drive.forget(keys) for drive in self.drives))

    async def sync(self) -> None:
        await asyncio.gather(*(drive.sync() for drive in self.drives))

    def close(self) -> None:
        self._opened.close()

    async def _write(self, chunk: Chunk, used_at: int, buffer: memoryview, checksum_of: Callable[[], int]) -> bool:
        if self.touch(chunk.key, used_at):
            return True
        if not self.admit_write(chunk):
            return False
        drive = self._stripe_of(chunk.key)
        size = slot_bytes_for(chunk)
        self.write_budget.spend(size)
        began = time.monotonic()
        written = False
        try:
            written = await drive.write(chunk, used_at, buffer, checksum_of)
        finally:
            if not written:
                self.write_budget.spend(-size)
        if written:
            self.written.add(size, time.monotonic() - began)
        return written

    def _reopen_now(self) -> None:
        for drive in self.drives:
            drive.reopen_now()
        for _ in promote_ancestors([drive.table for drive in self.drives]):
            pass
        self._end_reopening()

    def _end_reopening(self) -> None:
        for drive in self.drives:
            drive.table.end_reopening()
        self.reopened.set()

    def _note_one(self, number: int, key: bytes, held: bool) -> None:
        if held and self._stripe_of(key) is not self.drives[number]:
            self._drives_with_strays[self.drives[number]] = None
        self._on_change(key, held)

    def _note_many(self, number: int, keys: bytes, held: bool) -> None:
        """Passes on the changes of the drive with this number, and looks for strays among the chunks that it finds."""
        stripes = np.frombuffer(keys, f">u{_STRIPE_KEY_BYTES}")[:: KEY_BYTES // _STRIPE_KEY_BYTES]
        if held and (stripes % len(self.drives) != number).any():
            self._drives_with_strays[self.drives[number]] = None
        self._on_changes(keys, held)

    def _note_each(self, keys: bytes, held: bool) -> None:
        for key in split_keys(keys):
            self._on_change(key, held)

    def _stripe_of(self, key: bytes) -> Drive:
        return self.drives[int.from_bytes(key[:_STRIPE_KEY_BYTES]) % len(self.drives)]

    def _drives_to_ask(self, key: bytes) -> list[Drive]:
        return self.drives if len(self.drives) <= 1 else [self._stripe_of(key), *self._drives_with_strays]

    def _drive_with(self, key: bytes) -> Drive | None:
        for drive in self._drives_to_ask(key):
            if drive.table.row_of(key):
                return drive
        return None
