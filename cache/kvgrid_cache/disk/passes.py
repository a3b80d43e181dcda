"""Passes over all of a drive's chunks in some order. They go in short steps, between which the table may change."""

import asyncio
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.disk.column import RowArray
from kvgrid_cache.disk.rows import Rows
from kvgrid_cache.disk.table import DriveTable

_PROMOTIONS_PER_STEP = 1024
_ROWS_PER_SORT = 16384
_AGE_BANDS = 256


class _Levels:
    """A table's rows, grouped by a number that is computed from their columns."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.by_level: defaultdict[int, array[int]] = defaultdict(partial(array, "I"))

    def fill(self, level_of: Callable[[Rows, RowArray], NDArray[Any]]) -> Iterator[None]:
        for rows in self.rows.slices():
            for row, level in zip(rows.tolist(), level_of(self.rows, rows).tolist(), strict=True):
                self.by_level[level].append(row)
            yield

    def take(self, level: int, count: int) -> Iterator[RowArray]:
        """The rows of one level, `count` at a time."""
        rows = np.frombuffer(self.by_level.pop(level, b""), np.uint32)
        for first in range(0, len(rows), count):
            yield rows[first : first + count]


def promote_ancestors(tables: Sequence[DriveTable]) -> Iterator[None]:
    """Hits are not written to disk, so a recovered chunk takes the last use of its newest descendant."""
    by_depth = [_Levels(table.rows) for table in tables]
    for levels in by_depth:
        yield from levels.fill(lambda columns, rows: columns.depth.array[rows])
    for depth in sorted({depth for levels in by_depth for depth in levels.by_level}, reverse=True):
        for levels in by_depth:
            for rows in levels.take(depth, _PROMOTIONS_PER_STEP):
                parents = levels.rows.parent.array[rows]
                used_at = levels.rows.used_at.array[rows]
                for table in tables:
                    table.touch_many(parents, used_at)
                yield


async def hottest_first(table: DriveTable) -> Iterator[int]:
    """The rows that hold a chunk now, from about the last to be evicted to about the first."""
    bounds = np.sort(table.rows.used_at.array[table.rows.sample(_AGE_BANDS)])

    def band_of(columns: Rows, rows: RowArray) -> NDArray[Any]:
        is_pinned_or_in_use = columns.heap_position.array[rows] == 0
        return np.where(is_pinned_or_in_use, len(bounds) + 1, np.searchsorted(bounds, columns.used_at.array[rows]))

    bands = _Levels(table.rows)
    for _ in bands.fill(band_of):
        await asyncio.sleep(0)
    return _sorted_within(bands)


def _sorted_within(bands: _Levels) -> Iterator[int]:
    for band in sorted(bands.by_level, reverse=True):
        for rows in bands.take(band, _ROWS_PER_SORT):
            yield from bands.rows.by_rank(rows)[::-1].tolist()
