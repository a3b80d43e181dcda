"""A full drive of made-up chunks, as a real file or with all I/O taken out. Every payload is zeros."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray

from kvgrid_cache.disk.drive import slot_file_limit
from kvgrid_cache.disk.format import (
    RECORD_ARRAY,
    RECORD_BYTES,
    SLOT_FILE,
    Manifest,
    Record,
    pack_record,
    payload_checksum,
    save_manifest,
)
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.policy.extents import ExtentMap
from kvgrid_cache.types.chunk import PAGE_BYTES, Chunk
from kvgrid_cache.types.keys import NO_PARENT, tenant_tag

PREFIX_CHUNKS = 250
TENANTS = [tenant_tag(f"tenant {number}") for number in range(16)]
_CHUNKS_PER_TURN = 50
_HOUR_NS = 3600 * 10**9
_SALT = 1
_BODY_BYTES = RECORD_BYTES - 8
_SLOTS_PER_WRITE = 4096
_ODD_NUMBERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64)


def _scrambled(numbers: NDArray[Any]) -> NDArray[np.uint64]:
    """Four random-looking words for each number."""
    words: NDArray[np.uint64] = (numbers.astype(np.uint64) + 1)[:, None] * _ODD_NUMBERS
    words ^= words >> 29
    words *= _ODD_NUMBERS[0]
    return words


def _keys(numbers: NDArray[Any]) -> NDArray[np.void]:
    return _scrambled(numbers).view("V32")[:, 0]


class MadeUpDrive:
    """Each prefix lies in neighbouring slots. It was written in five turns, starting at a random time last month."""

    def __init__(self, directory: Path, chunks: int, chunk_bytes: int) -> None:
        self.directory = directory
        self.chunks = chunks
        self.chunk_bytes = chunk_bytes
        self.slot_bytes = PAGE_BYTES + chunk_bytes
        self.checksum = payload_checksum(memoryview(bytes(chunk_bytes)))
        self._end = PAGE_BYTES + chunks * self.slot_bytes
        self.budget = self._end
        while (missing := self._end - slot_file_limit(self.budget)) > 0:
            self.budget += missing
        self._month_ago = time.time_ns() - 31 * 24 * _HOUR_NS
        examples = [Chunk(NO_PARENT, NO_PARENT, 0, chunk_bytes, tenant, bytes(8), 0) for tenant in TENANTS]
        packed = b"".join(pack_record(Record(chunk, 1, 0, self.checksum), 0, 0) for chunk in examples)
        self._record_by_tenant = np.frombuffer(packed, RECORD_ARRAY)

    def keys(self, first: int, count: int) -> list[bytes]:
        """Chunks are numbered by their slots. A prefix starts at each multiple of PREFIX_CHUNKS."""
        return list(_keys(np.arange(first, first + count)).tolist())

    def write_manifest(self) -> None:
        extents = ExtentMap(PAGE_BYTES, self._end)
        rows = []
        while extent := extents.carve(self.slot_bytes):
            rows.append((extent.start, extent.slot_bytes, extent.count))
            del extent.free[:]
        save_manifest(self.directory, replace(Manifest.fresh(), salt=_SALT, extents=rows))

    def write_file(self) -> None:
        """Nothing is left in the page cache. Payloads are not holes, since a million holes take minutes to delete."""
        all_offsets = range(PAGE_BYTES, self._end, self.slot_bytes)
        with (self.directory / SLOT_FILE).open("wb") as file:
            file.write(bytes(PAGE_BYTES))
            for first in range(0, self.chunks, _SLOTS_PER_WRITE):
                headers = self._headers(all_offsets[first : first + _SLOTS_PER_WRITE])
                file.write(b"".join(header.ljust(self.slot_bytes, b"\0") for header in headers))
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def without_io(self) -> Iterator[None]:
        """Stands in for the slot file. The manifest is still saved to the directory."""

        def read_payload(_: SlotFile, offset: int, buffer: memoryview) -> None:
            np.frombuffer(buffer, np.uint8).fill(0)

        with patch.multiple(
            SlotFile,
            read_headers=lambda _, offsets: b"".join(self._headers(offsets)),
            read_payload=read_payload,
            size=lambda _: self._end,
            write=lambda *_: None,
            reserve=lambda *_: None,
            erase=lambda *_: None,
            _is_too_large=lambda *_: False,
        ):
            yield

    def _headers(self, offsets: Sequence[int]) -> list[bytes]:
        numbers = (np.array(offsets) - PAGE_BYTES) // self.slot_bytes
        prefixes, depths = np.divmod(numbers, PREFIX_CHUNKS)
        records = self._record_by_tenant[prefixes % len(TENANTS)]
        records["key"] = _keys(numbers)
        records["parent"][depths > 0] = _keys(numbers[depths > 0] - 1)
        records["depth"] = depths
        began = (_scrambled(prefixes)[:, 0] % (30 * 24 * _HOUR_NS)).astype(np.int64)
        records["used_at"] = self._month_ago + began + depths // _CHUNKS_PER_TURN * _HOUR_NS
        content = records.tobytes()
        bodies = [content[start : start + _BODY_BYTES] for start in range(0, len(content), RECORD_BYTES)]
        return [body + xxhash.xxh3_64_digest(body, _SALT ^ at) for body, at in zip(bodies, offsets, strict=True)]
