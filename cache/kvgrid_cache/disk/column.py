"""One field of a table with millions of rows, outside Python's heap."""

import mmap
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

RowArray = NDArray[np.uint32]
NO_ROW = 0
"""Row 0 is never used, so that fresh memory, which is all zeros, refers to no row."""


class Column:
    """Cells of one size, which start as zeros. Growing copies nothing, and only cells that were written take memory."""

    def __init__(self, code: Literal["B", "I", "Q"], width: int = 1) -> None:
        """`code` is the `struct` module's. With a `width`, each cell is a string of that many bytes."""
        self._code = code
        self._dtype = np.dtype(code if width == 1 else f"V{width}")
        self.memory = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self.cells = memoryview(self.memory).cast(code)
        """For one number at a time, which numpy is slow at. `reserve` replaces it."""

    @property
    def array(self) -> NDArray[Any]:
        """For many cells at a time. Do not keep it or a slice of it, since the column cannot grow meanwhile."""
        return np.frombuffer(self.memory, self._dtype)

    def zero(self) -> None:
        """Gives the memory back."""
        self.memory.madvise(mmap.MADV_DONTNEED)

    def reserve(self, count: int) -> None:
        size = count * self._dtype.itemsize
        if size <= len(self.memory):
            return
        self.cells.release()
        try:
            self.memory.resize(2 * size)
        finally:
            self.cells = memoryview(self.memory).cast(self._code)
