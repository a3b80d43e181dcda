"""Prompts have fixed seeds: with FP8 KV or a drafter, a rounding that falls the other way can change a result."""

import itertools
import json

import pytest

from tests.e2e.features.conftest import CHUNK, DRAFTERS, FEATURES, LOOK_AHEAD, for_each, keep_on_disk_only, probing
from tests.e2e.features.reference import assert_greedy, load_reference
from tests.e2e.harness import assert_same, hits, tiers, tokens

pytestmark = [pytest.mark.e2e, pytest.mark.long]
NEED_THE_NEXT_TOKEN = (*LOOK_AHEAD, "two_block_sizes", "chunked_attention")
"""A chunk of theirs is no use to a prompt that ends with it."""
WORKERS = {"pipeline": 2, "shared_latent": 2}
KV_GROUPS = {"two_block_sizes": 3, "chunked_attention": 3}
"""The other models have one worker and one group."""


@for_each(*FEATURES)
def test_the_engine_is_cached_and_answers_as_transformers_does(grid, model):
    (replica,) = [replica for replica in grid.status()["replicas"] if replica["model"] == model]
    assert replica["bypass"] is None
    prompt = tokens(3 * CHUNK + 5, seed=0)
    (choice,) = grid.uncached(prompt, model=model, max_tokens=12, return_token_ids=True)["choices"]
    assert_greedy(choice, prompt, load_reference(grid.directory / model, fp8=model == "fp8"))


@pytest.mark.parametrize("more", [-1, 0, 1])
@for_each(*FEATURES)
def test_a_prefix_is_restored_with_the_logprobs_of_a_cold_run(grid, model, more):
    prompt = tokens(6 * CHUNK + more, seed=more)
    reference = grid.complete(prompt, model=model)
    assert hits(reference) == 0
    grid.flush()
    usable = len(prompt) - (model in NEED_THE_NEXT_TOKEN)
    for cleared, source in ((("hbm", "dram"), "disk"), (("hbm",), "dram")):
        grid.clear(*cleared)
        answer = grid.complete(prompt, model=model)
        assert answer["kvgrid"]["cached"] == tiers(**{source: usable // CHUNK * CHUNK})
        assert_same(answer, reference)


@for_each(*FEATURES)
def test_generated_tokens_are_restored(grid, model):
    prompt = tokens(4 * CHUNK - 8, seed=2)
    (choice,) = grid.complete(prompt, model=model, max_tokens=16, return_token_ids=True)["choices"]
    keep_on_disk_only(grid)
    chat = prompt + choice["token_ids"] + tokens(5, seed=3)
    answer = grid.complete(chat, model=model)
    chunks = 3 if model == "two_block_sizes" else 4  # vLLM keeps a sliding window only where the prompt ended
    assert answer["kvgrid"]["cached"] == tiers(disk=chunks * CHUNK)
    assert_same(answer, grid.uncached(chat, model=model))


@for_each(*FEATURES)
def test_the_comparison_fails_if_one_restored_page_of_any_layer_is_wrong(grid, model):
    prompt = tokens(4 * CHUNK + 5, seed=4)
    reference = grid.complete(prompt, model=model, max_tokens=1)
    config = json.loads((grid.directory / model / "config.json").read_text())
    for layer in range(config["num_hidden_layers"]):
        keep_on_disk_only(grid)
        with probing(grid, blank={"layer": layer, "is_draft": False, "pages": 1}):
            answer = grid.complete(prompt, model=model, max_tokens=1)
        assert answer["kvgrid"]["cached"] == tiers(disk=4 * CHUNK)
        with pytest.raises(AssertionError):
            assert_same(answer, reference)
    keep_on_disk_only(grid)
    assert_same(grid.complete(prompt, model=model, max_tokens=1), reference)


@for_each(*FEATURES)
def test_the_comparison_fails_if_the_connector_leaves_out_a_page_a_rank_or_a_group(grid, model):
    seeds = itertools.count(40)

    def is_same_without(**part):
        prompt = tokens(4 * CHUNK + 5, seed=next(seeds))
        reference = grid.complete(prompt, model=model, max_tokens=1)
        keep_on_disk_only(grid)
        with probing(grid, leave_out=part):
            answer = grid.complete(prompt, model=model, max_tokens=1)
        assert answer["kvgrid"]["cached"] == tiers(disk=4 * CHUNK)
        try:
            assert_same(answer, reference)
        except AssertionError:
            return False
        return True

    assert not is_same_without(page_of="target", rank=0)
    # The last of each does not exist, which shows that all others were tried and that the probe itself does no harm.
    workers = WORKERS.get(model, 1)
    assert [is_same_without(rank=rank) for rank in range(workers + 1)] == [False] * workers + [True]
    groups = KV_GROUPS.get(model, 1)
    assert [is_same_without(group=group) for group in range(groups + 1)] == [False] * groups + [True]


@for_each(*FEATURES)
def test_a_block_that_is_reused_at_once_is_stored_first(grid, model):
    """Each prompt ends in the step that computes its last chunk, and those behind it need its blocks."""
    prompts = [tokens(7 * CHUNK + 2, seed=10 + number) for number in range(4)]
    reference = grid.complete(prompts, model=model, max_tokens=1)
    keep_on_disk_only(grid)
    answer = grid.complete(prompts, model=model, max_tokens=1)
    assert answer["kvgrid"]["cached"] == tiers(disk=len(prompts) * 7 * CHUNK)
    assert_same(answer, reference)


@for_each("fp8", "pipeline", "ngram", *DRAFTERS)
def test_preempted_requests_are_restored_and_what_they_stored_is_right(grid, model):
    def restaged():
        return sum(replica["late_lookups"] for replica in grid.status()["replicas"])

    prompts = [tokens(6 * CHUNK - 20, seed=20 + number) for number in range(3)]
    before = restaged()
    answer = grid.complete(prompts, model=model, max_tokens=80, ignore_eos=True, return_token_ids=True)
    assert restaged() > before
    keep_on_disk_only(grid)
    reference = load_reference(grid.directory / model, fp8=model == "fp8")
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        assert_greedy(choice, prompt, reference)
        chat = prompt + choice["token_ids"]
        replay = grid.complete(chat, model=model, max_tokens=1, return_token_ids=True)
        assert replay["kvgrid"]["cached"] == tiers(disk=6 * CHUNK)
        assert_greedy(replay["choices"][0], chat, reference)


@for_each("shared_latent")
def test_two_ranks_store_one_copy_of_their_latent_kv(grid, model):
    grid.complete(tokens(4 * CHUNK + 5, seed=30), model=model, max_tokens=1)
    grid.flush()
    (shard,) = grid.status()["shards"]
    token_bytes = 2 * (512 + 64) * 4  # two layers of float32
    assert shard["dram"]["used_bytes"] == 4 * CHUNK * token_bytes
