"""A node's drives as one tier, striped by key."""

import asyncio
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvgrid_cache.disk.drive import Drive
from kvgrid_cache.disk.format import slot_bytes_for
from kvgrid_cache.disk.recovery import promote_ancestors
from kvgrid_cache.disk.simulated_speed import SimulatedSpeed
from kvgrid_cache.disk.write_budget import WriteBudget
from kvgrid_cache.policy.lower_tier import Locator, Source, VerifiedChunk
from kvgrid_cache.policy.slots import OnChange, Slot
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.rates import Meter, Totals

_STRIPE_KEY_BYTES = 4
"""This many of a key's first bytes choose its drive."""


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
    ) -> None:
        """Blocks while it reads every record header."""
        self.meter = Meter()
        self.written = Totals()
        self.write_budget = WriteBudget(daily_writes)
        self._simulated_speed = SimulatedSpeed(simulated_read_rate) if simulated_read_rate else None
        self.drives: list[Drive] = []
        if not budget:
            directories = []
        with ExitStack() as opened:
            for directory in directories:
                drive = Drive(directory, budget // len(directories), threads, on_change)
                opened.callback(drive.close)
                self.drives.append(drive)
            self._opened = opened.pop_all()
        self.capacity = sum(drive.table.capacity for drive in self.drives)
        promote_ancestors([drive.table for drive in self.drives])

    def __iter__(self) -> Iterator[bytes]:
        return (key for drive in self.drives for key in drive.table.published)

    def __contains__(self, key: bytes) -> bool:
        return self._drive_with(key) is not None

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
        drive = self._drive_with(key)
        if drive is None:
            return False
        drive.table.touch(key, used_at)
        return True

    def needs_write(self, key: bytes) -> bool:
        return bool(self.drives) and key not in self

    async def persist(self, slot: Slot, buffer: memoryview) -> bool:
        assert slot.chunk is not None
        return await self.write(slot.chunk, slot.used_at, buffer)

    async def write(self, chunk: Chunk, used_at: int, buffer: memoryview) -> bool:
        """False if the write budget or the drive refused the chunk."""
        if self.touch(chunk.key, used_at):
            return True
        if not self.admit_write(chunk):
            return False
        stripe = int.from_bytes(chunk.key[:_STRIPE_KEY_BYTES])
        drive = self.drives[stripe % len(self.drives)]
        size = slot_bytes_for(chunk)
        self.write_budget.spend(size)
        began = time.monotonic()
        written = False
        try:
            written = await drive.write(chunk, used_at, buffer)
        finally:
            if not written:
                self.write_budget.spend(-size)
        if written:
            self.written.add(size, time.monotonic() - began)
        return written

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

    def _drive_with(self, key: bytes) -> Drive | None:
        # Every drive is asked, so that chunks survive a change to the list of directories.
        for drive in self.drives:
            if key in drive.table.published:
                return drive
        return None
