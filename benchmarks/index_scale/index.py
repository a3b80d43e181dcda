"""Runs a real publisher, Redis, mirror and router over a simulated cluster.

Times are the CPU time of the event loop's thread, so other work on the machine hardly changes them.
"""

import asyncio
import gc
import itertools
import random
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import psutil
from redis import Redis

from benchmarks.index_scale.cluster import BOOT, PROMPT_CHUNKS, SimulatedCluster
from kvgrid_cache.index.backlog import BATCH_KEYS
from kvgrid_cache.index.feed import ShardInfo, Update, shard_owner
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.index.publisher import Publisher
from kvgrid_cache.index.redis_feed import RedisFeed
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import KEY_BYTES
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.routers import Routers

CHUNK_TOKENS = 256
_BLOCKS_PER_CHUNK = 16
_CHUNK_BYTES = 32 << 20
_TICK_S = 0.001
_CHURN_KEYS = 100
"""An update adds so many chunks, and evicts as many."""
_UPDATES_PER_READ = 20


@dataclass(slots=True)
class Usage:
    """What some work took of this process."""

    cpu_s: float = 0.0
    longest_stall_s: float = 0.0
    """For how long the event loop did not get to a timer that was due."""
    peak_bytes: int = 0
    """The growth of the resident memory."""


class IndexResults(NamedTuple):
    """The figures of one run."""

    publishing: Usage
    """One shard's, for all of its chunks."""
    redis_bytes: int
    loading: Usage
    indexed_chunks: int
    decisions_s: dict[int, list[float]]
    """By the number of candidates."""
    changes_per_s: float
    leaving_s: float


@asynccontextmanager
async def _watched() -> AsyncIterator[Usage]:
    gc.collect()  # or the work would be charged for a collection that its preparation has made due
    usage = Usage()
    process = psutil.Process()
    bytes_before = process.memory_info().rss
    began = ticked = time.thread_time()

    def tick() -> None:
        nonlocal ticked
        usage.longest_stall_s = max(usage.longest_stall_s, time.thread_time() - ticked)
        usage.peak_bytes = max(usage.peak_bytes, process.memory_info().rss - bytes_before)
        ticked = time.thread_time()

    async def keep_ticking() -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            tick()

    ticking = asyncio.create_task(keep_ticking())
    try:
        yield usage
    finally:
        ticking.cancel()
        tick()
        usage.cpu_s = time.thread_time() - began


async def _publish_one_shard(feed: RedisFeed, chunks: int) -> Usage:
    def key_batches() -> Iterator[bytes]:
        rng = random.Random(0)
        for start in range(0, chunks, BATCH_KEYS):
            yield rng.randbytes(KEY_BYTES * min(BATCH_KEYS, chunks - start))

    publisher = Publisher(feed, "alone", lambda: ShardInfo("alone", "alone", 1), lambda: {Tier.DISK: key_batches()})
    background = Background()
    async with _watched() as usage:
        background.spawn(publisher.run())
        mark = await publisher.sync()
    await background.close()
    await publisher.leave()
    if mark is None:
        raise RuntimeError(f"cannot publish: {publisher.error}")
    return usage


async def _catch_up(mirror: Mirror, cluster: SimulatedCluster) -> None:
    for mark in cluster.marks:
        await mirror.wait_for(mark)


async def _time_decisions(
    routers: Routers, cluster: SimulatedCluster, candidates: Sequence[Candidate], count: int
) -> list[float]:
    """Before each decision, another gateway reports its loads, and a shard and a replica their speeds."""
    router = routers.add(f"{len(candidates)} replicas")
    # No earlier request ended at these blocks, so the search for the turn before takes as long as it can.
    blocks = cluster.new_keys(PROMPT_CHUNKS * _BLOCKS_PER_CHUNK)
    rng = random.Random(0)
    times_s = []
    for keys, gateway in itertools.islice(
        zip(itertools.cycle(cluster.sessions), itertools.cycle(cluster.gateways)), count
    ):
        owners = (gateway, rng.choice(candidates).replica, shard_owner(rng.choice(cluster.nodes)))
        await routers.mirror.apply(*(cluster.next_update(owner, {}, {}) for owner in owners))
        blocks[-1:] = cluster.new_keys(1)
        prompt = Prompt(PROMPT_CHUNKS * CHUNK_TOKENS, keys, CHUNK_TOKENS, _CHUNK_BYTES, blocks, may_split=True)
        began = time.thread_time()
        decision = router.decide(prompt, router.heard_from(candidates))
        booking = router.book(prompt, decision, decision.ranking[0])
        times_s.append(time.thread_time() - began)
        router.loads.finished(booking)
        if decision.forecast.cached_chunks != PROMPT_CHUNKS:
            raise RuntimeError("the router did not see the whole prefix")
    return times_s


async def _changes_per_s(mirror: Mirror, cluster: SimulatedCluster, reads: int) -> float:
    owners = itertools.cycle(map(shard_owner, cluster.nodes))
    last_added: dict[str, bytes] = {}
    changes = 0
    took_s = 0.0
    for _ in range(reads):
        updates = []
        for owner in itertools.islice(owners, _UPDATES_PER_READ):
            removed = last_added.get(owner, b"")
            added = last_added[owner] = b"".join(cluster.new_keys(_CHURN_KEYS))
            updates.append(cluster.next_update(owner, {Tier.DISK: added}, {Tier.DISK: removed}))
            changes += len(added + removed) // KEY_BYTES
        began = time.thread_time()
        await mirror.apply(*updates)
        took_s += time.thread_time() - began
    return changes / took_s


async def _time_leaving(mirror: Mirror, cluster: SimulatedCluster) -> float:
    owner = mirror.owners[shard_owner(cluster.nodes[-1])]
    began = time.thread_time()
    await mirror.apply(Update(owner.name, BOOT, owner.version + 1, info=None))
    return time.thread_time() - began


async def measure(redis_url: str, chunks: int, nodes: int, replicas: Sequence[int], decisions: int) -> IndexResults:
    """The cluster has the greatest number of `replicas`. The router is timed for a model with each number."""
    feed = RedisFeed(redis_url, "benchmark", "simulated")
    cluster = SimulatedCluster(feed, chunks, nodes, max(replicas))
    routers = Routers("gateway", feed, "cache_aware", always_restore=False, clock=lambda: 0.0)
    mirror = routers.mirror
    try:
        publishing = await _publish_one_shard(feed, chunks // nodes)
        async with asyncio.TaskGroup() as tasks:
            heartbeats = tasks.create_task(cluster.keep_alive())
            await cluster.fill()
            with Redis.from_url(redis_url, protocol=2) as client:
                redis_bytes = client.info("memory")["used_memory"]
            async with _watched() as loading:
                following = tasks.create_task(mirror.run())
                await _catch_up(mirror, cluster)
            async with cluster.publishing:  # no heartbeat is under way, so the mirror can be given the next updates
                heartbeats.cancel()
            await _catch_up(mirror, cluster)
            following.cancel()
    finally:
        await feed.close()
    return IndexResults(
        publishing,
        redis_bytes,
        loading,
        indexed_chunks=len(mirror),
        decisions_s={
            count: await _time_decisions(routers, cluster, cluster.candidates[:count], decisions) for count in replicas
        },
        changes_per_s=await _changes_per_s(mirror, cluster, reads=max(1, decisions // 10)),
        leaving_s=await _time_leaving(mirror, cluster),
    )
