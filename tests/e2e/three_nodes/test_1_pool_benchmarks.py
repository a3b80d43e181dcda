"""Tiny runs of the benchmarks in which an engine restores from other nodes."""

import pytest

from benchmarks import slow_holder, split
from benchmarks.holder import RemoteTier
from tests.e2e.harness import hits
from tests.e2e.three_nodes.conftest import by_node
from tests.support import wait_for

pytestmark = pytest.mark.e2e
LENGTH = 2048


@pytest.fixture
def tier(cluster, arguments):
    """Uses the deployment of test_1_pool.py, or deploys if that file did not run."""
    if not cluster.healthy():
        cluster.deploy(**arguments)
        cluster.ready()
    wait_for(lambda: len(cluster.status()["shards"]) == len(cluster.hosts) and cluster.flush()["indexed"])
    holders = [host for name, host in cluster.hosts.items() if name != "a"]
    yield RemoteTier(cluster, "tiny", by_node(cluster, "replicas")["a"]["id"], holders)
    cluster.assert_idle()


def test_benchmark_split(tier):
    ((only_round,),) = split.measure(tier, LENGTH, speeds=[4], repeats=1).values()
    assert hits(only_round.recomputed.answer) == 0
    assert hits(only_round.restored.answer) == LENGTH
    assert only_round.restored.gap_to(only_round.chosen) < 1e-3
    assert only_round.logprob_gap < 1e-3


def test_benchmark_slow_holder(tier):
    results = slow_holder.measure(tier, LENGTH + 8, requests=2)
    remote = {
        name: sum(trial.held.answer["kvgrid"]["cached"]["remote"] for trial in trials)
        for name, trials in results.items()
    }
    assert list(remote) == ["healthy", "5 MB/s", "frozen"]
    assert remote["healthy"] > 0
    assert remote["frozen"] == 0
    for trials in results.values():
        assert [hits(trial.cold.answer) for trial in trials] == [0, 0]
        assert max(trial.logprob_gap for trial in trials) < 1e-3
