"""Tiny runs of the benchmarks behind gpu-check, on the shared servers."""

import pytest

from benchmarks import gpu_restore, no_reuse
from benchmarks.gpu_check import logprobs
from benchmarks.server import Server

pytestmark = pytest.mark.e2e


def test_benchmark_gpu_restore(grid):
    """It raises unless each timed request came from the tier that it times."""
    found = gpu_restore.time_kvgrid(Server(grid.url, grid.key), tokens=512, rounds=1)
    assert found.logprob_gap < 1e-3
    assert found.prefix_bytes == 2 * grid.status()["replicas"][0]["chunk_bytes"]


def test_benchmark_no_reuse(grid, plain):
    served = sum(replica["requests_served"] for replica in grid.status()["replicas"])
    ours = no_reuse.Contender(Server(grid.url, grid.key))
    theirs = no_reuse.Contender(Server(plain.url), plain.process.pid)
    load = no_reuse.Load(concurrency=2, prompt_tokens=300, output_tokens=2, rounds=1, seconds=60)
    assert no_reuse.measure(ours, theirs, load).rounds == 1
    assert sum(replica["requests_served"] for replica in grid.status()["replicas"]) >= served + 2 * load.concurrency
    assert plain.healthy()


def test_benchmark_gpu_check(grid):
    """This load fits in HBM, so the check must pass on all but the preemptions, of which it must find none."""
    load = logprobs.Load(sessions=2, prompt_tokens=400, output_tokens=64, tolerance=1e-3)
    checks, _ = logprobs.compare_tiers(Server(grid.url, grid.key), load)
    assert {"Tokens from dram", "Tokens from disk"} <= {check.name for check in checks}
    assert [(check.name, check.value) for check in checks if not check.met] == [
        ("Preempted requests that resumed through the cache", 0)
    ]
