"""Divides a byte budget into extents, each a row of equal slots."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

_EXTENTS_PER_BUDGET = 64
_LARGEST_EXTENT_BYTES = 1 << 30


@dataclass(slots=True, eq=False)
class Extent:
    start: int
    slot_bytes: int
    count: int
    free: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.free = list(reversed(self.offsets))

    @property
    def end(self) -> int:
        return self.start + self.slot_bytes * self.count

    @property
    def offsets(self) -> range:
        return range(self.start, self.end, self.slot_bytes)


class ExtentMap:
    """Extents are cut to a whole number of slots, so one slot size wastes less than one slot of the budget."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._end = start, max(start, end)
        self._extents: list[Extent] = []
        self._no_gap_for = end - start + 1
        self.changes = 0

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._extents)

    def restore(self, start: int, slot_bytes: int, count: int) -> Extent | None:
        """Brings back an extent of an earlier run, as much of it as the budget still holds."""
        count = min(count, (self._end - start) // slot_bytes)
        return self._add(Extent(start, slot_bytes, count)) if count > 0 else None

    def carve(self, slot_bytes: int) -> Extent | None:
        if slot_bytes >= self._no_gap_for:
            return None
        target = min((self._end - self._start) // _EXTENTS_PER_BUDGET, _LARGEST_EXTENT_BYTES)
        for index in range(len(self._extents) + 1):
            start, end = self._span(index, index)
            if end - start >= slot_bytes:
                count = max(1, min(target, end - start) // slot_bytes)
                if self._has_size(index, slot_bytes) and not self._has_size(index - 1, slot_bytes):
                    start = end - count * slot_bytes  # beside its own kind, so that no sliver is stranded between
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
        while True:
            start, end = self._span(first, stop)
            if end - start >= slot_bytes:
                return self._extents[first:stop]
            if stop < len(self._extents) and not self._has_size(stop, slot_bytes):
                stop += 1
            elif first > 0 and not self._has_size(first - 1, slot_bytes):
                first -= 1
            else:
                return []

    def gaps(self) -> list[tuple[int, int]]:
        spans = [self._span(index, index) for index in range(len(self._extents) + 1)]
        return [(start, end) for start, end in spans if start < end]

    def _has_size(self, index: int, slot_bytes: int) -> bool:
        return 0 <= index < len(self._extents) and self._extents[index].slot_bytes == slot_bytes

    def _span(self, first: int, stop: int) -> tuple[int, int]:
        """The gap there would be without the extents `first` to `stop`."""
        start = self._extents[first - 1].end if first else self._start
        return start, self._extents[stop].start if stop < len(self._extents) else self._end

    def _add(self, extent: Extent) -> Extent:
        bisect.insort(self._extents, extent, key=lambda other: other.start)
        self.changes += 1
        return extent
