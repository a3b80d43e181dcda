"""Divides a byte budget into extents, each a row of equal slots."""

import bisect
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

_EXTENTS_PER_BUDGET = 64
_MAX_EXTENT_BYTES = 1 << 30
_MAX_EXTENT_SLOTS = 256
"""An extent is read, swept or evicted in one step of the event loop."""


class ByteRange(NamedTuple):
    """The bytes from `start` up to, but not including, `end`."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Extent(msgspec.Struct, eq=False, gc=False):
    """A row of `count` slots of one size."""

    start: int
    slot_bytes: int
    count: int
    added_at: int
    """The map's count of changes before this extent was added."""
    free: "array[int]" = msgspec.field(default_factory=lambda: array("H"))
    """The positions of the free slots. The last is allocated next."""

    @property
    def end(self) -> int:
        return self.start + self.slot_bytes * self.count

    @property
    def offsets(self) -> range:
        return range(self.start, self.end, self.slot_bytes)


class ExtentMap:
    """The extents of one budget, in order of offset. A drive of 30 TB has 30,000.

    Extents are cut to a whole number of slots, so one slot size wastes less than one slot of the budget.
    """

    def __init__(self, start: int, end: int) -> None:
        self._start = start
        self._end = max(start, end)
        self._extents: list[Extent] = []
        self._gap_starts = array("q", [self._start])
        self._gap_ends = array("q", [self._end])
        """There is a gap before each extent and one after the last. Most are empty."""
        self._no_gap_for = end - start + 1
        """No gap is this large, so `carve` need not search for one."""
        self._next_turn = 0
        self.changes = 0
        """How many extents were added or released. A drive saves its manifest when this has grown."""

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._extents)

    def at(self, offset: int) -> Extent | None:
        """The extent that covers `offset`."""
        index = bisect.bisect_right(self._gap_ends, offset) - 1
        if 0 <= index < len(self._extents) and offset < self._gap_starts[index + 1]:
            return self._extents[index]
        return None

    def in_turn(self, count: int) -> list[Extent]:
        """At most `count` extents. Each call goes on where the last one ended."""
        first = self._next_turn if self._next_turn < len(self._extents) else 0
        self._next_turn = first + count
        return self._extents[first : self._next_turn]

    def restore(self, start: int, slot_bytes: int, count: int) -> list[Extent]:
        """Brings back an extent of an earlier run, as much of it as the budget still holds. No slot is free yet.

        An extent with more slots than a new one would get comes back as several.
        """
        count = min(count, (self._end - start) // slot_bytes)
        return [
            self._add(start + first * slot_bytes, slot_bytes, min(count - first, _MAX_EXTENT_SLOTS))
            for first in range(0, count, _MAX_EXTENT_SLOTS)
        ]

    def carve(self, slot_bytes: int) -> Extent | None:
        """Makes a new extent in the first gap that holds a slot. None if no gap does."""
        if slot_bytes >= self._no_gap_for:
            return None
        holds_a_slot = np.subtract(self._gap_ends, self._gap_starts) >= slot_bytes
        index = int(holds_a_slot.argmax())
        if not holds_a_slot[index]:
            self._no_gap_for = slot_bytes
            return None
        gap = self._gap_without(index, index)
        target_bytes = min((self._end - self._start) // _EXTENTS_PER_BUDGET, _MAX_EXTENT_BYTES, gap.size)
        count = max(1, min(target_bytes // slot_bytes, _MAX_EXTENT_SLOTS))
        start = gap.start
        if self._has_size(index, slot_bytes) and not self._has_size(index - 1, slot_bytes):
            # Next to the extent with the same slot size, so that no small gap is stranded between the two.
            start = gap.end - count * slot_bytes
        extent = self._add(start, slot_bytes, count)
        extent.free.extend(reversed(range(count)))
        return extent

    def cover_gap(self, start: int) -> Extent:
        """Makes an extent of one slot, which is not free, from `start` towards the end of the gap that it lies in."""
        gap_end = self._gap_ends[bisect.bisect_right(self._gap_ends, start)]
        return self._add(start, min(gap_end - start, _MAX_EXTENT_BYTES), count=1)

    def release(self, extent: Extent) -> None:
        index = self._index_of(extent)
        del self._extents[index]
        del self._gap_ends[index]
        del self._gap_starts[index + 1]
        self._no_gap_for = self._end - self._start + 1
        self.changes += 1

    def neighbourhood(self, extent: Extent, slot_bytes: int) -> list[Extent]:
        """The adjacent extents, `extent` among them, whose release opens a gap for a slot. Empty if none would."""
        first = self._index_of(extent)
        stop = first + 1
        while self._gap_without(first, stop).size < slot_bytes:
            if stop < len(self._extents) and not self._has_size(stop, slot_bytes):
                stop += 1
            elif first > 0 and not self._has_size(first - 1, slot_bytes):
                first -= 1
            else:
                return []
        return self._extents[first:stop]

    def _index_of(self, extent: Extent) -> int:
        return bisect.bisect_left(self._gap_ends, extent.start)

    def _has_size(self, index: int, slot_bytes: int) -> bool:
        return 0 <= index < len(self._extents) and self._extents[index].slot_bytes == slot_bytes

    def _gap_without(self, first: int, stop: int) -> ByteRange:
        """The gap there would be without the extents `[first:stop]`."""
        return ByteRange(self._gap_starts[first], self._gap_ends[stop])

    def _add(self, start: int, slot_bytes: int, count: int) -> Extent:
        extent = Extent(start, slot_bytes, count, added_at=self.changes)
        index = self._index_of(extent)
        self._extents.insert(index, extent)
        self._gap_ends.insert(index, extent.start)
        self._gap_starts.insert(index + 1, extent.end)
        self.changes += 1
        return extent
