"""The slot table of a drive, which may have ten million chunks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.disk.column import NO_ROW, RowArray
from kvgrid_cache.disk.format import Record, record_at
from kvgrid_cache.disk.kinds import Kind, Kinds
from kvgrid_cache.disk.rows import THIS_RUN, Rows
from kvgrid_cache.policy.allocator import Allocator, Chore, OnChange, Slot
from kvgrid_cache.policy.eviction import Rank
from kvgrid_cache.policy.extents import Extent
from kvgrid_cache.types.chunk import Chunk
from kvgrid_cache.types.keys import split_keys

OnChanges = Callable[[bytes, bool], None]
"""Like `OnChange`, for many keys that are concatenated."""
_SLOTS_PER_SWEEP = 1024


class _Published(Mapping[bytes, Slot]):
    """A drive's chunks by key. The Slot of one that is not in use is a copy, so acquire it at once or only read it."""

    def __init__(self, table: "DriveTable") -> None:
        self._table = table

    def __getitem__(self, key: bytes) -> Slot:
        slot = self._table.slot_in(self._table.row_of(key), key)
        if slot is None:
            raise KeyError(key)
        return slot

    def __contains__(self, key: object) -> bool:
        return isinstance(key, bytes) and self._table.row_of(key) != NO_ROW

    def __iter__(self) -> Iterator[bytes]:
        return (key for keys in self._table.key_batches() for key in split_keys(keys))

    def __len__(self) -> int:
        return self._table.chunks


class DriveTable(Allocator):
    """Does what `SlotTable` does, with a row for each chunk and an object only for each slot that is in use.

    It never evicts a pinned chunk. An extent of an earlier run has no free slot until `restore` has been given its
    records, so nothing is written over a chunk that is still to be found.
    """

    def __init__(self, start: int, end: int, on_change: OnChange, on_changes: OnChanges) -> None:
        super().__init__(start, end, on_change)
        self.published = _Published(self)
        self.rows = Rows()
        self.chunks = 0
        self._on_changes = on_changes
        self._kinds = Kinds(self.rows)
        self._rows_in: dict[Extent, RowArray] = {}
        """The row of each of an extent's slots, or NO_ROW. An extent that is still to be read has no entry."""
        self._may_evict = True

    def row_of(self, key: bytes) -> int:
        """The row of a published chunk, or NO_ROW."""
        row = self.rows.index.find(key)
        if row and self._kinds.cleared and self._kinds.of_row(row).cleared:
            return NO_ROW
        return row

    def slot_in(self, row: int, key: bytes | None = None) -> Slot | None:
        """None unless the row holds a published chunk. Passing its `key` saves a copy of that."""
        rows = self.rows
        kind = self._kinds.by_number.get(rows.kind.cells[row])
        if kind is None or kind.cleared:
            return None
        offset = rows.offset.cells[row]
        if slot := self._occupants.get(offset):
            return slot
        key = key or rows.key_of(row)
        like = kind.example
        chunk = Chunk(key, rows.parent_of(row), rows.depth.cells[row], like.size, like.tenant, like.model, like.epoch)
        return Slot(
            self._extent_of(row),
            offset,
            ref_count=0,
            chunk=chunk,
            used_at=rows.used_at.cells[row],
            checksum=rows.checksum.cells[row],
            tenant=like.tenant,
            pinned=key in self._pinned,
        )

    def key_batches(self) -> Iterator[bytes]:
        """The published keys, concatenated, a few thousand at a time. The table may change between two batches."""
        for rows in self.rows.slices():
            yield self.rows.key.array[rows[~self._are_cleared(rows)]].tobytes()

    def publish(self, slot: Slot, chunk: Chunk, used_at: int, sequence: int = THIS_RUN) -> bool:
        """Makes an acquired slot, with its checksum, findable by key, unless another already holds that key."""
        slot.chunk = chunk
        slot.used_at = used_at
        if self.touch(chunk.key, used_at):
            return False
        if self._kinds.cleared and (cleared_row := self.rows.index.find(chunk.key)):
            self._sweep_extents([self._extent_of(cleared_row)])
        kind = self._kinds.join(chunk, slot.extent.slot_bytes)
        record = Record(chunk, sequence, used_at, slot.checksum or 0)
        self._rows_in[slot.extent][slot.position] = self.rows.add(record, slot.offset, kind.number)
        self._count_published(kind, 1)
        self._charge(slot, chunk.tenant)
        if chunk.key in self._keys_to_pin:
            self._set_pinned(slot, True)
        self._on_change(chunk.key, True)
        return True

    def is_published(self, slot: Slot) -> bool:
        return self._row_in(slot) != NO_ROW

    def touch(self, key: bytes, used_at: int) -> bool:
        """Returns whether the table holds `key`."""
        row = self.row_of(key)
        if row:
            self._touch_row(row, used_at)
        return row != NO_ROW

    def touch_many(self, keys: NDArray[np.void], used_at: NDArray[np.uint64]) -> None:
        rows = self.rows.index.find_many(keys)
        is_newer = (rows != NO_ROW) & (used_at > self.rows.used_at.array[rows]) & ~self._are_cleared(rows)
        for row, when in zip(rows[is_newer].tolist(), used_at[is_newer].tolist(), strict=True):
            self._touch_row(row, when)

    def discard(self, slot: Slot) -> None:
        row = self._row_in(slot)
        if slot.chunk is None or not row:
            return
        self._set_pinned(slot, False)
        kind = self._kinds.of_row(row)
        self._kinds.set_evictable(row, False)
        self._count_published(kind, -1)
        self._kinds.leave(kind)
        self.rows.remove(row)
        self._rows_in[slot.extent][slot.position] = NO_ROW
        self._on_change(slot.chunk.key, False)
        if slot.offset not in self._occupants:
            self._vacate(slot)

    def discard_all(self, matches: Callable[[Chunk], bool] = lambda _: True) -> None:
        """Hides chunks at once, and `Chore.SWEEP` frees their slots. `matches` is asked once for each `Kind`."""
        for slot in list(self._occupants.values()):
            if slot.chunk is not None and matches(slot.chunk):
                self.discard(slot)
        kinds = self._kinds.clear(matches)
        for kind in kinds:
            self._count_published(kind, -kind.count)
            self.ledger.held[kind.example.tenant] -= kind.count * kind.slot_bytes
        if kinds:
            self._begin(Chore.SWEEP, self._sweep())

    def take_unpublished(self, offset: int) -> tuple[list[Slot], int]:
        """Acquires the slots that hold no published chunk in the extent at `offset`, and says where that extent ends.

        In a gap it makes an extent for the purpose, so that no write lands there meanwhile.
        """
        extent = self.extents.at(offset)
        if extent is None:
            extent = self.extents.cover_gap(offset)
            self._rows_in[extent] = np.zeros(1, np.uint32)
            return [self._occupy(extent, offset)], extent.end
        self._sweep_extents([extent])
        in_use = [self._occupants[start] for start in extent.offsets if start in self._occupants]
        hidden = [slot for slot in in_use if not self.is_published(slot)]
        for slot in hidden:
            self.acquire(slot)
        free = [self._take_free(extent) for _ in range(len(extent.free))]
        return hidden + free, extent.end

    def begin_reopening(self) -> None:
        """Until `end_reopening` it evicts nothing, since the heads of long-lived prefixes look coldest."""
        self._may_evict = False

    def end_reopening(self) -> None:
        self.rows.sequence.zero()
        self._may_evict = True
        self._begin(Chore.TRIM, self._trim())

    def restore(
        self, extents: list[Extent], records: NDArray[Any], is_valid: NDArray[np.bool_], unwanted: Set[bytes]
    ) -> list[Slot]:
        """Publishes the chunks of extents from an earlier run, and frees the other slots.

        `records` has the type RECORD_ARRAY, and an entry for each slot. Returns slots for the caller to erase and
        release: those with an `unwanted` key, and those whose chunk has a newer copy.
        """
        counts = [extent.count for extent in extents]
        offsets = np.concatenate([np.arange(extent.start, extent.end, extent.slot_bytes) for extent in extents])
        slot_bytes = np.repeat([extent.slot_bytes for extent in extents], counts)
        is_plain = is_valid.copy()
        is_plain[is_valid] = self._are_plain(records["key"][is_valid], unwanted)
        rows = np.zeros(len(records), np.uint32)
        rows[is_plain] = self._publish_many(records[is_plain], offsets[is_plain], slot_bytes[is_plain])

        first = 0
        for extent in extents:
            own = slice(first, first + extent.count)
            self._rows_in[extent] = rows[own].copy()
            self._free_many(extent, np.flatnonzero(~is_valid[own]))
            first = own.stop

        to_erase = []
        for position in np.flatnonzero(is_valid & ~is_plain).tolist():
            to_erase += self._restore_one(record_at(records, position), int(offsets[position]), unwanted)
        return to_erase

    def _are_plain(self, keys: NDArray[np.void], unwanted: Set[bytes]) -> NDArray[np.bool_]:
        """Tells which keys are neither pinned nor unwanted, and have no other copy."""
        listed: list[bytes] = keys.tolist()
        copies = Counter(listed)
        to_pin = self._keys_to_pin
        is_plain = [copies[key] == 1 and key not in unwanted and key not in to_pin for key in listed]
        has_no_row = self.rows.index.find_many(keys) == NO_ROW
        return np.where(has_no_row, is_plain, False).astype(bool)

    def _publish_many(self, records: NDArray[Any], offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> RowArray:
        traits: list[bytes] = records["traits"].tolist()
        positions = {own: position for position, own in enumerate(traits)}
        kinds: dict[bytes, Kind] = {}
        for own, count in Counter(traits).items():
            kind = self._kinds.join(record_at(records, positions[own]).chunk, int(sizes[positions[own]]), count)
            self._count_published(kind, count)
            self.ledger.held[kind.example.tenant] += count * kind.slot_bytes
            kinds[own] = kind
        rows = self.rows.add_many(records, offsets, [kinds[own].number for own in traits])
        for row, own in zip(rows.tolist(), traits, strict=True):
            kinds[own].heap.push(row)
        for kind in kinds.values():
            self._kinds.rerank(kind)
        self._on_changes(records["key"].tobytes(), True)
        return rows

    def _restore_one(self, record: Record, offset: int, unwanted: Set[bytes]) -> list[Slot]:
        extent = self.extents.at(offset)
        assert extent is not None
        slot = self._occupy(extent, offset)
        slot.checksum = record.checksum
        if record.chunk.key in unwanted:
            return [slot]
        used_at = record.used_at
        replaced = []
        # Prefer the newest copy: a chunk is rewritten when its older copy was corrupt.
        row = self.row_of(record.chunk.key)
        if THIS_RUN < self.rows.sequence.cells[row] < record.sequence and (older := self.slot_in(row)):
            self.acquire(older)
            self.discard(older)
            used_at = max(used_at, older.used_at)
            replaced.append(older)
        if not self.publish(slot, record.chunk, used_at, record.sequence):
            return [slot]
        self.release(slot)
        return replaced

    def _sweep(self) -> Iterator[None]:
        batch: list[Extent] = []
        slots = 0
        for extent in list(self._rows_in):
            batch.append(extent)
            slots += extent.count
            if slots >= _SLOTS_PER_SWEEP:
                self._sweep_extents(batch)
                if not self._kinds.cleared:
                    return
                batch = []
                slots = 0
                yield
        self._sweep_extents(batch)

    def _sweep_extents(self, extents: list[Extent]) -> None:
        """Frees the slots of the cleared chunks in these extents. None of those is in use."""
        if not self._kinds.cleared:
            return
        extents = [extent for extent in extents if extent in self._rows_in]  # the others were released meanwhile
        rows = self._rows_of(extents)
        is_cleared = self._are_cleared(rows)
        swept = rows[is_cleared]
        if not swept.size:
            return
        first = 0
        for extent in extents:
            positions = np.flatnonzero(is_cleared[first : first + extent.count])
            self._rows_in[extent][positions] = NO_ROW
            self._free_many(extent, positions)
            first += extent.count
        for number, count in Counter(self.rows.kind.array[swept].tolist()).items():
            self._kinds.leave(self._kinds.by_number[number], count)
        keys = self.rows.key.array[swept]
        if self._pinned:
            self.pinned_bytes -= sum(self._pinned.pop(key, 0) for key in keys.tolist())
        self.rows.remove_many(swept)
        self._on_changes(keys.tobytes(), False)

    def _free_many(self, extent: Extent, positions: NDArray[np.intp]) -> None:
        if positions.size:
            extent.free.frombytes(positions[::-1].astype(np.uint16).tobytes())
            self._offer(extent)

    def _are_cleared(self, rows: RowArray) -> NDArray[np.bool_]:
        return np.isin(self.rows.kind.array[rows], list(self._kinds.cleared))

    def _rows_of(self, extents: list[Extent]) -> RowArray:
        """One entry for each slot."""
        return np.concatenate([self._rows_in[extent] for extent in extents] or [np.zeros(0, np.uint32)])

    def _extent_of(self, row: int) -> Extent:
        extent = self.extents.at(self.rows.offset.cells[row])
        assert extent is not None
        return extent

    def _row_in(self, slot: Slot) -> int:
        """The row of the slot's chunk, if that is published and lies in this slot. Otherwise NO_ROW."""
        row = self.row_of(slot.chunk.key) if slot.chunk else NO_ROW
        return row if self.rows.offset.cells[row] == slot.offset else NO_ROW

    def _touch_row(self, row: int, used_at: int) -> None:
        if used_at > self.rows.used_at.cells[row]:
            self.rows.used_at.cells[row] = used_at
            self._kinds.note_use(row)
            if slot := self._occupants.get(self.rows.offset.cells[row]):
                slot.used_at = used_at

    def _count_published(self, kind: Kind, change: int) -> None:
        self.chunks += change
        self.used_bytes += change * kind.slot_bytes

    def _begin_use(self, slot: Slot) -> None:
        row = self._row_in(slot)
        assert row and slot.offset not in self._occupants, "the slot is a copy that is out of date"
        self._occupants[slot.offset] = slot
        self._kinds.set_evictable(row, False)

    def _end_use(self, slot: Slot) -> None:
        if row := self._row_in(slot):
            del self._occupants[slot.offset]
            self._kinds.set_evictable(row, not slot.pinned)
        else:
            self._vacate(slot)

    def _enqueue(self, slot: Slot) -> None:
        self._kinds.set_evictable(self._row_in(slot), not slot.pinned and slot.offset not in self._occupants)

    def _carve(self, slot_bytes: int) -> Extent | None:
        extent = super()._carve(slot_bytes)
        if extent is not None:
            self._rows_in[extent] = np.zeros(extent.count, np.uint32)
        return extent

    def _release_extent(self, extent: Extent) -> None:
        super()._release_extent(extent)
        del self._rows_in[extent]

    def _make_room(self, slot_bytes: int, priority: Rank | None) -> bool:
        self.work(Chore.SWEEP)
        return bool(self._with_room[slot_bytes]) or super()._make_room(slot_bytes, priority)

    def _coldest_by_size(self) -> dict[int, Slot]:
        if not self._may_evict:
            return {}
        return {size: slot for size, row in self._kinds.coldest_by_size().items() if (slot := self.slot_in(row))}

    def _coldest_of(self, tenant: bytes) -> Slot | None:
        return self.slot_in(self._kinds.coldest_of(tenant)) if self._may_evict else None

    def _occupants_of(self, extent: Extent) -> list[Slot]:
        return [slot for row in self._rows_in[extent].tolist() if (slot := self.slot_in(row))]

    def _median_rank(self, extents: list[Extent]) -> Rank | None:
        if not all(extent in self._rows_in for extent in extents):
            return None
        self._sweep_extents(extents)
        rows = self._rows_of(extents)
        rows = rows[self.rows.heap_position.array[rows] != 0]
        occupied = sum(extent.count - len(extent.free) for extent in extents)
        if not rows.size or rows.size != occupied:
            return None
        return self.rows.rank_of(int(self.rows.by_rank(rows)[(rows.size - 1) // 2]))
