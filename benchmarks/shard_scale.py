"""A shard actor's own work: chunks a second with next to no I/O, and the time to reopen a directory. Needs root."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import ray

from benchmarks.shards import driving, fill_directory, reading_from, running_shard
from kvgrid_cache.chunk import PAGE_BYTES, Tier
from kvgrid_cache.protocol import Ping
from kvgrid_cache.shard import ShardConfig
from tests.support import keys_of

_PREFIX_CHUNKS = 250
_DRAM = 16 * _PREFIX_CHUNKS * PAGE_BYTES


def config_for(directory: str, chunks: int) -> ShardConfig:
    node = ray.get_runtime_context().get_node_id()
    return ShardConfig("scale", node, (directory,), _DRAM, 3 * chunks * PAGE_BYTES, io_threads=8)


async def chunk_rates(chunks: int, redis_url: str) -> None:
    """One-page chunks in tmpfs pass through everything: the socket, the threads, eviction and the index."""
    prefixes = [keys_of(name, _PREFIX_CHUNKS) for name in range(chunks // _PREFIX_CHUNKS)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        config = config_for(directory, chunks)
        async with running_shard(config, redis_url) as shard, reading_from(config, PAGE_BYTES) as reader:
            began = time.monotonic()
            for number, keys in enumerate(prefixes, 1):
                await reader.store(keys)
                if not number % 8:  # or it would outrun the shard, which would drop writes
                    await shard.flush.remote()
            await reader.link.call(Ping())
            await shard.flush.remote()
            written = (await shard.status.remote())["writes"]["done"]
            print(f"stored: {written / (time.monotonic() - began):,.0f} chunks/s, {written:,} of {chunks:,}")
            began = time.monotonic()
            read = sum([await reader.restore(keys, Tier.DISK) for keys in prefixes]) // PAGE_BYTES
            print(f"restored: {read / (time.monotonic() - began):,.0f} chunks/s, {read:,} of {chunks:,} from the file")


async def reopen_times(parent: Path, chunks: int, redis_url: str) -> None:
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        config, filled = config_for(directory, chunks), 0
        for prefixes in (chunks // _PREFIX_CHUNKS // part for part in (4, 2, 1)):
            await fill_directory(
                Path(directory), config.disk_bytes, range(filled, prefixes), _PREFIX_CHUNKS, PAGE_BYTES
            )
            filled, opened_in = prefixes, list[float]()
            async with running_shard(config, redis_url, opened_in) as shard:
                found = (await shard.status.remote())["disk"]["chunks"]
            print(f"reopened {found:,} chunks in {opened_in[0]:.2f} s, {opened_in[0] / found * 1e6:.0f} us each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the drive to reopen")
    parser.add_argument("--chunks", type=int, default=100_000)
    options = parser.parse_args()
    with driving("node") as cluster:
        asyncio.run(chunk_rates(options.chunks // 2, cluster.redis_url))
        asyncio.run(reopen_times(options.dir, options.chunks, cluster.redis_url))


if __name__ == "__main__":
    main()
