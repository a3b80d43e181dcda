"""Reads the record headers of an earlier run. Payloads are verified later, when they are read."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.disk.format import RECORD_ARRAY, record_at, slot_bytes_for, verify_records
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.policy.extents import Extent
from kvgrid_cache.types.chunk import Chunk

_SLOTS_PER_BATCH = 240
"""A batch stays under 500 slots. On longer arrays numpy gives up the GIL, and must win it back from the readers."""


class Headers(NamedTuple):
    """The record headers of some extents, one for each slot, as they lie in the file."""

    extents: list[Extent]
    offsets: list[int]
    content: bytes

    def parse(self, salt: int, is_cleared: Callable[[Chunk], bool]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Returns the records, and which of them describe a chunk that is still wanted."""
        records = np.frombuffer(self.content, RECORD_ARRAY)
        slot_sizes = np.repeat(
            [extent.slot_bytes for extent in self.extents], [extent.count for extent in self.extents]
        ).tolist()
        traits = records["traits"].tolist()
        wanted_size: dict[bytes, int | None] = {}
        is_valid = verify_records(self.content, salt, self.offsets)
        for position, is_intact in enumerate(is_valid):
            if not is_intact:
                continue
            own = traits[position]
            if own not in wanted_size:
                chunk = record_at(records, position).chunk
                wanted_size[own] = None if is_cleared(chunk) else slot_bytes_for(chunk)
            # A header can be left over from when this place belonged to another slot size.
            is_valid[position] = wanted_size[own] == slot_sizes[position]
        return records, np.array(is_valid, bool)


class Recovery:
    """Reads a drive's headers in batches, a few batches ahead of its caller.

    It has threads of its own, so that no request's read waits in a queue behind it.
    """

    def __init__(self, file: SlotFile, extents: Sequence[Extent], threads: int) -> None:
        self.unread_slots = sum(extent.count for extent in extents)
        self._file = file
        self._batches = _batches_of(extents)
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="kvgrid-reopen")
        self._reads: deque[Future[Headers]] = deque()
        self._read_ahead(threads)

    @property
    def next_read(self) -> Future[Headers] | None:
        return self._reads[0] if self._reads else None

    def take(self) -> Headers:
        """Blocks until `next_read` is done."""
        headers = self._reads.popleft().result()
        self.unread_slots -= len(headers.offsets)
        self._read_ahead(1)
        if not self._reads:
            self._threads.shutdown(wait=False)
        return headers

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _read_ahead(self, batches: int) -> None:
        for extents in islice(self._batches, batches):
            self._reads.append(self._threads.submit(self._read, extents))

    def _read(self, extents: list[Extent]) -> Headers:
        offsets = [offset for extent in extents for offset in extent.offsets]
        return Headers(extents, offsets, self._file.read_headers(offsets))


def _batches_of(extents: Sequence[Extent]) -> Iterator[list[Extent]]:
    batch: list[Extent] = []
    slots = 0
    for extent in extents:
        batch.append(extent)
        slots += extent.count
        if slots >= _SLOTS_PER_BATCH:
            yield batch
            batch = []
            slots = 0
    if batch:
        yield batch
