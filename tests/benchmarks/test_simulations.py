"""Tiny runs of the benchmarks that need no cluster."""

import random

import pytest

from benchmarks import eviction, routing
from benchmarks.index_scale import __main__ as index_scale
from kvgrid.tools.traces.reader import Trace
from tests.trace_samples import lines, row, write_sessions


def test_benchmark_eviction(tmp_path):
    """Each session has turns of 8, 10 and 12 blocks and 7 more tokens, so 18 of its blocks can hit."""
    trace = Trace(write_sessions(tmp_path / "trace", count=4, turns=3))
    results = eviction.measure(trace, [1024, 1 << 20], chunk_tokens=64, sessions=4)
    ample = results[1 << 20]
    assert ample.lru == pytest.approx(100 * 18 * 64 / (30 * 64 + 3 * 7))
    assert list(ample.gains.values()) == [0] * 6
    assert results[1024].lru < ample.lru


def test_the_eviction_benchmark_credits_a_policy_that_keeps_a_live_session(tmp_path):
    """Between a session's second and third turns comes a request that fills the cache."""
    session = [1, 2]
    (tmp_path / "trace.jsonl").write_text(
        lines(row(0, session), row(1000, session), row(2000, [3, 4]), row(3000, session))
    )
    (rates,) = eviction.measure(Trace(tmp_path / "trace.jsonl"), [1024], chunk_tokens=512, sessions=1).values()
    assert rates.lru == 25
    assert set(rates.gains.values()) == {25}


async def test_benchmark_routing():
    """The index holds a preamble of 16 chunks, and three sessions of 484 more. A decision that misses any raises."""
    result = await routing.measure(chunks=1000, replicas=4, nodes=2, decisions=6)
    assert result.indexed_chunks == 16 + 3 * 484
    assert result.mirror_bytes > 32 * result.indexed_chunks
    assert len(result.decisions_ms) == 6


async def test_benchmark_index_scale(redis_server):
    """There are enough chunks for the mirror's compact rows. A decision that misses any raises."""
    results = await index_scale.index.measure(redis_server.url, chunks=60_000, nodes=4, replicas=[2, 8], decisions=3)
    assert results.indexed_chunks == pytest.approx(60_000, rel=0.03)
    assert {count: len(times) for count, times in results.decisions_s.items()} == {2: 3, 8: 3}
    loss = index_scale.node_loss.measure(index_scale.node_loss.agent_turns(2, random.Random(0)), 100, 450)
    assert loss.in_runs < 0.1 < 0.7 < loss.scattered
    assert 4 <= loss.drives_per_hit <= 8
    figures = [*index_scale.index_figures(results, 60_000, 4), *index_scale.loss_figures(loss)]
    assert sum(str(figure).endswith(("met", "MISSED")) for figure in figures) == 9
