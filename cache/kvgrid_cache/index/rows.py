"""The memory of a holder table: a fixed number of rows, which all get wider as the table fills."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.index.fingerprints import Fingerprints

Holders = NDArray[np.uint16]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

NO_HOLDER = 0
"""It marks a cell that is free."""
_FINGERPRINT_BITS = 64
_LOW_HALF = 0xFFFF
_HIGH_HALF = 0xFFFF0000
_CELLS_PER_STEP = 1 << 18


class Matches(NamedTuple):
    """The cells that have one of a list's fingerprints, and a few more, whose holder is given as NO_HOLDER."""

    items: Indices
    """For each such cell, the index of its fingerprint in the list."""
    cells: Indices
    holders: Holders


class _Cells(NamedTuple):
    """The memory, seen as rows of one width."""

    tags: NDArray[np.uint16]
    """The low 16 bits of each fingerprint. A lookup scans only these."""
    entries: NDArray[np.uint32]
    """Its next 16 bits, in their place, and below them the holder."""


class Rows:
    """A hash table of 6-byte cells. A fingerprint's top bits choose a row, and a cell has its low 32 and a holder.

    A key never changes its row, so growing needs no rehashing: `widen` only moves the rows apart, in place. Its methods
    take whole arrays, since a Python step for each key would cost more than the key's cache misses.
    """

    def __init__(self, row_bits: int) -> None:
        self.count = 1 << row_bits
        self.width = 0
        self._shift = _FINGERPRINT_BITS - row_bits
        self._tag_memory = _growing_memory()
        self._entry_memory = _growing_memory()
        self._filled = np.zeros(self.count, np.int32)
        """By row: its cells from this one on are free."""
        self._wide = self._narrow = self._view(0)
        self._first_wide_row = 0
        """While `widen` runs, the rows before this one still have the earlier width."""

    def row_of(self, fingerprints: Fingerprints) -> Indices:
        return (fingerprints >> self._shift).astype(np.intp)

    def holders_of(self, fingerprint: int) -> list[int]:
        row = fingerprint >> self._shift
        tags, entries = self._narrow if row < self._first_wide_row else self._wide
        found = entries[row][tags[row] == fingerprint & _LOW_HALF].tolist()
        return [entry & _LOW_HALF for entry in found if not (entry ^ fingerprint) & _HIGH_HALF]

    def match(self, fingerprints: Fingerprints) -> Matches:
        """Its holders include those that have left."""
        rows = self.row_of(fingerprints)
        low_bits = fingerprints.astype(np.uint32)
        if not self._first_wide_row:
            return _match(self._wide, rows, low_bits)
        parts = []
        for cells, items in self._by_width(rows):
            found = _match(cells, rows[items], low_bits[items])
            parts.append((items[found.items], found.cells, found.holders))
        return Matches(*map(np.concatenate, zip(*parts, strict=True)))

    def free(self, cells: Indices) -> None:
        self._wide.entries.put(cells, NO_HOLDER)

    def put(self, fingerprints: Fingerprints, holders: Holders, is_live: Flags) -> Flags:
        """`fingerprints` must be sorted. Returns which of them found room. `is_live` has an item for each holder."""
        rows = self.row_of(fingerprints)
        placed = np.zeros(len(rows), np.bool_)
        for cells, items in self._by_width(rows):
            placed[items] = self._put(cells, rows[items], fingerprints[items], holders[items], is_live)
        return placed

    def widen(self, width: int) -> Iterator[None]:
        """Each step takes a few milliseconds, and the rows may be used between the steps."""
        old_width = self.width
        self._wide = self._narrow = self._view(0)  # memory cannot be resized while an array looks at it
        try:
            self._tag_memory.resize(self.count * width * np.uint16().nbytes)
            self._entry_memory.resize(self.count * width * np.uint32().nbytes)
        finally:
            self._wide = self._narrow = self._view(old_width)
        self._wide = self._view(width)
        self._first_wide_row = self.count
        self.width = width
        while self._first_wide_row:
            start = max(0, self._first_wide_row - self._rows_per_step)
            self._move_apart(slice(start, self._first_wide_row), old_width)
            self._first_wide_row = start
            yield

    def compact_all(self, is_live: Flags) -> Iterator[None]:
        """Frees the cells of all holders that have left, in steps. It must not run during `widen`."""
        for start in range(0, self.count if self.width else 0, self._rows_per_step):
            end = min(self.count, start + self._rows_per_step)
            self._compact(self._wide, np.arange(start, end), is_live)
            yield

    def sample(self, is_live: Flags) -> tuple[int, Fingerprints]:
        """A limit, and the fingerprint of each live cell below it, with zeros for the bits that are not stored."""
        count = min(self._first_wide_row or self.count, self._rows_per_step)
        cells = self._narrow if self._first_wide_row else self._wide
        rows, columns = is_live[cells.entries[:count] & _LOW_HALF].nonzero()
        low_bits = cells.entries[rows, columns] & _HIGH_HALF | cells.tags[rows, columns]
        fingerprints = np.left_shift(rows.astype(np.uint64), self._shift) | low_bits
        return count << self._shift, fingerprints

    def stored_bits(self, fingerprints: Fingerprints) -> Fingerprints:
        """The fingerprints as `sample` would give them."""
        stored: Fingerprints = fingerprints >> self._shift << self._shift | fingerprints.astype(np.uint32)
        return stored

    @property
    def _rows_per_step(self) -> int:
        return max(1, _CELLS_PER_STEP // self.width) if self.width else self.count

    def _view(self, width: int) -> _Cells:
        shape = (self.count, width)
        if not width:
            return _Cells(np.zeros(shape, np.uint16), np.zeros(shape, np.uint32))
        tags = np.frombuffer(self._tag_memory, np.uint16, self.count * width)
        entries = np.frombuffer(self._entry_memory, np.uint32, self.count * width)
        return _Cells(tags.reshape(shape), entries.reshape(shape))

    def _by_width(self, rows: Indices) -> Iterator[tuple[_Cells, Indices]]:
        """Each view of the memory, with the indices of those of `rows` that it is right for."""
        is_narrow = rows < self._first_wide_row
        yield self._wide, np.flatnonzero(~is_narrow)
        if self._first_wide_row:
            yield self._narrow, np.flatnonzero(is_narrow)

    def _move_apart(self, rows: slice, old_width: int) -> None:
        for old, new in ((self._narrow.tags, self._wide.tags), (self._narrow.entries, self._wide.entries)):
            new[rows, :old_width] = old[rows]  # numpy sees where the two overlap
            new[rows, old_width:] = NO_HOLDER

    def _put(self, cells: _Cells, rows: Indices, fingerprints: Fingerprints, holders: Holders, is_live: Flags) -> Flags:
        width = cells.tags.shape[1]
        earlier_in_row = _earlier_equals(rows)
        columns = self._filled[rows] + earlier_in_row
        full_rows = np.unique(rows[columns >= width])
        if len(full_rows):
            self._compact(cells, full_rows, is_live)
            columns = self._filled[rows] + earlier_in_row
        fits: Flags = columns < width
        rows = rows[fits]
        places = rows * width + columns[fits]
        low_bits = fingerprints[fits].astype(np.uint32)
        cells.tags.put(places, low_bits.astype(np.uint16))
        cells.entries.put(places, low_bits & _HIGH_HALF | holders[fits])
        np.add.at(self._filled, rows, np.int32(1))
        return fits

    def _compact(self, cells: _Cells, rows: Indices, is_live: Flags) -> None:
        """Moves the live cells of these rows to the front."""
        tags = cells.tags[rows]
        entries = cells.entries[rows]
        is_kept = is_live.take(entries & _LOW_HALF)
        counts = is_kept.sum(axis=1)
        in_front = np.arange(tags.shape[1]) < counts[:, None]
        tags[in_front] = tags[is_kept]
        entries[in_front] = entries[is_kept]
        entries[~in_front] = NO_HOLDER
        cells.tags[rows] = tags
        cells.entries[rows] = entries
        self._filled[rows] = counts


def _growing_memory() -> mmap.mmap:
    memory = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # without huge pages, each lookup also misses the TLB
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _match(cells: _Cells, rows: Indices, low_bits: NDArray[np.uint32]) -> Matches:
    width = cells.tags.shape[1]
    is_equal = cells.tags.take(rows, axis=0) == low_bits.astype(np.uint16)[:, None]
    (equal,) = is_equal.ravel().nonzero()
    items = equal // max(1, width)
    places = (rows.take(items) - items) * width + equal
    entries = cells.entries.take(places)
    is_other_key = entries ^ low_bits.take(items) > _LOW_HALF
    entries[is_other_key] = NO_HOLDER
    return Matches(items, places, entries.astype(np.uint16))


def _earlier_equals(ordered: Indices) -> Indices:
    """For each item of a sorted array, how many before it are equal to it."""
    indices = np.arange(len(ordered))
    is_first = np.diff(ordered, prepend=-1) != 0
    firsts: Indices = np.maximum.accumulate(indices * is_first)
    return indices - firsts
