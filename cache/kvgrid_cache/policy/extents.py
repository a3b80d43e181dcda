"""Divides a byte budget into extents, each a row of equal slots."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_EXTENTS_PER_BUDGET = 64
_MAX_EXTENT_BYTES = 1 << 30


class ByteRange(NamedTuple):
    """The bytes from `start` up to, but not including, `end`."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(slots=True, eq=False)
class Extent:
    """A row of `count` slots of one size."""

    start: int
    slot_bytes: int
    count: int
    free: list[int] = field(init=False)
    """The offsets of the free slots. The last is allocated next."""

    def __post_init__(self) -> None:
        self.free = list(reversed(self.offsets))

    @property
    def end(self) -> int:
        return self.start + self.slot_bytes * self.count

    @property
    def offsets(self) -> range:
        return range(self.start, self.end, self.slot_bytes)


class ExtentMap:
    """The extents of one budget, in order of offset.

    Extents are cut to a whole number of slots, so one slot size wastes less than one slot of the budget.
    """

    def __init__(self, start: int, end: int) -> None:
        self._start = start
        self._end = max(start, end)
        self._extents: list[Extent] = []
        self._no_gap_for = end - start + 1
        """No gap is this large, so `carve` need not search for one."""
        self.changes = 0
        """How many extents were added or released. A drive saves its manifest when this has grown."""

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._extents)

    def restore(self, start: int, slot_bytes: int, count: int) -> Extent | None:
        """Brings back an extent of an earlier run, as much of it as the budget still holds."""
        count = min(count, (self._end - start) // slot_bytes)
        return self._add(Extent(start, slot_bytes, count)) if count > 0 else None

    def carve(self, slot_bytes: int) -> Extent | None:
        """Makes a new extent in the first gap that holds a slot. None if no gap does."""
        if slot_bytes >= self._no_gap_for:
            return None
        target_bytes = min((self._end - self._start) // _EXTENTS_PER_BUDGET, _MAX_EXTENT_BYTES)
        for index in range(len(self._extents) + 1):
            gap = self._gap_without(index, index)
            if gap.size < slot_bytes:
                continue
            count = max(1, min(target_bytes, gap.size) // slot_bytes)
            start = gap.start
            if self._has_size(index, slot_bytes) and not self._has_size(index - 1, slot_bytes):
                # Next to the extent with the same slot size, so that no small gap is stranded between the two.
                start = gap.end - count * slot_bytes
            return self._add(Extent(start, slot_bytes, count))
        self._no_gap_for = slot_bytes
        return None

    def release(self, extent: Extent) -> None:
        self._extents.remove(extent)
        self._no_gap_for = self._end - self._start + 1
        self.changes += 1

    def neighbourhood(self, extent: Extent, slot_bytes: int) -> list[Extent]:
        """The adjacent extents, `extent` among them, whose release opens a gap for a slot. Empty if none would."""
        first = self._extents.index(extent)
        stop = first + 1
        while self._gap_without(first, stop).size < slot_bytes:
            if stop < len(self._extents) and not self._has_size(stop, slot_bytes):
                stop += 1
            elif first > 0 and not self._has_size(first - 1, slot_bytes):
                first -= 1
            else:
                return []
        return self._extents[first:stop]

    def gaps(self) -> list[ByteRange]:
        gaps = [self._gap_without(index, index) for index in range(len(self._extents) + 1)]
        return [gap for gap in gaps if gap.size > 0]

    def _has_size(self, index: int, slot_bytes: int) -> bool:
        return 0 <= index < len(self._extents) and self._extents[index].slot_bytes == slot_bytes

    def _gap_without(self, first: int, stop: int) -> ByteRange:
        """The gap there would be without the extents `[first:stop]`."""
        start = self._extents[first - 1].end if first else self._start
        end = self._extents[stop].start if stop < len(self._extents) else self._end
        return ByteRange(start, end)

    def _add(self, extent: Extent) -> Extent:
        bisect.insort(self._extents, extent, key=lambda other: other.start)
        self.changes += 1
        return extent
