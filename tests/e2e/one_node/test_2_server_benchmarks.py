"""Tiny runs of the benchmarks that need one server."""

import asyncio
import re
from contextlib import contextmanager
from itertools import pairwise

import pytest
from tokenizers import Tokenizer

from benchmarks import follow_up, pipeline, request_path, restart
from benchmarks.hostile import __main__ as hostile
from benchmarks.hostile.bodies import Hostile, depth_behind_a_duplicate_key, malformed_messages
from benchmarks.hostile.target import Target
from benchmarks.server import Server
from tests.e2e.harness import tiers, tokens

pytestmark = pytest.mark.e2e


def test_benchmark_follow_up(grid, tiny_model):
    messages = follow_up.chat_of(Tokenizer.from_file(str(tiny_model / "tokenizer.json")), tokens=600, follow_ups=1)
    chats = follow_up.measure(grid, messages, follow_ups=1, repeats=2, idle_s=0.2)
    assert [len(chat) for chat in chats] == [2, 2]
    for chat in chats:
        assert chat[0].prompt_tokens >= 600
        assert chat[0].cached_tokens == 0
        for earlier, later in pairwise(chat):
            assert 512 <= later.cached_tokens <= earlier.prompt_tokens < later.prompt_tokens


def test_benchmark_hostile(grid, monkeypatch):
    monkeypatch.setattr("benchmarks.hostile.trials.Trial.excess", 0)  # so that no trial is repeated for its time
    bodies = {"malformed": Hostile(malformed_messages, 200), "deep": Hostile(depth_behind_a_duplicate_key, 200)}
    routes = ["/v1/chat/completions", "/v1/responses/input_tokens", "/v1/messages", "/tokenize", "/cache/warm"]
    load = hostile.Load("tiny", "tiny", probe_tokens=8, bodies=bodies, routes=routes, stalls=[(1, 10)])
    load = load._replace(probe_answer_tokens=1, burst_clients=3, burst_messages=2, chat_tokens=[100])
    results = asyncio.run(hostile.measure(Target(grid), load))
    assert [len(trials) for trials in results.trials.values()] == [5, 5, 5, 5, 1, 1]
    for few, many in zip(results.trials["malformed"], results.trials["10 x malformed"], strict=True):
        assert few.answer.status == many.answer.status == 400
        assert error_count(few) == error_count(many) > 0
    assert all("limits.json_depth" in trial.answer.text for trial in results.trials["deep"])
    assert (results.burst.statuses, results.has_lost_a_process) == ([200] * 3, False)
    assert f"| {results.chats[0].tokens:,} |" in hostile.report(results)
    assert "a gateway or a replica was replaced" in hostile.misses(results._replace(has_lost_a_process=True))


def error_count(trial):
    return int(re.search(r"(\d+) validation error", trial.answer.text)[1])


def test_benchmark_pipeline(grid):
    load = pipeline.Load(long_tokens=1024, answer_tokens=4, timed_tokens=512, rounds=1)
    load = load._replace(queued_prompts=2, queued_tokens=512, queued_restore="always")
    found = pipeline.measure(Server(grid.url, grid.key), load)
    assert (found.long_share, found.queue_share) == (1, 1)
    assert found.long_bytes == 4 * grid.status()["replicas"][0]["chunk_bytes"]
    assert not all(check.met for check in pipeline.judge(found, dram_bytes=64 << 20, bytes_per_s=1e9))


def test_benchmark_restart(grid):
    """Emptying HBM and DRAM stands in for the restart, which test_9_restart.py makes."""

    @contextmanager
    def start():
        yield grid
        grid.clear("hbm", "dram")

    cold, warm = restart.measure(start, "tiny", tokens(520))
    assert cold.answer["kvgrid"]["cached"] == tiers()
    assert warm.answer["kvgrid"]["cached"] == tiers(disk=512)
    assert warm.gap_to(cold) < 1e-3


def test_benchmark_request_path(grid):
    load = request_path.Load(
        streams=3, stream_tokens=4, short_clients=2, short_requests_each=2, long_prompt_tokens=600, hits=1
    )
    before = sum(replica["requests_served"] for replica in grid.status()["replicas"])
    found = asyncio.run(request_path.measure(grid, load))
    grid.assert_idle()
    assert sum(replica["requests_served"] for replica in grid.status()["replicas"]) == before + 8 + 1 + 3 + 4 + 2
    assert {"HAProxy", "gateway", "replica", "engine"} <= found.cpu_s_per_token.keys()
    slower = found._replace(cold_ttft_s=2 * found.cold_ttft_s)
    table = request_path.report({"plain": [found], "slower": [slower]})
    assert (table.count("(1.000x)"), table.count("(2.000x)")) == (4, 1)
