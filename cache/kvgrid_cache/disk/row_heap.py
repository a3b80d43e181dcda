"""The order of eviction among rows, in 8 bytes a row."""

from array import array

from kvgrid_cache.disk.column import NO_ROW
from kvgrid_cache.disk.rows import Rows


class RowHeap:
    """A binary heap of rows, lowest rank first. Its top is at position 1, and each row knows its position.

    Unlike `EvictionQueue` it moves a row as soon as its rank changes, so no eviction has a backlog of hits to sort out.
    It compares as `rank_of` does, by last use and then by depth, without the cost of calling that.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._heap = array("I", [NO_ROW])

    @property
    def lowest(self) -> int:
        """The row to evict next, or NO_ROW."""
        return self._heap[1] if len(self._heap) > 1 else NO_ROW

    def push(self, row: int) -> None:
        self._heap.append(row)
        self._sift_up(row, len(self._heap) - 1)

    def remove(self, row: int) -> None:
        positions = self._rows.heap_position.cells
        position = positions[row]
        positions[row] = 0
        last = self._heap.pop()
        if last != row:
            self._sift_up(last, position)
            self.sift_down(last)

    def sift_down(self, row: int) -> None:
        """Call it when the row's rank has risen."""
        heap = self._heap
        used_at = self._rows.used_at.cells
        depth = self._rows.depth.cells
        positions = self._rows.heap_position.cells
        position = positions[row]
        own_use = used_at[row]
        last_position = len(heap) - 1
        while (below := 2 * position) <= last_position:
            child = heap[below]
            child_use = used_at[child]
            if below < last_position:
                sibling = heap[below + 1]
                sibling_use = used_at[sibling]
                if sibling_use < child_use or (sibling_use == child_use and depth[sibling] > depth[child]):
                    below += 1
                    child = sibling
                    child_use = sibling_use
            if own_use < child_use or (own_use == child_use and depth[row] >= depth[child]):
                break
            heap[position] = child
            positions[child] = position
            position = below
        heap[position] = row
        positions[row] = position

    def _sift_up(self, row: int, position: int) -> None:
        heap = self._heap
        used_at = self._rows.used_at.cells
        depth = self._rows.depth.cells
        positions = self._rows.heap_position.cells
        own_use = used_at[row]
        while position > 1:
            above = heap[position // 2]
            above_use = used_at[above]
            if above_use < own_use or (above_use == own_use and depth[above] >= depth[row]):
                break
            heap[position] = above
            positions[above] = position
            position //= 2
        heap[position] = row
        positions[row] = position
