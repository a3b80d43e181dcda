"""The time of one routing decision and the mirror's memory, with the real router over a simulated index."""

import argparse
import asyncio
import itertools
import math
import random
import time
import tracemalloc
from collections import defaultdict
from statistics import quantiles
from typing import NamedTuple

from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.feed import Info, ReplicaInfo, ShardInfo, Update
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import KEY_BYTES, split_keys
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Router

_TOKENS = 128_000
_CHUNK_TOKENS = 256
_BLOCK_TOKENS = 16
_CHUNKS = _TOKENS // _CHUNK_TOKENS
_PREAMBLE_CHUNKS = 16
"""All sessions start with the same chunks."""
_CHUNK_BYTES = 32 << 20
_SHARD_RATES = {Tier.DISK.value: 5e9, Tier.REMOTE.value: 3e9}
_REPLICA = ReplicaInfo(PrefillCost(seconds_per_token=3e-5, doubling_tokens=26624), load_rate=50e9)


class Routing(NamedTuple):
    """The size of the index, and the time of each decision over it."""

    indexed_chunks: int
    mirror_bytes: int
    decisions_ms: list[float]


async def publish(sessions: list[bytes], candidates: list[Candidate], rng: random.Random) -> EmbeddedFeed:
    """Every chunk is on some node's disk. One session in four is also in a DRAM, and one in eight in an HBM."""
    nodes = sorted({candidate.node for candidate in candidates})
    held: defaultdict[str, defaultdict[Tier, set[bytes]]] = defaultdict(lambda: defaultdict(set))
    disk_nodes: dict[bytes, str] = {}
    for number, session in enumerate(sessions):
        keys = split_keys(session)
        replica, node = rng.choice(candidates)
        for key in keys:
            disk_node = disk_nodes.setdefault(key, rng.choice(nodes))
            held[disk_node][Tier.DISK].add(key)
        held[node][Tier.DRAM].update(keys[:_PREAMBLE_CHUNKS] if number % 4 else keys)
        held[replica][Tier.HBM].update(keys[:_PREAMBLE_CHUNKS] if number % 8 else keys)
    infos: dict[str, Info] = {node: ShardInfo(node, node, 1, _SHARD_RATES) for node in nodes}
    infos |= {replica: _REPLICA for replica, _ in candidates}
    feed = EmbeddedFeed()
    for owner, info in infos.items():
        added = {tier: b"".join(keys) for tier, keys in held[owner].items()}
        await feed.append(Update(owner, boot=1, version=1, info=info, added=added))
    return feed


async def measure(chunks: int, replicas: int, nodes: int, decisions: int = 1000) -> Routing:
    rng = random.Random(0)
    candidates = [Candidate(f"replica-{number}", f"node-{number % nodes}") for number in range(replicas)]
    preamble = rng.randbytes(KEY_BYTES * _PREAMBLE_CHUNKS)
    own_chunks = _CHUNKS - _PREAMBLE_CHUNKS
    sessions = [preamble + rng.randbytes(KEY_BYTES * own_chunks) for _ in range(math.ceil(chunks / own_chunks))]
    mirror = Mirror(await publish(sessions, candidates, rng), clock=lambda: 0.0)
    tracemalloc.start()
    await mirror.step()
    mirror_bytes, _peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    router = Router("cache_aware", mirror, LoadBook(), always_restore=False)
    times_ms = []
    for session in itertools.islice(itertools.cycle(sessions), decisions):
        # No earlier request had these blocks, so the search for the turn before takes as long as it can.
        blocks = split_keys(rng.randbytes(KEY_BYTES * _TOKENS // _BLOCK_TOKENS))
        prompt = Prompt(_TOKENS, split_keys(session), _CHUNK_TOKENS, _CHUNK_BYTES, blocks)
        began = time.perf_counter()
        decision = router.decide(prompt, candidates)
        booking = router.book(prompt, decision, decision.ranking[0])
        times_ms.append(1000 * (time.perf_counter() - began))
        router.loads.finished(booking)
        if decision.forecast.cached_chunks != _CHUNKS:
            raise RuntimeError("the router did not see the whole prefix")
    percentiles = quantiles(times_ms, n=100)
    print(
        f"{len(mirror):,} chunks, {replicas} replicas on {nodes} nodes: median {percentiles[49]:.2f} ms, "
        f"p99 {percentiles[98]:.2f} ms, mirror {mirror_bytes / len(mirror):.0f} bytes a chunk"
    )
    return Routing(len(mirror), mirror_bytes, times_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 64])
    options = parser.parse_args()
    for chunks, nodes in itertools.product(options.chunks, options.nodes):
        asyncio.run(measure(chunks, options.replicas, nodes))


if __name__ == "__main__":
    main()
