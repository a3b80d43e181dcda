"""Real shard actors with no model: this process stands in for the engine."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvgrid_cache.client.link import ShardLink
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.named_actor import NAMESPACE
from kvgrid_cache.shard.actor import CacheShard
from kvgrid_cache.shard.api import ShardApi, shard_actor
from kvgrid_cache.shard.node import ShardConfig
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import (
    ID_BITS,
    Commit,
    Grant,
    Granted,
    Offset,
    Ping,
    Release,
    Stage,
    Staged,
    Stored,
    socket_address,
)
from tests.e2e.ray_cluster import RayCluster
from tests.support import chunk_of, eventually, keys_of, open_store

IO_THREADS = 8
_CHUNK_TOKENS = 256
_DEADLINE_S = 600


class Reader(NamedTuple):
    """Restores and stores chunks over a shard's socket, as an engine does."""

    link: ShardLink
    arena: Arena
    chunk_bytes: int

    def view(self, offset: Offset) -> memoryview:
        assert isinstance(offset, int)
        return self.arena.view(offset, self.chunk_bytes)

    @asynccontextmanager
    async def leased(self, keys: Sequence[bytes]) -> AsyncIterator[Staged]:
        """Stages a whole prefix, and holds it until the context ends."""
        request = Stage(
            lease=secrets.randbits(ID_BITS),
            keys=list(keys),
            first=0,
            chunk_bytes=self.chunk_bytes,
            chunk_tokens=_CHUNK_TOKENS,
            deadline_s=_DEADLINE_S,
        )
        staged = await self.link.stage(request)
        if staged is None or len(staged.offsets) < len(keys):
            raise RuntimeError(f"a prefix was not restored: {staged and staged.shortfall}")
        yield staged
        self.link.send(staged.arena, Release(staged.lease))

    async def restore(self, keys: Sequence[bytes], tier: Tier) -> int:
        """Stages a whole prefix and releases it. Returns the bytes that came from `tier`."""
        async with self.leased(keys) as staged:
            return staged.tiers.count(tier) * self.chunk_bytes

    async def store(self, keys: Sequence[bytes], payloads: Sequence[memoryview] = ()) -> None:
        """Without `payloads` it commits slots with whatever they hold, since filling them is the engine's work."""
        used_at = time.time_ns()
        done = 0
        while done < len(keys):
            missing = len(keys) - done
            granted = await self.link.call(Grant(missing, self.chunk_bytes, needed=missing, used_at=used_at))
            assert isinstance(granted, Granted)
            for offset, payload in zip(granted.offsets, payloads[done:], strict=False):
                self.view(offset)[:] = payload
            stored = [
                Stored(offset, chunk_of(keys, depth, self.chunk_bytes), used_at)
                for depth, offset in enumerate(granted.offsets, start=done)
            ]
            self.link.send(self.arena.ref.id, Commit(stored))
            done += len(stored)
        if payloads:
            await self.link.call(Ping())  # its answer shows that the shard has taken the commits


async def fill_directory(directory: Path, budget: int, names: range, chunks: int, size: int) -> list[list[bytes]]:
    """Writes a prefix of random chunks for each name, and returns each prefix's keys."""
    store = open_store([directory], dram=chunks * size, disk=budget)
    prefixes: list[list[bytes]] = []

    async def write(keys: list[bytes], depth: int) -> None:
        buffer = store.dram.arena.view(depth * size, size)
        buffer[:] = os.urandom(size)
        if not await store.disk.write(chunk_of(keys, depth, size), used_at=len(prefixes), buffer=buffer):
            raise RuntimeError(f"cannot write to {directory}")

    for name in names:
        keys = keys_of(name, chunks)
        prefixes.append(keys)
        await asyncio.gather(*(write(keys, depth) for depth in range(chunks)))
    await store.flush()
    await store.close()
    return prefixes


@contextmanager
def attached(cluster: RayCluster) -> Iterator[RayCluster]:
    """Moves this thread onto the head node of a running cluster, as a Ray driver."""
    address = cluster.head.address
    with patch.dict(os.environ, cluster.environment), cluster.head.inside():
        try:
            ray.init(f"{address}:6379", _node_ip_address=address, log_to_driver=False, logging_level="error")
            yield cluster
        finally:
            ray.shutdown()


@contextmanager
def driving(head: str, *workers: str) -> Iterator[RayCluster]:
    """Starts a cluster of these nodes, and attaches this thread to the head."""
    cluster = RayCluster()
    try:
        cluster.add_node(head, "--include-dashboard=false")
        for worker in workers:
            cluster.add_node(worker)
        with attached(cluster):
            yield cluster
    finally:
        cluster.close()


def node_id(name: str) -> str:
    """Ray's id of the node that was added to the cluster under this name."""
    nodes: dict[str, str] = {node["Labels"]["kvgrid/subdir"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}
    return nodes[name]


@asynccontextmanager
async def running_shard(
    config: ShardConfig, redis_url: str, opened_in: list[float] | None = None
) -> AsyncIterator[ShardApi]:
    """Appends to `opened_in` the seconds from the actor's start until it serves and the index lists its chunks."""
    actor = shard_actor(config.app, config.node)
    placement = NodeAffinitySchedulingStrategy(config.node, soft=False)
    actor_class = ray.remote(num_cpus=0, name=actor.name, namespace=NAMESPACE, scheduling_strategy=placement)
    handle = actor_class(CacheShard).remote()
    shard = actor.within(None)
    await shard.arena_bytes()  # waits until the actor's process is up
    began = time.monotonic()
    index = IndexAddress(config.app, cluster="benchmark", redis_url=redis_url)
    await shard.ensure(config, index, code_version="", epochs={}, quotas={})
    await shard.flush()
    if opened_in is not None:
        opened_in.append(time.monotonic() - began)
    try:
        yield shard
    finally:
        await shard.stop()
        ray.kill(handle)


@asynccontextmanager
async def reading_from(config: ShardConfig, chunk_bytes: int) -> AsyncIterator[Reader]:
    engine = secrets.randbits(ID_BITS)
    link = ShardLink(socket_address(config.app, config.node), engine)
    running = asyncio.create_task(link.run())
    try:
        await eventually(lambda: link.usable)
        assert link.arena is not None
        with closing(Arena.attach(link.arena, engine)) as arena:
            yield Reader(link, arena, chunk_bytes)
    finally:
        running.cancel()
