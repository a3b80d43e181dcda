"""The DRAM tier: the arena and its slot table."""

from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.policy.slots import OnChange, Slot, SlotTable
from kvgrid_cache.tasks import Signal


class DramTier(SlotTable):
    """The slot table of the arena, which also gives each slot's bytes and tells waiters when there is room."""

    def __init__(self, arena: Arena, on_change: OnChange) -> None:
        super().__init__(0, arena.ref.size, on_change)
        self.arena = arena
        self.room = Signal()
        """Fires when an allocation that failed may now succeed."""
        self.unwritten = 0
        """How many slots stay in use until a disk has their chunks."""

    def buffer(self, slot: Slot) -> memoryview:
        return self.arena.view(slot.offset, slot.extent.slot_bytes)

    def release(self, slot: Slot) -> None:
        super().release(slot)
        if not slot.ref_count:
            self.room.fire()
