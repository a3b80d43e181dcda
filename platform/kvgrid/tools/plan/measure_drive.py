"""Measures how fast a drive reads and writes chunks."""

import mmap
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from random import Random

import numpy as np

from kvgrid.tools.plan.document import DriveSpeed
from kvgrid_cache.disk.format import payload_checksum
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.types.chunk import PAGE_BYTES, page_aligned
from kvgrid_cache.types.errors import SetupError

_READERS = 6
_WRITERS = 2
"""A shard's default threads divide into so many readers and writers when stores keep coming."""


def measure_drive(directory: Path, chunk_bytes: int, duration_s: float = 8.0, file_bytes: int = 2 << 30) -> DriveSpeed:
    """Reads whole chunks at random, with checksums, while others are written. It uses a temporary file."""
    slot_bytes = PAGE_BYTES + page_aligned(chunk_bytes)
    slots = max(_READERS + _WRITERS, file_bytes // slot_bytes)
    end = PAGE_BYTES + slots * slot_bytes
    offsets = range(PAGE_BYTES, end, slot_bytes)
    content = _aligned_buffer(page_aligned(chunk_bytes))
    content[:] = os.urandom(len(content))  # random, since some drives compress
    try:
        with (
            tempfile.TemporaryDirectory(prefix="kvgrid-plan-", dir=directory) as folder,
            closing(SlotFile(Path(folder), end)) as file,
            ThreadPoolExecutor(_READERS + _WRITERS) as threads,
        ):
            file.reserve(0, end)
            list(threads.map(lambda offset: file.write(offset, b"", content), offsets))
            file.sync()

            began = time.perf_counter()
            deadline = began + duration_s
            readers = [
                threads.submit(_time_io, file, offsets, content, deadline, writes=False) for _ in range(_READERS)
            ]
            writers = [threads.submit(_time_io, file, offsets, content, deadline, writes=True) for _ in range(_WRITERS)]
            times_by_reader = [reader.result() for reader in readers]
            write_count = sum(len(writer.result()) for writer in writers)
            took_s = time.perf_counter() - began
    except OSError as error:
        raise SetupError(f"Cannot measure {directory}: {error.strerror}.") from None
    read_times = np.concatenate(times_by_reader)
    return DriveSpeed(
        chunk_bytes=chunk_bytes,
        reads=len(read_times),
        p50_read_s=float(np.percentile(read_times, 50)),
        p99_read_s=float(np.percentile(read_times, 99)),
        read_bytes_per_s=len(read_times) * len(content) / took_s,
        write_bytes_per_s=write_count * len(content) / took_s,
        direct_io=file.direct,
    )


def _aligned_buffer(size: int) -> memoryview:
    """O_DIRECT needs memory that starts at a page boundary, as a mapping does."""
    return memoryview(mmap.mmap(-1, size))


def _time_io(file: SlotFile, offsets: range, content: memoryview, deadline: float, writes: bool) -> list[float]:
    """Reads or writes random slots until the deadline, and at least once. Returns the time that each took."""
    buffer = _aligned_buffer(len(content))
    buffer[:] = content
    rng = Random()
    times: list[float] = []
    while True:
        began = time.perf_counter()
        if times and began >= deadline:
            return times
        if writes:
            file.write(rng.choice(offsets), b"", buffer)
        else:
            file.read_payload(rng.choice(offsets), buffer)
        payload_checksum(buffer)
        times.append(time.perf_counter() - began)
