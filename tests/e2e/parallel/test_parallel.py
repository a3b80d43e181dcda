from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.e2e.features.reference import assert_greedy, load_reference
from tests.e2e.harness import START_TIMEOUT_S, assert_same, hits, tiers, tokens
from tests.e2e.parallel.conftest import CHUNK, for_each
from tests.support import wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.long]
CACHED = ("ranks", "spanning", "experts", "stages")
LENGTH = 6 * CHUNK + 5
RESTORED = 6 * CHUNK


def on_rank(rank):
    return {"x-data-parallel-rank": str(rank)}


def keep_on_disk_only(grid):
    grid.flush()
    grid.clear("hbm", "dram")


def from_drives(answer):
    """The drives of both nodes are one pool."""
    cached = answer["kvgrid"]["cached"]
    return cached["disk"] + cached["remote"]


@for_each(*CACHED)
def test_a_prefix_comes_back_from_disk_and_from_dram_with_the_logprobs_of_a_cold_run(grid):
    (replica,) = grid.status()["replicas"]
    assert replica["bypass"] is None
    assert sorted(replica["nodes"]) == sorted(shard["node"] for shard in grid.status()["shards"])
    prompt = tokens(LENGTH, seed=1)
    reference = grid.complete(prompt, return_token_ids=True)
    assert hits(reference) == 0
    assert_greedy(reference["choices"][0], prompt, load_reference(grid.directory / "model"))

    for rank in range(replica["ranks"]):
        headers = on_rank(rank) if replica["ranks"] > 1 else None
        keep_on_disk_only(grid)
        answer = grid.complete(prompt, headers=headers)
        assert from_drives(answer) == hits(answer) == RESTORED
        assert_same(answer, reference)
        grid.clear("hbm")
        answer = grid.complete(prompt, headers=headers)
        assert answer["kvgrid"]["cached"] == tiers(dram=RESTORED)
        assert_same(answer, reference)


@for_each(*CACHED)
def test_the_comparison_fails_if_one_worker_loads_nothing(grid):
    prompt = tokens(LENGTH, seed=2)
    reference = grid.complete(prompt)
    keep_on_disk_only(grid)
    grid.complete(
        [tokens(LENGTH, seed=seed) for seed in range(100, 104)], replica=_last_rank(grid)
    )  # fills every block
    keep_on_disk_only(grid)
    forget = grid.directory / "forget"
    forget.touch()
    try:
        answer = grid.complete(prompt, replica=_last_rank(grid))
    finally:
        forget.unlink()
    assert from_drives(answer) == RESTORED
    with pytest.raises(AssertionError):
        assert_same(answer, reference)


def _last_rank(grid):
    (replica,) = grid.status()["replicas"]
    return f"{replica['id']}.{replica['ranks'] - 1}" if replica["ranks"] > 1 else replica["id"]


@for_each(*CACHED)
def test_concurrent_requests_that_preempt_each_other_store_and_restore_the_right_bytes(grid):
    prompts = [tokens(RESTORED - 20, seed=seed) for seed in range(20, 26)]
    model = load_reference(grid.directory / "model")

    def ask(prompt):
        return grid.complete(prompt, max_tokens=40, ignore_eos=True, return_token_ids=True)

    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(ask, prompts))
        keep_on_disk_only(grid)
        chats = [prompt + answer["choices"][0]["token_ids"] for prompt, answer in zip(prompts, answers, strict=True)]
        replays = list(threads.map(ask, chats))
    for prompt, answer in zip(prompts + chats, answers + replays, strict=True):
        assert_greedy(answer["choices"][0], prompt, model)
    assert all(hits(replay) >= RESTORED - CHUNK for replay in replays)


@for_each("ranks", "experts", "bypassing")
def test_each_chat_goes_back_to_the_rank_that_has_it_in_hbm(grid):
    chats = {rank: tokens(4 * CHUNK + 5, seed=30 + rank) for rank in (0, 1)}
    for rank, chat in chats.items():
        assert grid.complete(chat, headers=on_rank(rank))["kvgrid"]["rank"] == rank
    grid.flush()
    for rank in (1, 1, 0, 1, 0, 0):
        chats[rank] += tokens(20, seed=len(chats[rank]))
        answer = grid.complete(chats[rank])
        assert answer["kvgrid"]["rank"] == rank
        assert answer["kvgrid"]["cached"]["hbm"] >= 4 * CHUNK
    refused = grid.http.post("/v1/completions", json={"model": "tiny", "prompt": "a"}, headers=on_rank(2))
    assert (refused.status_code, "from 0 to 1" in refused.text) == (400, True)


@for_each("experts")
def test_each_rank_stores_in_its_own_nodes_shard(grid):
    nodes = set()
    for rank, chunks in enumerate((2, 3)):
        node = grid.complete(tokens(chunks * CHUNK + 5, seed=40 + rank), headers=on_rank(rank))["kvgrid"]["node"]
        grid.flush()
        (shard,) = [shard for shard in grid.status()["shards"] if shard["node"] == node]
        assert shard["dram"]["used_bytes"] == chunks * grid.status()["replicas"][0]["chunk_bytes"]
        nodes.add(node)
    assert len(nodes) == 2


@for_each("spanning", "stages")
def test_each_node_holds_its_part_and_pins_and_evictions_reach_all_parts(grid):
    request = {"model": "tiny", "prompt": tokens(LENGTH, seed=50)}
    assert grid.post("/cache/pin", {"request": request, "ttl": 60})["tokens"] == RESTORED
    status = grid.status()
    held = [shard["dram"]["used_bytes"] for shard in status["shards"]]
    assert min(held) > 0
    assert sum(held) == 6 * status["replicas"][0]["chunk_bytes"]
    assert [shard["dram"]["kept_bytes"] for shard in status["shards"]] == held
    assert grid.post("/cache/explain", {"request": request})["restorable_tokens"] == RESTORED

    grid.post("/cache/evict", {"request": request})
    assert not any(shard[tier]["used_bytes"] for shard in grid.status()["shards"] for tier in ("dram", "disk"))


@for_each("spanning")
def test_the_other_nodes_shard_may_die(grid):
    prompt = tokens(LENGTH, seed=60)
    reference = grid.complete(prompt)
    keep_on_disk_only(grid)
    (replica,) = grid.status()["replicas"]
    (shard,) = [shard for shard in grid.status()["shards"] if shard["node"] != replica["node"]]
    psutil.Process(shard["pid"]).kill()
    assert_same(grid.complete(prompt), reference)

    def restores():
        grid.clear("hbm")
        answer = grid.complete(prompt)
        assert_same(answer, reference)
        return hits(answer) == RESTORED

    wait_for(restores, 120, pause_s=1)
    assert grid.replicas() == [replica["id"]]


@for_each("spanning")
def test_a_replica_whose_other_part_dies_is_replaced_and_hits_again(grid):
    prompt = tokens(LENGTH, seed=70)
    reference = grid.complete(prompt)
    keep_on_disk_only(grid)
    before = grid.replicas()
    (follower,) = [process for process in grid.descendants() if "EngineFollower" in " ".join(process.cmdline())]
    family = follower.children(recursive=True)
    follower.kill()
    wait_for(lambda: set(grid.replicas()) - set(before), START_TIMEOUT_S, pause_s=1)
    assert not [process for process in family if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
    answer = grid.complete(prompt)
    assert from_drives(answer) == RESTORED
    assert_same(answer, reference)
