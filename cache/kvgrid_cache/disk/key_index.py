"""Finds a row by its key, in 8 bytes a row beside the key."""

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.disk.column import NO_ROW, Column, RowArray
from kvgrid_cache.types.keys import KEY_BYTES

_BUCKETS_PER_SPLIT = 1024


class KeyIndex:
    """A hash table that chains each bucket's rows together. No two of its rows may have the same key.

    It grows by linear hashing, which splits a few buckets at a time, so no insertion rehashes the whole table.
    """

    def __init__(self, keys: Column, links: Column) -> None:
        """`links` is the index's own column. It holds the row that follows each row in its bucket."""
        self._keys = keys
        self._links = links
        self._size = 0
        self._buckets = _BUCKETS_PER_SPLIT
        self._mask = self._buckets - 1
        """Covers every bucket's number. A hash that points beyond the buckets loses its highest bit."""
        self._heads = Column("I")
        self._heads.reserve(self._buckets)

    def find(self, key: bytes) -> int:
        """The key's row, or NO_ROW."""
        row = self._heads.cells[self._bucket_of(key)]
        keys = self._keys.memory
        while row and keys[row * KEY_BYTES : (row + 1) * KEY_BYTES] != key:
            row = self._links.cells[row]
        return row

    def add(self, row: int, key: bytes) -> None:
        bucket = self._bucket_of(key)
        self._links.cells[row] = self._heads.cells[bucket]
        self._heads.cells[bucket] = row
        self._count(1)

    def remove(self, row: int, key: bytes) -> None:
        links = self._links.cells
        cells = self._heads.cells
        position = self._bucket_of(key)
        while cells[position] != row:
            position = cells[position]
            cells = links
        cells[position] = links[row]
        self._count(-1)

    def find_many(self, keys: NDArray[np.void]) -> RowArray:
        rows: RowArray = self._heads.array[self._buckets_of(keys)]
        searching = np.flatnonzero(rows)
        while searching.size:
            searching = searching[self._keys.array[rows[searching]] != keys[searching]]
            rows[searching] = self._links.array[rows[searching]]
            searching = searching[rows[searching] != NO_ROW]
        return rows

    def add_many(self, rows: RowArray) -> None:
        self._link(rows)
        self._count(len(rows))

    def remove_many(self, rows: RowArray) -> None:
        unlinked = self._empty_buckets(np.unique(self._buckets_of(self._keys.array[rows])))
        self._link(np.setdiff1d(unlinked, rows, assume_unique=True))
        self._count(-len(rows))

    def _bucket_of(self, key: bytes) -> int:
        bucket = hash(key) & self._mask  # Python seeds it in each process, so no client can aim at one bucket
        return bucket if bucket < self._buckets else bucket & (self._mask >> 1)

    def _buckets_of(self, keys: NDArray[np.void]) -> NDArray[np.int64]:
        buckets = np.fromiter(map(hash, keys.tolist()), np.int64, len(keys)) & self._mask
        return np.where(buckets < self._buckets, buckets, buckets & (self._mask >> 1))

    def _count(self, change: int) -> None:
        self._size += change
        while self._size > self._buckets:
            self._split()

    def _split(self) -> None:
        self._heads.reserve(self._buckets + _BUCKETS_PER_SPLIT)
        if self._buckets > self._mask:
            self._mask = 2 * self._mask + 1
        first = self._buckets & (self._mask >> 1)
        rows = self._empty_buckets(np.arange(first, first + _BUCKETS_PER_SPLIT))
        self._buckets += _BUCKETS_PER_SPLIT
        self._link(rows)

    def _link(self, rows: RowArray) -> None:
        heads = self._heads.array
        buckets = self._buckets_of(self._keys.array[rows])
        while rows.size:
            self._links.array[rows] = heads[buckets]
            heads[buckets] = rows
            lost = heads[buckets] != rows  # to another new row of the same bucket
            rows = rows[lost]
            buckets = buckets[lost]

    def _empty_buckets(self, buckets: NDArray[np.int64]) -> RowArray:
        """Returns the rows that were in them."""
        rows = self._heads.array[buckets]
        self._heads.array[buckets] = NO_ROW
        found = [rows[:0]]
        while (rows := rows[rows != NO_ROW]).size:
            found.append(rows)
            rows = self._links.array[rows]
        return np.concatenate(found)
