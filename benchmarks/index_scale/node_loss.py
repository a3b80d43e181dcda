"""How many hit tokens the loss of one node costs, with the planner's simulated pool and the real placement."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.index_scale.cluster import PROMPT_CHUNKS
from benchmarks.index_scale.index import CHUNK_TOKENS
from kvgrid.tools.plan.simulated_pool import Cluster, SimulatedPool
from kvgrid_cache.policy.homes import Home, choose_homes
from kvgrid_cache.types.keys import KEY_BYTES, split_keys
from kvgrid_cache.types.rates import PrefillCost

_PREAMBLES_CHUNKS = (8, 24, 48, 80)
_FIRST_TURN_CHUNKS = 40
_TURN_CHUNKS = 24
"""A turn adds up to so many chunks."""
_MOVING_SHARE = 0.2
"""Of all turns, those that go to another node than the turn before."""
_REWRITING_SHARE = 0.3
"""Of all turns, those that change the last chunk of the turn before."""
_DRAM_CHUNKS = 2 * PROMPT_CHUNKS
_POPULAR_ARENAS = 10
"""A chunk that is in so many nodes' DRAM is part of a system prompt."""
_AMPLE_CHUNKS = 1 << 20

Turn = tuple[str, list[bytes]]
"""A session's name, and the keys of one of its prompts."""


class NodeLoss(NamedTuple):
    """Shares of all hit tokens. A hit ends at its first chunk that only the lost node had."""

    scattered: float
    """The mean over the nodes, if each chunk is placed by its own key, and only drives count."""
    in_runs: float
    """The same with runs."""
    worst_node: float
    """With runs, for the node whose loss costs most. A system prompt survives, since many nodes have it in DRAM."""
    drives_per_hit: float
    """The median number of nodes whose drives a hit lies on."""
    fullest_node: float
    """Its chunks, over those of the mean node."""


def agent_turns(sessions: int, rng: random.Random) -> Iterator[Turn]:
    """All sessions run at once. Each starts with one of a few system prompts, and grows to 128,000 tokens."""

    def new_keys(count: int) -> list[bytes]:
        return split_keys(rng.randbytes(KEY_BYTES * count))

    preambles = [new_keys(count) for count in _PREAMBLES_CHUNKS]
    prompts = {str(number): rng.choice(preambles) + new_keys(_FIRST_TURN_CHUNKS) for number in range(sessions)}
    while prompts:
        name = rng.choice(list(prompts))
        keys = prompts.pop(name)
        yield name, keys
        if len(keys) < PROMPT_CHUNKS:
            kept = keys[:-1] if rng.random() < _REWRITING_SHARE else keys
            prompts[name] = (kept + new_keys(rng.randint(1, _TURN_CHUNKS)))[:PROMPT_CHUNKS]


def measure(turns: Iterable[Turn], nodes: int, min_hit_chunks: int) -> NodeLoss:
    """Only hits of at least `min_hit_chunks` count. No drive is ever full."""
    pool = SimulatedPool(_cluster(nodes))
    homes = [Home(replica.node, replica.node, weight=1) for replica in pool.replicas]
    scattered_node: dict[bytes, str] = {}
    rng = random.Random(0)
    replica_by_session = {}
    lost_if_scattered: Counter[str] = Counter()
    lost_in_runs: Counter[str] = Counter()
    lost_despite_dram: Counter[str] = Counter()
    hit_chunks = 0
    drive_counts = []
    for used_at, (session, keys) in enumerate(turns, start=1):
        hit = [key for key in keys if key in scattered_node]
        if len(hit) >= min_hit_chunks:
            disk_nodes = [pool.disk_node[key] for key in hit]
            is_popular = [len(pool.dram_nodes.get(key, ())) >= _POPULAR_ARENAS for key in hit]
            only_nodes = [None if popular else node for popular, node in zip(is_popular, disk_nodes, strict=True)]
            hit_chunks += len(hit)
            drive_counts.append(len(set(disk_nodes)))
            lost_if_scattered.update(_lost_chunks([scattered_node[key] for key in hit]))
            lost_in_runs.update(_lost_chunks(disk_nodes))
            lost_despite_dram.update(_lost_chunks(only_nodes))
        if session not in replica_by_session or rng.random() < _MOVING_SHARE:
            replica_by_session[session] = rng.choice(pool.replicas)
        pool.use(replica_by_session[session], keys, hbm_hit_chunks=0, used_at=used_at)
        scattered_node |= {key: choose_homes(key, homes, 1)[0] for key in keys[len(hit) :]}
    if not hit_chunks:
        raise RuntimeError(f"no request hits {min_hit_chunks} chunks")
    return NodeLoss(
        scattered=lost_if_scattered.total() / nodes / hit_chunks,
        in_runs=lost_in_runs.total() / nodes / hit_chunks,
        worst_node=max(lost_despite_dram.values(), default=0) / hit_chunks,
        drives_per_hit=median(drive_counts),
        fullest_node=max(Counter(pool.disk_node.values()).values()) * nodes / len(pool.disk_node),
    )


def _lost_chunks(nodes: Sequence[str | None]) -> dict[str, int]:
    """By node: the chunks from its first to the end. `nodes` has the node of each chunk of a hit."""
    return {node: len(nodes) - nodes.index(node) for node in set(nodes) if node is not None}


def _cluster(nodes: int) -> Cluster:
    """A chunk counts as one byte, and no speed matters."""
    return Cluster(
        nodes=nodes,
        replicas_per_node=1,
        chunk_tokens=CHUNK_TOKENS,
        chunk_bytes=1,
        hbm_tokens=0,
        dram_bytes=_DRAM_CHUNKS,
        disk_bytes=_AMPLE_CHUNKS,
        disk_bytes_per_s=1,
        network_bytes_per_s=1,
        load_bytes_per_s=1,
        prefill=PrefillCost(1, 1),
    )
