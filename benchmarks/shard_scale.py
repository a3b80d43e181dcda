"""A shard actor's own work: chunks a second with next to no I/O, and the time to reopen a directory. Needs root.

With --large it needs neither root nor Ray, and judges a shard's memory, start and stalls with millions of chunks.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import ray

from benchmarks import large_shard
from benchmarks.made_up_drive import MadeUpDrive
from benchmarks.shards import IO_THREADS, driving, fill_directory, reading_from, running_shard
from kvgrid_cache.shard.node import ShardConfig
from kvgrid_cache.types.chunk import PAGE_BYTES, Tier
from kvgrid_cache.types.protocol import Ping
from tests.support import RedisServer, keys_of

_PREFIX_CHUNKS = 250
_PREFIXES_PER_FLUSH = 8
_DRAM = 16 * _PREFIX_CHUNKS * PAGE_BYTES
_DRIVE_BYTES = 30 * 10**12
_LARGE_CHUNKS = {"file": 1_000_000, "no-io": 10_000_000}


class Timing(NamedTuple):
    """How many chunks a step handled, and how long it took."""

    chunks: int
    seconds: float


class ChunkRates(NamedTuple):
    """The two steps of `chunk_rates`."""

    stored: Timing
    restored: Timing


def disk_budget(chunks: int) -> int:
    """A slot takes two pages, with its header. The third is room to spare."""
    return 3 * chunks * PAGE_BYTES


def config_for(directory: str, chunks: int) -> ShardConfig:
    node = ray.get_runtime_context().get_node_id()
    return ShardConfig("scale", node, (directory,), _DRAM, disk_budget(chunks), io_threads=IO_THREADS)


async def chunk_rates(chunks: int, redis_url: str) -> ChunkRates:
    """Stores and then restores one-page chunks in tmpfs, through the socket, the threads, eviction and the index."""
    prefixes = [keys_of(name, _PREFIX_CHUNKS) for name in range(chunks // _PREFIX_CHUNKS)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        config = config_for(directory, chunks)
        async with running_shard(config, redis_url) as shard, reading_from(config, PAGE_BYTES) as reader:
            began = time.monotonic()
            for number, keys in enumerate(prefixes, 1):
                await reader.store(keys)
                if number % _PREFIXES_PER_FLUSH == 0:  # or it would outrun the shard, which would drop writes
                    await shard.flush()
            await reader.link.call(Ping())
            await shard.flush()
            status = await shard.status()
            stored = Timing(status["writes"]["done"], time.monotonic() - began)
            print(f"stored: {stored.chunks / stored.seconds:,.0f} chunks/s, {stored.chunks:,} of {chunks:,}")
            began = time.monotonic()
            bytes_read = [await reader.restore(keys, Tier.DISK) for keys in prefixes]
            read = sum(bytes_read) // PAGE_BYTES
            restored = Timing(read, time.monotonic() - began)
            print(f"restored: {read / restored.seconds:,.0f} chunks/s, {read:,} of {chunks:,} from the file")
    return ChunkRates(stored, restored)


async def reopen_times(parent: Path, sizes: list[int], redis_url: str) -> list[Timing]:
    """Grows one directory to each number of chunks in `sizes`, and starts a shard on it each time."""
    timings = []
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        config = config_for(directory, max(sizes))
        filled = 0
        for size in sizes:
            names = range(filled, size // _PREFIX_CHUNKS)
            await fill_directory(Path(directory), disk_budget(max(sizes)), names, _PREFIX_CHUNKS, PAGE_BYTES)
            filled = names.stop
            opened_in: list[float] = []
            async with running_shard(config, redis_url, opened_in) as shard:
                serving_at = time.monotonic()
                while (status := await shard.status())["disk"]["unread_slots"]:
                    await asyncio.sleep(0.02)
                await shard.flush()
                seconds = opened_in[0] + time.monotonic() - serving_at
            found = status["disk"]["chunks"]
            print(f"reopened {found:,} chunks in {seconds:.2f} s, {seconds / found * 1e6:.0f} us each")
            timings.append(Timing(found, seconds))
    return timings


def large(parent: Path, chunks: int, real_file: bool) -> large_shard.Figures:
    """A real file has chunks of one page. Without I/O they are as large as they must be to fill 30 TB, up to 3 MB."""
    pages = 1 if real_file else _DRIVE_BYTES // max(chunks, _LARGE_CHUNKS["no-io"]) // PAGE_BYTES
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        drive = MadeUpDrive(directory, chunks, pages * PAGE_BYTES)
        drive.write_manifest()
        if real_file:
            drive.write_file()
        else:
            stack.enter_context(drive.without_io())
        redis = RedisServer(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(redis.stop)
        return asyncio.run(large_shard.measure(drive, redis.url))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the drive to reopen")
    parser.add_argument("--large", choices=_LARGE_CHUNKS, help="a real file, of 8 KB a chunk, or I/O taken out")
    parser.add_argument("--chunks", type=int, help="[default: 100,000; 1 million in a file; 10 million with no I/O]")
    options = parser.parse_args()
    if options.large:
        figures = large(options.dir, options.chunks or _LARGE_CHUNKS[options.large], options.large == "file")
        sys.exit(0 if all(figures.verdicts().values()) else 1)
    chunks = options.chunks or 100_000
    with driving("node") as cluster:
        asyncio.run(chunk_rates(chunks // 2, cluster.redis_url))
        asyncio.run(reopen_times(options.dir, [chunks // part for part in (4, 2, 1)], cluster.redis_url))


if __name__ == "__main__":
    main()
