"""Real shard actors with no model: this process stands in for the engine."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvgrid_cache.actor import CacheShard
from kvgrid_cache.chunk import Tier
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.link import ShardLink
from kvgrid_cache.named_actor import NAMESPACE, shard_name
from kvgrid_cache.protocol import Release, Stage, socket_address
from kvgrid_cache.shard import ShardConfig
from tests.e2e.ray_cluster import RayCluster
from tests.support import chunk_of, eventually, keys_of, open_store


class Reader(NamedTuple):
    link: ShardLink
    chunk_bytes: int

    async def restore(self, keys: Sequence[bytes], tier: Tier) -> int:
        """Stages a whole prefix and lets it go. Returns the bytes that came from `tier`."""
        staged = await self.link.stage(Stage(secrets.randbits(62), list(keys), 0, self.chunk_bytes, 256, 600))
        if staged is None or len(staged.offsets) < len(keys):
            raise RuntimeError(f"a prefix was not restored: {staged and staged.shortfall}")
        self.link.send(staged.arena, Release(staged.lease))
        return staged.tiers.count(tier) * self.chunk_bytes


async def fill_directory(directory: Path, budget: int, prefixes: int, chunks: int, size: int) -> list[list[bytes]]:
    """Writes random chunks, and returns each prefix's keys."""
    store, written = open_store([directory], dram=size + 4096, disk=budget), []
    buffer = store.dram.arena.view(0, size)
    for name in range(prefixes):
        written.append(keys := keys_of(name, chunks))
        for depth in range(chunks):
            buffer[:] = os.urandom(size)
            if not await store.disk.write(chunk_of(keys, depth, size), name, buffer):
                raise RuntimeError(f"cannot write to {directory}")
    await store.flush()
    await store.close()
    return written


@contextmanager
def driving(*nodes: str) -> Iterator[Any]:
    """Starts a cluster of these nodes, and moves this thread onto the first as a Ray driver."""
    cluster = RayCluster()
    try:
        for node in nodes:
            cluster.add_node(node, *([] if cluster.hosts else ["--include-dashboard=false"]))
        os.environ.update(cluster.environment)
        with cluster.head.inside():
            address = cluster.head.address
            ray.init(f"{address}:6379", _node_ip_address=address, log_to_driver=False, logging_level="error")
            yield cluster
    finally:
        ray.shutdown()
        cluster.close()


@asynccontextmanager
async def running_shard(config: ShardConfig, redis_url: str) -> AsyncIterator[Any]:
    placement = NodeAffinitySchedulingStrategy(config.node, soft=False)
    options = {"name": shard_name(config.app, config.node), "namespace": NAMESPACE, "scheduling_strategy": placement}
    actor = ray.remote(num_cpus=0, **options)(CacheShard).remote()
    await actor.ensure.remote(config, IndexAddress(config.app, "benchmark", redis_url), "", {})
    try:
        yield actor
    finally:
        await actor.stop.remote()
        ray.kill(actor)


@asynccontextmanager
async def reading_from(config: ShardConfig, chunk_bytes: int) -> AsyncIterator[Reader]:
    link = ShardLink(socket_address(config.app, config.node), secrets.randbits(62))
    running = asyncio.create_task(link.run())
    try:
        await eventually(lambda: link.usable)
        yield Reader(link, chunk_bytes)
    finally:
        running.cancel()
