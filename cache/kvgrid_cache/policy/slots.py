"""Allocation, reference counts and eviction within one byte budget. The arena and every drive each have one table."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from statistics import median_low

from kvgrid_cache.policy.eviction import PINNED, EvictionQueue, Rank, rank_of
from kvgrid_cache.policy.extents import Extent, ExtentMap
from kvgrid_cache.policy.quotas import Ledger
from kvgrid_cache.types.chunk import Chunk

OnChange = Callable[[bytes, bool], None]
"""A table calls it, on the caller's thread, with a key and whether the table holds that key now."""


@dataclass(slots=True, eq=False)
class Slot:
    """The room for one chunk, from its allocation until it is neither in use nor published.

    The next allocation at the same offset makes a new Slot.
    """

    extent: Extent
    offset: int
    ref_count: int = 1
    """How many readers and writers use the slot. It is not evicted while it is in use."""
    chunk: Chunk | None = None
    used_at: int = 0
    checksum: int | None = None
    tenant: bytes | None = None
    """Whose quota the slot counts against."""
    pinned: bool = False
    """Part of a prefix that an operator has pinned."""

    @property
    def rank(self) -> Rank:
        assert self.chunk is not None
        return rank_of(self.used_at, self.chunk.depth) + (PINNED if self.pinned else 0)


class SlotTable:
    """The slots of one arena or drive. Whoever allocates or acquires a slot must release it. One thread calls it."""

    def __init__(self, start: int, end: int, on_change: OnChange) -> None:
        self.extents = ExtentMap(start, end)
        self.capacity = max(0, end - start)
        self.published: dict[bytes, Slot] = {}
        """The slots that can be found by key."""
        self.used_bytes = 0
        """Of the published slots."""
        self.in_use = 0
        """How many slots have a `ref_count` above 0."""
        self.in_use_bytes = 0
        self.pinned_bytes = 0
        self.evictions = 0
        self.ledger = Ledger()
        self._keys_to_pin: Collection[bytes] = ()
        self._on_change = on_change
        self._occupants: dict[int, Slot] = {}
        """By offset."""
        self._with_room: defaultdict[int, dict[Extent, None]] = defaultdict(dict)
        """By slot size: the extents that have a free slot, as an ordered set."""
        self._evictable: defaultdict[int, EvictionQueue] = defaultdict(EvictionQueue)
        """By slot size."""

    def allocate(self, slot_bytes: int, priority: Rank | None = None, tenant: bytes | None = None) -> Slot | None:
        """Returns a slot for the caller to release, or None. With `priority`, it evicts only lower-ranked chunks."""
        if tenant is not None and not self.fit_quota(tenant, slot_bytes, priority):
            return None
        with_room = self._with_room[slot_bytes]
        if not (with_room or self._carve(slot_bytes) or self._make_room(slot_bytes, priority)):
            return None
        extent = next(iter(with_room))
        slot = self._occupy(extent, extent.free.pop())
        self._charge(slot, tenant)
        return slot

    def fit_quota(self, tenant: bytes, size: int, priority: Rank | None = None) -> bool:
        """Evicts the tenant's own chunks until it may hold `size` bytes more. False if that cannot be done."""
        rank_limit = PINNED if priority is None else priority
        while not self.ledger.allows(tenant, size):
            key = self.ledger.evictable[tenant].lowest()
            if key is None or self.published[key].rank >= rank_limit:
                return False
            self._evict(self.published[key])
        return True

    def set_quotas(self, limits: dict[bytes, int]) -> None:
        if limits != self.ledger.limits:
            self.ledger.set_limits(limits)
            for slot in self.published.values():
                self._enqueue(slot)
            for tenant in limits:
                self.fit_quota(tenant, 0)

    def pin(self, keys: Collection[bytes]) -> None:
        """Names the chunks to evict last, now or when they come. They get half of the budget, in the order given."""
        for key in self._keys_to_pin:
            slot = self.published.get(key)
            if slot and key not in keys:
                self._set_pinned(slot, False)
        self._keys_to_pin = keys
        for key in keys:
            if slot := self.published.get(key):
                self._set_pinned(slot, True)

    def take_unpublished(self, extent: Extent) -> list[Slot]:
        """Acquires every slot of an extent that is free, or is in use and cannot be found by key."""
        hidden = [slot for slot in self._occupants_of(extent) if not self.is_published(slot)]
        for slot in hidden:
            self.acquire(slot)
        free = [self._occupy(extent, extent.free.pop()) for _ in range(len(extent.free))]
        return hidden + free

    def restore(self, extent: Extent, offsets: set[int]) -> dict[int, Slot]:
        """Acquires the slots at the given offsets of a restored extent, and offers the others for allocation."""
        extent.free = [offset for offset in extent.free if offset not in offsets]
        self._with_room[extent.slot_bytes][extent] = None
        return {offset: self._occupy(extent, offset) for offset in offsets}

    def publish(self, slot: Slot, chunk: Chunk, used_at: int) -> bool:
        """Makes an acquired slot findable by key, unless another already holds that key."""
        slot.chunk = chunk
        slot.used_at = used_at
        if self.published.setdefault(chunk.key, slot) is not slot:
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

    def acquire(self, slot: Slot) -> None:
        if not slot.ref_count:
            assert slot.chunk is not None and self.is_published(slot), "the slot's place may have been reused"
            self._dequeue(slot)
            self._count_in_use(slot.extent, 1)
        slot.ref_count += 1

    def release(self, slot: Slot) -> None:
        assert slot.ref_count > 0
        slot.ref_count -= 1
        if slot.ref_count:
            return
        self._count_in_use(slot.extent, -1)
        if self.is_published(slot):
            self._enqueue(slot)
        else:
            self._vacate(slot)

    def discard(self, slot: Slot) -> None:
        """Hides the chunk at once. Whoever has acquired the slot may go on reading it."""
        if slot.chunk is None or not self.is_published(slot):
            return
        self._set_pinned(slot, False)
        del self.published[slot.chunk.key]
        self.used_bytes -= slot.extent.slot_bytes
        self._dequeue(slot)
        self._on_change(slot.chunk.key, False)
        if not slot.ref_count:
            self._vacate(slot)

    def discard_all(self, matches: Callable[[Chunk], bool] = lambda _: True) -> None:
        for slot in list(self.published.values()):
            if slot.chunk is not None and matches(slot.chunk):
                self.discard(slot)

    def _enqueue(self, slot: Slot) -> None:
        """Gives a published slot its place in the order of eviction, unless it is in use."""
        if not slot.ref_count and slot.chunk is not None:
            rank = slot.rank
            self._evictable[slot.extent.slot_bytes].put(slot.chunk.key, rank)
            if tenant_queue := self.ledger.evictable.get(slot.chunk.tenant):
                tenant_queue.put(slot.chunk.key, rank)

    def _dequeue(self, slot: Slot) -> None:
        assert slot.chunk is not None
        self._evictable[slot.extent.slot_bytes].remove(slot.chunk.key)
        if tenant_queue := self.ledger.evictable.get(slot.chunk.tenant):
            tenant_queue.remove(slot.chunk.key)

    def _charge(self, slot: Slot, tenant: bytes | None) -> None:
        if slot.tenant is None and tenant is not None:
            slot.tenant = tenant
            self.ledger.held[tenant] += slot.extent.slot_bytes

    def _set_pinned(self, slot: Slot, pinned: bool) -> None:
        size = slot.extent.slot_bytes
        if pinned == slot.pinned:
            return
        if pinned and self.pinned_bytes + size > self.capacity // 2:
            return
        slot.pinned = pinned
        self.pinned_bytes += size if pinned else -size
        self._enqueue(slot)

    def _count_in_use(self, extent: Extent, change: int) -> None:
        self.in_use += change
        self.in_use_bytes += change * extent.slot_bytes

    def _occupy(self, extent: Extent, offset: int) -> Slot:
        if not extent.free:
            self._with_room[extent.slot_bytes].pop(extent, None)
        self._count_in_use(extent, 1)
        slot = Slot(extent, offset)
        self._occupants[offset] = slot
        return slot

    def _occupants_of(self, extent: Extent) -> list[Slot]:
        return [self._occupants[offset] for offset in extent.offsets if offset in self._occupants]

    def _vacate(self, slot: Slot) -> None:
        del self._occupants[slot.offset]
        if slot.tenant is not None:
            self.ledger.held[slot.tenant] -= slot.extent.slot_bytes
        slot.extent.free.append(slot.offset)
        self._with_room[slot.extent.slot_bytes][slot.extent] = None

    def _carve(self, slot_bytes: int) -> bool:
        extent = self.extents.carve(slot_bytes)
        if extent is not None:
            self._with_room[slot_bytes][extent] = None
        return extent is not None

    def _release_extent(self, extent: Extent) -> None:
        del self._with_room[extent.slot_bytes][extent]
        self.extents.release(extent)

    def _release_empty_extents(self) -> None:
        for extents in self._with_room.values():
            for extent in list(extents):
                if len(extent.free) == extent.count:
                    self._release_extent(extent)

    def _evict(self, slot: Slot) -> None:
        self.evictions += 1
        self.discard(slot)

    def _make_room(self, slot_bytes: int, priority: Rank | None) -> bool:
        """Frees a slot of this size, by evicting one chunk or by taking a colder extent from another size."""
        self._release_empty_extents()
        if self._carve(slot_bytes):
            return True
        coldest_by_size = {}
        for size, queue in self._evictable.items():
            if key := queue.lowest():
                coldest_by_size[size] = self.published[key]
        victim = coldest_by_size.pop(slot_bytes, None)
        if victim is not None and priority is not None and victim.rank >= priority:
            victim = None
        rank_limit = priority if victim is None else victim.rank
        candidates = [slot.extent for slot in coldest_by_size.values() if rank_limit is None or slot.rank < rank_limit]
        if candidates and victim is None:
            # A slot in use in the coldest extent must not lock this slot size out of the whole budget.
            candidates += [extent for extent in self.extents if extent.slot_bytes != slot_bytes]
        if any(self._reassign(extent, slot_bytes, rank_limit) for extent in candidates):
            return True
        if victim is not None:
            self._evict(victim)
        return victim is not None

    def _reassign(self, extent: Extent, slot_bytes: int, rank_limit: Rank | None) -> bool:
        """Gives `extent` to another slot size.

        Most of its chunks must rank below `rank_limit`, so that two busy models do not pass it back and forth.
        """
        extents = self.extents.neighbourhood(extent, slot_bytes)
        slots = [slot for neighbour in extents for slot in self._occupants_of(neighbour)]
        if not slots or any(slot.ref_count or slot.pinned for slot in slots):
            return False
        if rank_limit is not None and median_low(slot.rank for slot in slots) >= rank_limit:
            return False
        for slot in slots:
            self._evict(slot)
        for emptied in extents:
            self._release_extent(emptied)
        return self._carve(slot_bytes)
