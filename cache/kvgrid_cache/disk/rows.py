"""A drive's chunks as rows of columns, so that a chunk costs no Python object."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.disk.column import Column, RowArray
from kvgrid_cache.disk.format import Record
from kvgrid_cache.disk.key_index import KeyIndex
from kvgrid_cache.policy.eviction import Rank, rank_of
from kvgrid_cache.types.keys import KEY_BYTES

NO_KIND = 0
THIS_RUN = 0
"""Stands for the sequence number of a chunk that this run has written, which is newer than any that it finds."""
_ROWS_PER_SLICE = 4096


def _cell_of(row: int) -> slice:
    return slice(row * KEY_BYTES, (row + 1) * KEY_BYTES)


class Rows:
    """One row of 104 bytes for each chunk. A chunk keeps its row until it is removed, and then another gets it."""

    def __init__(self) -> None:
        self.key = Column("B", KEY_BYTES)
        self.parent = Column("B", KEY_BYTES)
        self.depth = Column("I")
        self.used_at = Column("Q")
        self.checksum = Column("Q")
        self.sequence = Column("Q")
        """Needed only while the drive reopens. It is all zeros afterwards, and then takes no memory."""
        self.offset = Column("Q")
        self.kind = Column("I")
        """The number of the chunk's `Kind`. NO_KIND in a row that is free."""
        self.heap_position = Column("I")
        """The row's place in its `RowHeap`, or 0."""
        links = Column("I")
        self._free = Column("I")
        """A stack of the rows that can be used again."""
        self._free_count = 0
        self._columns = [links, *(column for column in vars(self).values() if isinstance(column, Column))]
        self.index = KeyIndex(self.key, links)
        self._end = 1

    def key_of(self, row: int) -> bytes:
        return self.key.memory[_cell_of(row)]

    def parent_of(self, row: int) -> bytes:
        return self.parent.memory[_cell_of(row)]

    def rank_of(self, row: int) -> Rank:
        return rank_of(self.used_at.cells[row], self.depth.cells[row])

    def by_rank(self, rows: RowArray) -> RowArray:
        """Sorts rows, lowest rank first."""
        order: NDArray[np.intp] = np.lexsort((~self.depth.array[rows], self.used_at.array[rows]))
        return rows[order]

    def sample(self, count: int) -> RowArray:
        """Rows from all over the table, which may be free."""
        return np.linspace(0, self._end - 1, count).astype(np.uint32)

    def slices(self) -> Iterator[RowArray]:
        """The rows that hold a chunk, a few thousand at a time. The table may change between two slices."""
        for first in range(0, self._end, _ROWS_PER_SLICE):
            yield first + np.flatnonzero(self.kind.array[first : first + _ROWS_PER_SLICE]).astype(np.uint32)

    def add(self, record: Record, offset: int, kind: int) -> int:
        chunk = record.chunk
        row = self._take_row()
        self.key.memory[_cell_of(row)] = chunk.key
        self.parent.memory[_cell_of(row)] = chunk.parent
        self.depth.cells[row] = chunk.depth
        self.used_at.cells[row] = record.used_at
        self.checksum.cells[row] = record.checksum
        if self.sequence.cells[row] != record.sequence:
            self.sequence.cells[row] = record.sequence
        self.offset.cells[row] = offset
        self.kind.cells[row] = kind
        self.index.add(row, chunk.key)
        return row

    def remove(self, row: int) -> None:
        self.index.remove(row, self.key_of(row))
        self.kind.cells[row] = NO_KIND
        self._free.cells[self._free_count] = row
        self._free_count += 1

    def add_many(self, records: NDArray[Any], offsets: NDArray[np.int64], kinds: list[int]) -> RowArray:
        """`records` has the type RECORD_ARRAY."""
        new = self._extend(len(records))
        rows = np.arange(new.start, new.stop, dtype=np.uint32)
        self.key.array[rows] = records["key"]
        self.parent.array[rows] = records["parent"]
        self.depth.array[rows] = records["depth"]
        self.used_at.array[rows] = records["used_at"]
        self.checksum.array[rows] = records["checksum"]
        self.sequence.array[rows] = records["sequence"]
        self.offset.array[rows] = offsets
        self.kind.array[rows] = kinds
        self.index.add_many(rows)
        return rows

    def remove_many(self, rows: RowArray) -> None:
        self.index.remove_many(rows)
        self.kind.array[rows] = NO_KIND
        self.heap_position.array[rows] = 0
        self._free.array[self._free_count : self._free_count + len(rows)] = rows
        self._free_count += len(rows)

    def _take_row(self) -> int:
        if not self._free_count:
            return self._extend(1)[0]
        self._free_count -= 1
        return self._free.cells[self._free_count]

    def _extend(self, count: int) -> range:
        new = range(self._end, self._end + count)
        for column in self._columns:
            column.reserve(new.stop)
        self._end = new.stop
        return new
