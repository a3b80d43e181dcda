"""kvgrid as a contestant: real shards, timed from an engine's request until its answer, checksums included."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import ray

from benchmarks.race.prefix import Prefix
from benchmarks.race.rounds import Contestant, Fetched
from benchmarks.shards import IO_THREADS, Reader, node_id, reading_from, running_shard
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.pool.transport_choice import TransportSetting
from kvgrid_cache.shard.api import shard_actor
from kvgrid_cache.shard.node import Shard, ShardConfig
from kvgrid_cache.shard.pool_member import PoolConfig
from kvgrid_cache.types.chunk import Tier
from tests.e2e.ray_cluster import RayCluster

_INDEX_TIMEOUT_S = 30
_WAY = "checksums on"


async def start_between_nodes(
    name: str, transport: TransportSetting, prefix: Prefix, cluster: RayCluster, holder_name: str, stack: AsyncExitStack
) -> Contestant:
    """Starts a shard on the holder with the prefix in its DRAM, and an empty one here. They end with `stack`."""
    app = secrets.token_hex()
    pool = PoolConfig(transport=transport)
    holding, reading = (
        ShardConfig(app, node, (), _arena_bytes(prefix), disk_bytes=0, io_threads=IO_THREADS, pool=pool)
        for node in (node_id(holder_name), ray.get_runtime_context().get_node_id())
    )
    holding_shard = await stack.enter_async_context(running_shard(holding, cluster.redis_url))
    reading_shard = await stack.enter_async_context(running_shard(reading, cluster.redis_url))
    with cluster.hosts[holder_name].inside():
        async with reading_from(holding, prefix.chunk_bytes) as writer:
            await writer.store(prefix.keys, prefix.source().chunks)
    flushed = await holding_shard.flush()
    assert flushed.mark is not None, "the holder cannot reach Redis"
    await reading_shard.wait_for([flushed.mark], _INDEX_TIMEOUT_S)
    reader = await stack.enter_async_context(reading_from(reading, prefix.chunk_bytes))

    @asynccontextmanager
    async def fetch() -> AsyncIterator[Fetched]:
        async with _restored(reader, prefix, Tier.REMOTE) as fetched:
            yield fetched
        await reading_shard.forget(prefix.keys)
        (peer,) = (await reading_shard.status())["peers"]
        if peer["transport"] != transport or peer["transport_error"]:
            raise RuntimeError(f"{name} did not use {transport}: {peer['transport_error']}")

    return Contestant(name, _WAY, fetch)


async def start_from_disk(name: str, prefix: Prefix, directory: Path, stack: AsyncExitStack) -> Contestant:
    """The shard runs in this process, since Ray has no part in a read from disk. It ends with `stack`."""
    app = secrets.token_hex()
    room = _arena_bytes(prefix)
    config = ShardConfig(app, "node", (str(directory / name),), room, disk_bytes=2 * room, io_threads=IO_THREADS)
    shard = Shard(config, EmbeddedFeed(), lambda node: shard_actor(app, node))
    stack.push_async_callback(shard.close)
    await shard.serve({})
    reader = await stack.enter_async_context(reading_from(config, prefix.chunk_bytes))
    await reader.store(prefix.keys, prefix.source().chunks)
    await shard.flush()
    epochs = itertools.count(1)
    await shard.catch_up({Tier.DRAM: next(epochs)})

    @asynccontextmanager
    async def fetch() -> AsyncIterator[Fetched]:
        async with _restored(reader, prefix, Tier.DISK) as fetched:
            yield fetched
        await shard.catch_up({Tier.DRAM: next(epochs)})

    return Contestant(name, _WAY, fetch)


def _arena_bytes(prefix: Prefix) -> int:
    """An arena that barely held the prefix would narrow the window, which a real one does not."""
    return 2 * (prefix.size + prefix.chunk_bytes)


@asynccontextmanager
async def _restored(reader: Reader, prefix: Prefix, tier: Tier) -> AsyncIterator[Fetched]:
    began = time.perf_counter()
    async with reader.leased(prefix.keys) as staged:
        seconds = time.perf_counter() - began
        if staged.tiers != [tier] * prefix.count:
            raise RuntimeError(f"the prefix did not come from {tier}")
        yield Fetched(seconds, [reader.view(offset) for offset in staged.offsets])
