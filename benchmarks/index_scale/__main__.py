"""Judges the index, the router and placement at 100 simulated nodes and 100 million chunks. It needs 2.5 GB."""

import argparse
import asyncio
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from benchmarks.index_scale import index, node_loss
from benchmarks.index_scale.cluster import PROMPT_CHUNKS
from kvgrid.tools.plan.options import PlanOptions
from kvgrid.tools.plan.simulation import chunk_keys
from kvgrid.tools.plan.traffic import Traffic
from kvgrid.tools.up.processes import Processes
from kvgrid.tools.up.services import start_redis

_MS_PER_S = 1000
_BYTES_PER_MB = 10**6
_LONG_HIT_CHUNKS = PROMPT_CHUNKS * 9 // 10
_STALL_MS = 50


class Figure(NamedTuple):
    """One line of the report."""

    name: str
    value: float
    unit: str
    limit: float | None = None
    """The value must be below it."""

    def __str__(self) -> str:
        line = f"{self.name:<66}{self.value:>12,.2f} {self.unit:<8}"
        if self.limit is None:
            return line.rstrip()
        return f"{line} under {self.limit:,g}: {'met' if self.value < self.limit else 'MISSED'}"


def index_figures(results: index.IndexResults, chunks: int, nodes: int) -> Iterator[Figure]:
    publishing = results.publishing
    yield Figure("A shard publishes all its chunks", publishing.cpu_s, "CPU s")
    yield Figure("  its longest stall", publishing.longest_stall_s * _MS_PER_S, "ms", _STALL_MS)
    yield Figure("  its memory for each chunk", publishing.peak_bytes * nodes / chunks, "bytes", 30)
    yield Figure("Redis's memory", results.redis_bytes / _BYTES_PER_MB, "MB")
    loading = results.loading
    yield Figure(f"A mirror loads {results.indexed_chunks:,} chunks", loading.cpu_s, "CPU s")
    yield Figure("  its longest stall", loading.longest_stall_s * _MS_PER_S, "ms", _STALL_MS)
    yield Figure("  its peak memory", loading.peak_bytes / _BYTES_PER_MB, "MB", 1000)
    yield Figure("  it then applies, in a CPU second", results.changes_per_s / 1e6, "million changes")
    yield Figure("  it forgets a shard", results.leaving_s * _MS_PER_S, "ms", _STALL_MS)
    for replicas, times_s in results.decisions_s.items():
        yield Figure(f"A routing decision over {replicas} replicas, median", median(times_s) * _MS_PER_S, "ms", 1)
        yield Figure("  p99", quantiles(times_s, n=100)[-1] * _MS_PER_S, "ms")


def loss_figures(loss: node_loss.NodeLoss) -> Iterator[Figure]:
    yield Figure("Hit tokens lost with one node's drives, mean", 100 * loss.in_runs, "%", 10)
    yield Figure("  if chunks were scattered one by one", 100 * loss.scattered, "%")
    yield Figure("  for the worst node, if system prompts survive in DRAM", 100 * loss.worst_node, "%", 10)
    yield Figure("Nodes whose drives a hit lies on, median", loss.drives_per_hit, "")
    yield Figure("The fullest node's chunks, over the mean", loss.fullest_node, "")


def _turns(trace: str | None, sessions: int) -> Iterator[node_loss.Turn]:
    if trace is None:
        return node_loss.agent_turns(sessions, random.Random(0))
    requests = Traffic(PlanOptions.parse({"trace": trace, "sessions": sessions})).requests(index.CHUNK_TOKENS)
    return ((request.session or "", chunk_keys(request, index.CHUNK_TOKENS)[:PROMPT_CHUNKS]) for request in requests)


def _measure_index(chunks: int, nodes: int, replicas: list[int]) -> index.IndexResults:
    with tempfile.TemporaryDirectory() as directory:
        processes = Processes(Path(directory))
        try:
            redis_url = start_redis(processes, Path(directory))
            if redis_url is None:
                raise SystemExit("This benchmark needs redis-server on PATH.")
            return asyncio.run(index.measure(redis_url, chunks, nodes, replicas, decisions=1000))
        finally:
            processes.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["index", "loss"])
    parser.add_argument("--chunks", type=int, default=100_000_000)
    parser.add_argument("--nodes", type=int, default=100)
    parser.add_argument("--replicas", type=int, nargs="+", default=[100, 800])
    parser.add_argument("--sessions", type=int, default=300)
    parser.add_argument("--trace", help="Sessions for the loss of a node, in place of made-up ones.")
    options = parser.parse_args()
    if options.trace and options.only == "index":
        parser.error("--trace is for the loss of a node, which --only index leaves out")
    print(f"Simulated: {options.nodes} nodes, and prompts of {PROMPT_CHUNKS * index.CHUNK_TOKENS:,} tokens.")
    if options.only != "loss":
        results = _measure_index(options.chunks, options.nodes, options.replicas)
        print(*index_figures(results, options.chunks, options.nodes), sep="\n")
    if options.only != "index":
        loss = node_loss.measure(_turns(options.trace, options.sessions), options.nodes, _LONG_HIT_CHUNKS)
        print(*loss_figures(loss), sep="\n")


if __name__ == "__main__":
    main()
