"""The bytes that every contestant moves."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import numpy as np

from kvgrid_cache.dram import pages
from kvgrid_cache.dram.arena import SHARED_MEMORY_DIR


class Buffer(NamedTuple):
    """One process's mapping of a prefix."""

    memory: memoryview
    address: int
    chunks: list[memoryview]


class Prefix(msgspec.Struct, frozen=True):
    """Two files with pages like those of kvgrid's arena: the prefix itself, and the place to fetch it into."""

    count: int
    chunk_bytes: int
    source_path: str
    target_path: str

    @property
    def size(self) -> int:
        return self.count * self.chunk_bytes

    @property
    def keys(self) -> list[bytes]:
        return [depth.to_bytes(4, "little") * 8 for depth in range(1, self.count + 1)]

    def source(self) -> Buffer:
        return self._map(self.source_path)

    def target(self) -> Buffer:
        return self._map(self.target_path)

    def _map(self, path: str) -> Buffer:
        fd = os.open(path, os.O_RDWR)
        memory = pages.map_file(fd, self.size)
        os.close(fd)
        address = pages.address_of(memory)
        pages.populate(address, self.size)
        chunks = [memory[start : start + self.chunk_bytes] for start in range(0, self.size, self.chunk_bytes)]
        return Buffer(memory, address, chunks)


@contextmanager
def random_prefix(count: int, chunk_bytes: int) -> Iterator[Prefix]:
    files = [os.open(SHARED_MEMORY_DIR, os.O_TMPFILE | os.O_RDWR, 0o600) for _ in range(2)]
    try:
        for fd in files:
            pages.reserve(fd, count * chunk_bytes)
        prefix = Prefix(count, chunk_bytes, *(f"/proc/{os.getpid()}/fd/{fd}" for fd in files))
        generator = np.random.default_rng(0)
        for chunk in prefix.source().chunks:
            generator.random(out=np.frombuffer(chunk, np.float64))
        yield prefix
    finally:
        for fd in files:
            os.close(fd)


def check_and_wipe(fetched: Sequence[memoryview], source: Buffer) -> bool:
    """Whether `fetched` is the prefix. It is zeroed afterwards, so that the next round cannot pass by doing nothing."""
    is_right = True
    for chunk, original in zip(fetched, source.chunks, strict=True):
        words = np.frombuffer(chunk, np.uint64)
        is_right &= np.array_equal(words, np.frombuffer(original, np.uint64))
        words.fill(0)
    return is_right
