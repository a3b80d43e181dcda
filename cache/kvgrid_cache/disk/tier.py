"""A node's drives as one tier, striped by key."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from kvgrid_cache.disk.drive import Drive
from kvgrid_cache.disk.recovery import promote_ancestors
from kvgrid_cache.disk.simulated_speed import SimulatedSpeed
from kvgrid_cache.disk.write_budget import WriteBudget
from kvgrid_cache.policy.slots import OnChange, Slot
from kvgrid_cache.types.chunk import PAGE_BYTES, Chunk, Tier, page_aligned
from kvgrid_cache.types.rates import Meter, Totals


def _slot_bytes(chunk: Chunk) -> int:
    return PAGE_BYTES + page_aligned(chunk.size)


class DiskTier:
    name = "disk"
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
        self.meter, self.written, self.write_budget = Meter(), Totals(), WriteBudget(daily_writes)
        self._simulated = SimulatedSpeed(simulated_read_rate) if simulated_read_rate else None
        self.drives: list[Drive] = []
        with ExitStack() as opened:
            for directory in directories if budget else ():
                self.drives.append(Drive(directory, budget // len(directories), threads, on_change))
                opened.callback(self.drives[-1].close)
            self._opened = opened.pop_all()
        self.capacity = sum(drive.table.capacity for drive in self.drives)
        promote_ancestors([drive.table for drive in self.drives])

    def __iter__(self) -> Iterator[bytes]:
        return (key for drive in self.drives for key in drive.table.published)

    def __contains__(self, key: bytes) -> bool:
        return self.find(key) is not None

    def find(self, key: bytes) -> tuple[Drive, Slot] | None:
        # Every drive is asked, so chunks survive a change to the list of directories.
        for drive in self.drives:
            if slot := drive.table.published.get(key):
                return drive, slot
        return None

    def touch(self, key: bytes, used_at: int) -> bool:
        found = self.find(key)
        return bool(found and found[0].table.touch(key, used_at))

    async def read(self, key: bytes, size: int, buffer: memoryview) -> tuple[Chunk, int] | None:
        found = self.find(key)
        if found is None:
            return None
        read = partial(found[0].read, key, buffer)
        return await (self._simulated.read(size, read) if self._simulated else read())

    async def write(self, chunk: Chunk, used_at: int, buffer: memoryview) -> bool:
        if self.touch(chunk.key, used_at):
            return True
        if not self.admit_write(chunk):
            return False
        size, written = _slot_bytes(chunk), False
        self.write_budget.spend(size)
        try:
            drive, began = self.drives[int.from_bytes(chunk.key[:4]) % len(self.drives)], time.monotonic()
            written = await drive.write(chunk, used_at, buffer)
        finally:
            self.write_budget.spend(0 if written else -size)
        if written:
            self.written.add(size, time.monotonic() - began)
        return written

    def admit_write(self, chunk: Chunk) -> bool:
        return bool(self.drives) and self.write_budget.admit(_slot_bytes(chunk))

    def set_quotas(self, limits: dict[bytes, int]) -> None:
        for drive in self.drives:
            drive.table.set_quotas({tenant: limit // len(self.drives) for tenant, limit in limits.items()})

    async def sync(self) -> None:
        await asyncio.gather(*(drive.sync() for drive in self.drives))

    def close(self) -> None:
        self._opened.close()
