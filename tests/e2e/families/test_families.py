from contextlib import contextmanager

import pytest

from tests.e2e.families.conftest import CHUNK, ENGINE_ARGS, for_each
from tests.e2e.harness import assert_same, hits, tiers, tokens

pytestmark = pytest.mark.e2e
WINDOWED = ["sliding_window", "mamba", "delta_net"]


@contextmanager
def keeping_chunks(grid, model, tier):
    """New chunks go to the disk of the model's own node, or to the other node's."""
    grid.clear("hbm", "dram", "disk")
    status = grid.status()
    (own,) = [replica["node"] for replica in status["replicas"] if replica["model"] == model]
    (closed,) = [shard["node"] for shard in status["shards"] if (shard["node"] == own) == (tier == "remote")]
    grid.post("/cache/drain", {"node": closed})
    try:
        yield
    finally:
        grid.post("/cache/drain", {"node": closed, "undo": True})


def test_no_family_bypasses_the_cache(grid):
    assert {replica["bypass"] for replica in grid.status()["replicas"]} == {None}


@pytest.mark.parametrize("tier", ["disk", "remote"])
@for_each(*ENGINE_ARGS, "red")
def test_a_prefix_is_restored_with_the_logprobs_of_a_cold_run(grid, model, tier):
    prompts = [tokens(6 * CHUNK + more) for more in (-1, 0, 1)]
    with keeping_chunks(grid, "vision" if model == "red" else model, tier):
        references = [grid.complete(prompt, model=model, max_tokens=1) for prompt in prompts]
        assert not any(map(hits, references))
        for cleared, source in ((("hbm", "dram"), tier), (("hbm",), "dram")):
            grid.clear(*cleared)
            for prompt, reference in zip(prompts, references, strict=True):
                answer = grid.complete(prompt, model=model, max_tokens=1)
                usable = len(prompt) - (model in WINDOWED)
                assert answer["kvgrid"]["cached"] == tiers(**{source: usable // CHUNK * CHUNK})
                assert_same(answer, reference)


@for_each(*WINDOWED)
def test_each_turn_of_a_chat_resumes_where_the_last_prompt_ended(grid, model):
    chat, known = tokens(200), 0
    for cleared in [(), ("hbm", "dram"), (), ("hbm",), ("hbm", "dram")]:
        if cleared:
            grid.flush()
            grid.clear(*cleared)
        answer = grid.complete(chat, model=model)
        assert hits(answer) >= (known - 1) // CHUNK * CHUNK
        assert_same(answer, grid.uncached(chat, model=model))
        known, chat = len(chat), chat + tokens(150)


@for_each(*WINDOWED)
def test_a_shared_preamble_gets_a_state_of_its_own_from_the_second_prompt(grid, model):
    preamble, answers = tokens(5 * CHUNK + 9), []
    for _ in range(3):
        prompt = preamble + tokens(4 * CHUNK)
        answers.append(grid.complete(prompt, model=model))
        grid.clear("hbm", "dram")
    assert [hits(answer) for answer in answers] == [0, 0, 5 * CHUNK]
    assert answers[1]["kvgrid"]["missed"]["no_state"] == 5 * CHUNK
    assert_same(answers[2], grid.uncached(prompt, model=model))


def test_a_windows_chunk_with_blocks_missing_is_not_served_to_a_shorter_hit(grid):
    """The window is a chunk and a half. After a hit in HBM, the engine has only half of the first of those."""
    long, options = tokens(8 * CHUNK + 8), {"model": "sliding_window"}
    short = long[: 7 * CHUNK + 2]
    grid.complete(long, **options)
    grid.flush()
    grid.clear("dram", "disk")
    assert grid.complete(long, **options)["kvgrid"]["cached"] == tiers(hbm=8 * CHUNK)
    for _ in range(2):
        grid.flush()
        grid.clear("hbm")
        answer = grid.complete(short, **options)
    assert answer["kvgrid"]["cached"] == tiers(dram=7 * CHUNK)
    assert_same(answer, grid.uncached(short, **options))


@for_each(*WINDOWED)
def test_a_block_that_is_reused_in_the_very_next_step_is_stored_before_it_is_zeroed(grid, model):
    """Each prompt ends in the step that computes its last chunk, and the one behind it needs those blocks."""
    prompts = [tokens(14 * CHUNK, f"{model}{seed}") for seed in range(3)]
    grid.complete(prompts, model=model, max_tokens=1)
    for prompt in prompts[:2]:
        for _ in range(2):  # the first stores the state that lets the second use the last chunk
            grid.flush()
            grid.clear("hbm")
            answer = grid.complete([*prompt, 100, 101], model=model)
        assert answer["kvgrid"]["cached"] == tiers(dram=14 * CHUNK)
        assert_same(answer, grid.uncached([*prompt, 100, 101], model=model))


@for_each(*WINDOWED)
def test_preempted_requests_are_restored_and_what_they_stored_is_right(grid, model):
    def restaged():
        return sum(replica["late_lookups"] for replica in grid.status()["replicas"])

    prompts, before = [tokens(6 * CHUNK - 10, f"{model}/{seed}") for seed in range(6)], restaged()
    options = {"model": model, "max_tokens": 260 if model == "sliding_window" else 80, "ignore_eos": True}
    answer = grid.complete(prompts, **options)
    assert restaged() > before
    assert_same(answer, grid.uncached(prompts, **options))
    grid.flush()
    grid.clear("hbm")
    for prompt in prompts[-2:]:
        replay = grid.complete(prompt, model=model)
        assert replay["kvgrid"]["cached"] == tiers(dram=5 * CHUNK)
        assert_same(replay, grid.uncached(prompt, model=model))
