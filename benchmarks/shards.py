"""Real shard actors with no model: this process stands in for the engine."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvgrid_cache.client.link import ShardLink
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.named_actor import NAMESPACE, shard_name
from kvgrid_cache.shard.actor import CacheShard
from kvgrid_cache.shard.node import ShardConfig
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Commit, Grant, Granted, Release, Stage, Stored, socket_address
from tests.e2e.ray_cluster import RayCluster
from tests.support import chunk_of, eventually, keys_of, open_store


class Reader(NamedTuple):
    """Restores and stores chunks over a shard's socket, as an engine does."""

    link: ShardLink
    chunk_bytes: int

    async def restore(self, keys: Sequence[bytes], tier: Tier) -> int:
        """Stages a whole prefix and lets it go. Returns the bytes that came from `tier`."""
        staged = await self.link.stage(Stage(secrets.randbits(62), list(keys), 0, self.chunk_bytes, 256, 600))
        if staged is None or len(staged.offsets) < len(keys):
            raise RuntimeError(f"a prefix was not restored: {staged and staged.shortfall}")
        self.link.send(staged.arena, Release(staged.lease))
        return staged.tiers.count(tier) * self.chunk_bytes

    async def store(self, keys: Sequence[bytes]) -> None:
        """Commits slots with whatever they hold, since filling them is the engine's work."""
        assert self.link.arena is not None
        used_at, done = time.time_ns(), 0
        while missing := len(keys) - done:
            granted = await self.link.call(Grant(missing, self.chunk_bytes, missing, used_at))
            assert isinstance(granted, Granted)
            places = enumerate(granted.offsets, done)
            stored = [Stored(offset, chunk_of(keys, depth, self.chunk_bytes), used_at) for depth, offset in places]
            self.link.send(self.link.arena.id, Commit(stored))
            done += len(stored)


async def fill_directory(directory: Path, budget: int, names: range, chunks: int, size: int) -> list[list[bytes]]:
    """Writes random chunks, and returns each prefix's keys."""
    store, written = open_store([directory], dram=chunks * size, disk=budget), list[list[bytes]]()

    async def write(keys: list[bytes], depth: int) -> None:
        buffer = store.dram.arena.view(depth * size, size)
        buffer[:] = os.urandom(size)
        if not await store.disk.write(chunk_of(keys, depth, size), len(written), buffer):
            raise RuntimeError(f"cannot write to {directory}")

    for name in names:
        written.append(keys := keys_of(name, chunks))
        await asyncio.gather(*(write(keys, depth) for depth in range(chunks)))
    await store.flush()
    await store.close()
    return written


@contextmanager
def attached(cluster: Any) -> Iterator[Any]:
    """Moves this thread onto the head node of a running cluster, as a Ray driver."""
    address = cluster.head.address
    with patch.dict(os.environ, cluster.environment), cluster.head.inside():
        try:
            ray.init(f"{address}:6379", _node_ip_address=address, log_to_driver=False, logging_level="error")
            yield cluster
        finally:
            ray.shutdown()


@contextmanager
def driving(*nodes: str) -> Iterator[Any]:
    """Starts a cluster of these nodes, and attaches this thread to the first."""
    cluster = RayCluster()
    try:
        for node in nodes:
            cluster.add_node(node, *([] if cluster.hosts else ["--include-dashboard=false"]))
        with attached(cluster):
            yield cluster
    finally:
        cluster.close()


@asynccontextmanager
async def running_shard(
    config: ShardConfig, redis_url: str, opened_in: list[float] | None = None
) -> AsyncIterator[Any]:
    """Appends to `opened_in` the seconds from the actor's start until it serves and the index lists its chunks."""
    placement = NodeAffinitySchedulingStrategy(config.node, soft=False)
    options = {"name": shard_name(config.app, config.node), "namespace": NAMESPACE, "scheduling_strategy": placement}
    actor = ray.remote(num_cpus=0, **options)(CacheShard).remote()
    await actor.stop.remote()  # there is nothing to stop, but its process is up after this
    began = time.monotonic()
    index = IndexAddress(config.app, "benchmark", redis_url)
    await actor.ensure.remote(config, index, code_version="", epochs={}, quotas={})
    await actor.flush.remote()
    if opened_in is not None:
        opened_in.append(time.monotonic() - began)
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
