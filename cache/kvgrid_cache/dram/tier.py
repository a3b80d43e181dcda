"""The DRAM tier: the arena and its slot table."""

from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.policy.slots import OnChange, Slot, SlotTable
from kvgrid_cache.tasks import Signal


class DramTier(SlotTable):
    def __init__(self, arena: Arena, on_change: OnChange) -> None:
        super().__init__(0, arena.ref.size, on_change)
        self.arena = arena
        self.room = Signal()
        """Fires when an allocation that failed may now succeed."""
        self.unwritten = 0
        """Slots that are pinned until a disk has them."""

    def buffer(self, slot: Slot) -> memoryview:
        return self.arena.view(slot.offset, slot.extent.slot_bytes)

    def unpin(self, slot: Slot) -> None:
        super().unpin(slot)
        if not slot.pins:
            self.room.fire()
