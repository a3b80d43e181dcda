"""Where chunks lie below the arena, and the placement of a node that has no peers."""

from collections.abc import Collection
from typing import Protocol

from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.lower_tier import Source
from kvgrid_cache.policy.slots import Slot


class Placement(Protocol):
    """Where chunks lie below the arena. The one in `pool/placement.py` asks the local one below, and then the peers."""

    def locate(self, key: bytes, tried: Collection[str] = ()) -> Source | None: ...

    def touch(self, key: bytes, used_at: int) -> None: ...

    def needs_write(self, key: bytes) -> bool: ...

    async def persist(self, slot: Slot) -> bool:
        """Writes an arena slot to the disks where it belongs. The caller keeps the slot in use."""


class LocalPlacement:
    def __init__(self, dram: DramTier, disk: DiskTier) -> None:
        self.dram, self.disk = dram, disk

    def locate(self, key: bytes, tried: Collection[str] = ()) -> Source | None:
        return self.disk if key in self.disk and self.disk.name not in tried else None

    def touch(self, key: bytes, used_at: int) -> None:
        self.disk.touch(key, used_at)

    def needs_write(self, key: bytes) -> bool:
        return bool(self.disk.drives) and key not in self.disk

    async def persist(self, slot: Slot) -> bool:
        assert slot.chunk is not None
        return await self.disk.write(slot.chunk, slot.used_at, self.dram.buffer(slot))
