"""The policy that the arena and the drives share: allocation, eviction, quotas and pins within one byte budget."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import Enum, auto
from itertools import islice

import msgspec

from kvgrid_cache.policy.eviction import PINNED, Rank, rank_of
from kvgrid_cache.policy.extents import Extent, ExtentMap
from kvgrid_cache.policy.quotas import Ledger
from kvgrid_cache.types.chunk import Chunk

CHUNKS_PER_STEP = 128
"""A chore handles this many chunks one by one, in a few milliseconds, and then lets the event loop run."""
_EXTENTS_PER_ALLOCATION = 128
"""One allocation looks at no more extents than this. The next one goes on with others."""

OnChange = Callable[[bytes, bool], None]
"""A table calls it, on the caller's thread, with a key and whether the table holds that key now."""


class Slot(msgspec.Struct, eq=False, gc=False):
    """The room for one chunk, from its allocation until it is neither in use nor published.

    The next allocation at the same offset makes a new Slot. The garbage collector does not scan slots.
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
    def position(self) -> int:
        """Among its extent's slots."""
        return (self.offset - self.extent.start) // self.extent.slot_bytes

    @property
    def rank(self) -> Rank:
        assert self.chunk is not None
        return rank_of(self.used_at, self.chunk.depth) + (PINNED if self.pinned else 0)


class Chore(Enum):
    """Work that grows with the table, and is therefore done in steps."""

    SWEEP = auto()
    """Frees the slots of cleared chunks, which are already hidden."""
    PIN = auto()
    TRIM = auto()
    """Evicts what tenants hold beyond their quotas."""


class Allocator(ABC):
    """The slots of one byte budget. Whoever allocates or acquires a slot must release it. One thread calls it.

    A subclass keeps the chunks and their order of eviction. A call that begins a `Chore` does its first step, which is
    all that a small table needs. The owner of a large table does the other steps with `work`.
    """

    published: Mapping[bytes, Slot]
    """The slots that can be found by key."""

    def __init__(self, start: int, end: int, on_change: OnChange) -> None:
        self.extents = ExtentMap(start, end)
        self.capacity = max(0, end - start)
        self.used_bytes = 0
        """Of the published slots."""
        self.in_use = 0
        """How many slots have a `ref_count` above 0."""
        self.in_use_bytes = 0
        self.pinned_bytes = 0
        self.evictions = 0
        self.ledger = Ledger()
        self._on_change = on_change
        self._keys_to_pin: Collection[bytes] = ()
        self._pinned: dict[bytes, int] = {}
        """The slot size of each pinned chunk."""
        self._occupants: dict[int, Slot] = {}
        """The occupied slots that have an object, by offset."""
        self._with_room: defaultdict[int, dict[Extent, None]] = defaultdict(dict)
        """By slot size: the extents that have a free slot, as an ordered set."""
        self._empty: dict[Extent, None] = {}
        self._chores: dict[Chore, Iterator[None]] = {}

    def allocate(self, slot_bytes: int, priority: Rank | None = None, tenant: bytes | None = None) -> Slot | None:
        """Returns a slot for the caller to release, or None. With `priority`, it evicts only lower-ranked chunks."""
        if tenant is not None and not self.fit_quota(tenant, slot_bytes, priority):
            return None
        with_room = self._with_room[slot_bytes]
        if not (with_room or self._carve(slot_bytes) or self._make_room(slot_bytes, priority)):
            return None
        slot = self._take_free(next(iter(with_room)))
        self._charge(slot, tenant)
        return slot

    def acquire(self, slot: Slot) -> None:
        if not slot.ref_count:
            self._begin_use(slot)
            self._count_in_use(slot.extent, 1)
        slot.ref_count += 1

    def release(self, slot: Slot) -> None:
        assert slot.ref_count > 0
        slot.ref_count -= 1
        if not slot.ref_count:
            self._count_in_use(slot.extent, -1)
            self._end_use(slot)

    def fit_quota(self, tenant: bytes, size: int, priority: Rank | None = None) -> bool:
        """Evicts the tenant's own chunks until it may hold `size` bytes more. False if that cannot be done."""
        while not self.ledger.allows(tenant, size):
            if Chore.TRIM in self._chores and not self.ledger.allows(tenant, 0):  # it may be millions of chunks over
                return False
            if not self._evict_one_of(tenant, PINNED if priority is None else priority):
                return False
        return True

    def set_quotas(self, limits: dict[bytes, int]) -> None:
        if limits != self.ledger.limits:
            self.ledger.limits = limits
            self._begin(Chore.TRIM, self._trim())

    def pin(self, keys: Collection[bytes]) -> None:
        """Names the chunks to evict last, now or when they come. They get half of the budget, in the order given."""
        self._keys_to_pin = keys
        self._begin(Chore.PIN, self._apply_pins())

    def is_pinned(self, key: bytes) -> bool:
        return key in self._pinned and (Chore.SWEEP not in self._chores or key in self.published)

    def work(self, chore: Chore) -> bool:
        """Does one step of a chore, if it is under way. Returns whether steps are left."""
        steps = self._chores.get(chore)
        if steps is None:
            return False
        for _ in steps:
            return True
        del self._chores[chore]
        return False

    @abstractmethod
    def discard(self, slot: Slot) -> None:
        """Hides the chunk at once. Whoever has acquired the slot may go on reading it."""

    @abstractmethod
    def _begin_use(self, slot: Slot) -> None:
        """Takes a published slot out of the order of eviction."""

    @abstractmethod
    def _end_use(self, slot: Slot) -> None:
        """Puts a slot back into the order of eviction, or frees it if its chunk is gone."""

    @abstractmethod
    def _enqueue(self, slot: Slot) -> None:
        """Gives a published slot the place in the order of eviction that it should have now."""

    @abstractmethod
    def _coldest_by_size(self) -> dict[int, Slot]:
        """For each slot size, the chunk to evict next."""

    @abstractmethod
    def _coldest_of(self, tenant: bytes) -> Slot | None:
        """The chunk to evict next, of a tenant that has a quota."""

    @abstractmethod
    def _occupants_of(self, extent: Extent) -> list[Slot]:
        """The slots of an extent that are not free."""

    @abstractmethod
    def _median_rank(self, extents: list[Extent]) -> Rank | None:
        """The low median of the ranks of their chunks. None if they have none, or if a slot must stay."""

    def _begin(self, chore: Chore, steps: Iterator[None]) -> None:
        """The steps replace any that are left of the same chore."""
        self._chores[chore] = steps
        self.work(chore)

    def _trim(self) -> Iterator[None]:
        evicted = 0
        for tenant in self.ledger.limits:
            while not self.ledger.allows(tenant, 0) and self._evict_one_of(tenant, PINNED):
                evicted += 1
                if evicted % CHUNKS_PER_STEP == 0:
                    yield

    def _apply_pins(self) -> Iterator[None]:
        keys = self._keys_to_pin
        for count, key in enumerate(list(self._pinned), 1):
            if key not in keys and (slot := self.published.get(key)):
                self._set_pinned(slot, False)
            if count % CHUNKS_PER_STEP == 0:
                yield
        for count, key in enumerate(list(keys), 1):
            if key not in self._pinned and (slot := self.published.get(key)):
                self._set_pinned(slot, True)
            if count % CHUNKS_PER_STEP == 0:
                yield

    def _set_pinned(self, slot: Slot, pinned: bool) -> None:
        assert slot.chunk is not None
        size = slot.extent.slot_bytes
        if pinned == (slot.chunk.key in self._pinned):
            return
        if not pinned:
            self.pinned_bytes -= self._pinned.pop(slot.chunk.key)
        elif self.pinned_bytes + size <= self.capacity // 2:
            self._pinned[slot.chunk.key] = size
            self.pinned_bytes += size
        else:
            return
        slot.pinned = pinned
        self._enqueue(slot)

    def _charge(self, slot: Slot, tenant: bytes | None) -> None:
        if slot.tenant is None and tenant is not None:
            slot.tenant = tenant
            self.ledger.held[tenant] += slot.extent.slot_bytes

    def _count_in_use(self, extent: Extent, change: int) -> None:
        self.in_use += change
        self.in_use_bytes += change * extent.slot_bytes

    def _take_free(self, extent: Extent) -> Slot:
        offset = extent.start + extent.free.pop() * extent.slot_bytes
        self._empty.pop(extent, None)
        if not extent.free:
            del self._with_room[extent.slot_bytes][extent]
        return self._occupy(extent, offset)

    def _occupy(self, extent: Extent, offset: int) -> Slot:
        self._count_in_use(extent, 1)
        slot = Slot(extent, offset)
        self._occupants[offset] = slot
        return slot

    def _vacate(self, slot: Slot) -> None:
        self._occupants.pop(slot.offset, None)
        if slot.tenant is not None:
            self.ledger.held[slot.tenant] -= slot.extent.slot_bytes
        slot.extent.free.append(slot.position)
        self._offer(slot.extent)

    def _offer(self, extent: Extent) -> None:
        """Lets allocations find an extent that has gained free slots."""
        self._with_room[extent.slot_bytes][extent] = None
        if len(extent.free) == extent.count:
            self._empty[extent] = None

    def _carve(self, slot_bytes: int) -> Extent | None:
        extent = self.extents.carve(slot_bytes)
        if extent is not None:
            self._offer(extent)
        return extent

    def _release_extent(self, extent: Extent) -> None:
        del self._with_room[extent.slot_bytes][extent]
        del self._empty[extent]
        self.extents.release(extent)

    def _evict(self, slot: Slot) -> None:
        self.evictions += 1
        self.discard(slot)

    def _evict_one_of(self, tenant: bytes, rank_limit: Rank) -> bool:
        slot = self._coldest_of(tenant)
        if slot is None or slot.rank >= rank_limit:
            return False
        self._evict(slot)
        return True

    def _make_room(self, slot_bytes: int, priority: Rank | None) -> bool:
        """Frees a slot of this size, by evicting one chunk or by taking a colder extent from another size."""
        if self._empty:
            for extent in list(islice(self._empty, _EXTENTS_PER_ALLOCATION)):
                self._release_extent(extent)
            if self._carve(slot_bytes):
                return True
        coldest_by_size = self._coldest_by_size()
        victim = coldest_by_size.pop(slot_bytes, None)
        if victim is not None and priority is not None and victim.rank >= priority:
            victim = None
        rank_limit = priority if victim is None else victim.rank
        candidates = [slot.extent for slot in coldest_by_size.values() if rank_limit is None or slot.rank < rank_limit]
        if candidates and victim is None:
            # A slot in use in the coldest extent must not lock this slot size out of the whole budget.
            others = self.extents.in_turn(_EXTENTS_PER_ALLOCATION)
            candidates += [extent for extent in others if extent.slot_bytes != slot_bytes]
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
        median_rank = self._median_rank(extents)
        if median_rank is None or (rank_limit is not None and median_rank >= rank_limit):
            return False
        for neighbour in extents:
            for slot in self._occupants_of(neighbour):
                self._evict(slot)
            self._release_extent(neighbour)
        return self._carve(slot_bytes) is not None
