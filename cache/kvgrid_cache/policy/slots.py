"""The slot table of the arena and of the planner's simulated tiers. It has an object for each chunk, and is quick."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from statistics import median_low
from typing import NamedTuple

from kvgrid_cache.policy.allocator import CHUNKS_PER_STEP, Allocator, Chore, OnChange, Slot
from kvgrid_cache.policy.eviction import EvictionQueue, Rank
from kvgrid_cache.policy.extents import Extent
from kvgrid_cache.types.chunk import Chunk

__all__ = ["OnChange", "Slot", "SlotTable"]


class _Clear(NamedTuple):
    """A call of `discard_all` whose chunks are not all swept yet."""

    matches: Callable[[Chunk], bool]
    published_since: set[bytes]


class _WithoutCleared(Mapping[bytes, Slot]):
    """A table's slots while a sweep is under way. Its length still counts the cleared chunks."""

    def __init__(self, slots: dict[bytes, Slot], clears: list[_Clear]) -> None:
        self._slots = slots
        self._clears = clears

    def __getitem__(self, key: bytes) -> Slot:
        slot = self._slots[key]
        assert slot.chunk is not None
        for clear in self._clears:
            if key not in clear.published_since and clear.matches(slot.chunk):
                raise KeyError(key)
        return slot

    def __iter__(self) -> Iterator[bytes]:
        return (key for key in list(self._slots) if key in self)

    def __len__(self) -> int:
        return len(self._slots)


class SlotTable(Allocator):
    """Keeps the chunks in a dict. `published` is that dict, or a view of it during a sweep, so do not keep it."""

    def __init__(self, start: int, end: int, on_change: OnChange) -> None:
        super().__init__(start, end, on_change)
        self._slots: dict[bytes, Slot] = {}
        self.published = self._slots
        self._clears: list[_Clear] = []
        self._evictable: defaultdict[int, EvictionQueue[bytes]] = defaultdict(EvictionQueue)
        """By slot size."""
        self._evictable_of: dict[bytes, EvictionQueue[bytes]] = {}
        """By tenant, only for those that have a quota."""
        self._tenant_queues_are_whole = True

    def publish(self, slot: Slot, chunk: Chunk, used_at: int) -> bool:
        """Makes an acquired slot findable by key, unless another already holds that key."""
        slot.chunk = chunk
        slot.used_at = used_at
        if self._clears:
            self._spare_from_sweep(chunk.key)
        if self._slots.setdefault(chunk.key, slot) is not slot:
            self.touch(chunk.key, used_at)
            return False
        self.used_bytes += slot.extent.slot_bytes
        self._charge(slot, chunk.tenant)
        if chunk.key in self._keys_to_pin:
            self._set_pinned(slot, True)
        self._on_change(chunk.key, True)
        return True

    def is_published(self, slot: Slot) -> bool:
        return slot.chunk is not None and self.published.get(slot.chunk.key) is slot

    def touch(self, key: bytes, used_at: int) -> Slot | None:
        slot = self.published.get(key)
        if slot is not None and used_at > slot.used_at:
            slot.used_at = used_at
            self._enqueue(slot)
        return slot

    def discard(self, slot: Slot) -> None:
        if slot.chunk is None or not self._holds(slot):
            return
        if slot.pinned:
            self._set_pinned(slot, False)
        del self._slots[slot.chunk.key]
        self.used_bytes -= slot.extent.slot_bytes
        self._dequeue(slot)
        self._on_change(slot.chunk.key, False)
        if not slot.ref_count:
            self._vacate(slot)

    def discard_all(self, matches: Callable[[Chunk], bool] = lambda _: True) -> None:
        """Hides at once the chunks that it holds now and that match. `Chore.SWEEP` frees their slots."""
        self._clears.append(_Clear(matches, set()))
        self.published = _WithoutCleared(self._slots, self._clears)
        self._begin(Chore.SWEEP, self._sweep())

    def _holds(self, slot: Slot) -> bool:
        """Whether the slot is published, or is cleared and not yet swept."""
        return slot.chunk is not None and self._slots.get(slot.chunk.key) is slot

    def _sweep(self) -> Iterator[None]:
        for count, key in enumerate(list(self._slots), 1):
            self._discard_if_cleared(key)
            if count % CHUNKS_PER_STEP == 0:
                yield
        self._clears = []
        self.published = self._slots

    def _discard_if_cleared(self, key: bytes) -> None:
        if key in self._slots and key not in self.published:
            self.discard(self._slots[key])

    def _spare_from_sweep(self, key: bytes) -> None:
        self._discard_if_cleared(key)
        for clear in self._clears:
            clear.published_since.add(key)

    def _trim(self) -> Iterator[None]:
        self._tenant_queues_are_whole = False
        self._evictable_of = {tenant: EvictionQueue() for tenant in self.ledger.limits}
        for count, slot in enumerate(list(self._slots.values()), 1):
            if self._holds(slot):
                self._enqueue(slot)
            if count % CHUNKS_PER_STEP == 0:
                yield
        self._tenant_queues_are_whole = True
        yield from super()._trim()

    def _begin_use(self, slot: Slot) -> None:
        assert self._holds(slot), "the slot's place may have been reused"
        self._dequeue(slot)

    def _end_use(self, slot: Slot) -> None:
        if self._holds(slot):
            self._enqueue(slot)
        else:
            self._vacate(slot)

    def _enqueue(self, slot: Slot) -> None:
        if not slot.ref_count and slot.chunk is not None:
            rank = slot.rank
            self._evictable[slot.extent.slot_bytes].put(slot.chunk.key, rank)
            if tenant_queue := self._evictable_of.get(slot.chunk.tenant):
                tenant_queue.put(slot.chunk.key, rank)

    def _dequeue(self, slot: Slot) -> None:
        assert slot.chunk is not None
        self._evictable[slot.extent.slot_bytes].remove(slot.chunk.key)
        if tenant_queue := self._evictable_of.get(slot.chunk.tenant):
            tenant_queue.remove(slot.chunk.key)

    def _coldest_by_size(self) -> dict[int, Slot]:
        coldest = {}
        for size, queue in self._evictable.items():
            if key := queue.lowest():
                coldest[size] = self._slots[key]
        return coldest

    def _coldest_of(self, tenant: bytes) -> Slot | None:
        key = self._evictable_of[tenant].lowest() if self._tenant_queues_are_whole else None
        return None if key is None else self._slots[key]

    def _occupants_of(self, extent: Extent) -> list[Slot]:
        return [self._occupants[offset] for offset in extent.offsets if offset in self._occupants]

    def _median_rank(self, extents: list[Extent]) -> Rank | None:
        slots = [slot for extent in extents for slot in self._occupants_of(extent)]
        if not slots or any(slot.ref_count or slot.pinned for slot in slots):
            return None
        return median_low(slot.rank for slot in slots)
