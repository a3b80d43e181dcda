"""Wrong KV in a drafter changes no answer, only how many of its tokens are accepted. So these tests look at both."""

import numpy as np
import pytest

from tests.e2e.features.conftest import CHUNK, DRAFT_TOKENS, DRAFTERS, LOOK_AHEAD, for_each, keep_on_disk_only, probing
from tests.e2e.harness import assert_same, tiers, tokens

pytestmark = [pytest.mark.e2e, pytest.mark.long]
FIRST_DRAFT_LAYER = {"draft_model": 0, "eagle": 2, "eagle3": 2, "mtp": 2}
"""vLLM numbers the layers of EAGLE and MTP on from the target's."""


def accepted(answer):
    """How many drafted tokens each step accepted."""
    return answer["metrics"]["speculative_decoding"]["per_step_accepted"]


def with_draft_kv(grid, ask, prompt, model, **orders):
    """The answer to `prompt`, and the KV that the drafter had for it."""
    with probing(grid, save_draft_kv="draft_kv.npy", **orders):
        answer = ask(prompt, model=model, max_tokens=1)
    file = grid.directory / "draft_kv.npy"
    draft_kv = np.load(file)
    file.unlink()
    return answer, draft_kv


def assert_restores_draft_kv(grid, prompt, model, restored, **orders):
    _, expected = with_draft_kv(grid, grid.uncached, prompt, model)
    answer, draft_kv = with_draft_kv(grid, grid.complete, prompt, model, **orders)
    assert answer["kvgrid"]["cached"] == tiers(disk=restored)
    np.testing.assert_allclose(draft_kv, expected, atol=1e-3)


@for_each(*DRAFTERS, "ngram")
def test_guesses_are_accepted_and_rejected_after_a_restore_as_in_a_cold_run(grid, model):
    prompt = tokens(4 * CHUNK + 5, seed=9)
    reference = grid.complete(prompt, model=model, max_tokens=32)
    assert 0 < sum(accepted(reference)) < DRAFT_TOKENS * len(accepted(reference))
    keep_on_disk_only(grid)
    answer = grid.complete(prompt, model=model, max_tokens=32)
    assert answer["kvgrid"]["cached"] == tiers(disk=4 * CHUNK)
    assert accepted(answer) == accepted(reference)
    assert_same(answer, reference)


@for_each("draft_model", "eagle")
def test_a_restored_drafter_guesses_as_well_as_a_cold_one_and_worse_with_wrong_kv(grid, model):
    prompt = tokens(4 * CHUNK + 5, seed=5)
    options = {"model": model, "max_tokens": 12}
    reference = grid.complete(prompt, **options)
    keep_on_disk_only(grid)
    answer = grid.complete(prompt, **options)
    assert answer["kvgrid"]["cached"] == tiers(disk=4 * CHUNK)
    assert accepted(answer) == accepted(reference)

    keep_on_disk_only(grid)
    with probing(grid, blank={"layer": FIRST_DRAFT_LAYER[model], "is_draft": True, "pages": 16}):
        spoiled = grid.complete(prompt, **options)
    assert_same(spoiled, reference)
    assert sum(accepted(spoiled)) < sum(accepted(reference))


@for_each(*DRAFTERS)
def test_no_rejected_token_is_left_in_a_stored_chunk(grid, model):
    prompt = tokens(4 * CHUNK - 12, seed=6)
    first = grid.complete(prompt, model=model, max_tokens=20, return_token_ids=True)
    assert min(accepted(first)[:3]) < DRAFT_TOKENS  # these three steps begin within the chunk
    keep_on_disk_only(grid)
    chat = prompt + first["choices"][0]["token_ids"]
    assert_restores_draft_kv(grid, chat, model, 4 * CHUNK)

    keep_on_disk_only(grid)
    one_page = {"layer": FIRST_DRAFT_LAYER[model], "is_draft": True, "pages": 1}
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_restores_draft_kv(grid, chat, model, 4 * CHUNK, blank=one_page)


@for_each(*DRAFTERS)
def test_the_comparison_fails_if_the_connector_leaves_out_a_page_of_the_drafter(grid, model):
    prompt = tokens(4 * CHUNK + 5, seed=10)
    grid.complete(prompt, model=model, max_tokens=1)
    keep_on_disk_only(grid)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_restores_draft_kv(grid, prompt, model, 4 * CHUNK, leave_out={"page_of": "drafter"})


@for_each(*DRAFTERS)
def test_a_chunk_is_shared_only_if_the_drafter_read_the_same_tokens_for_it(grid, model):
    shared = tokens(4 * CHUNK, seed=7)
    grid.complete([*shared, 100, 101], model=model, max_tokens=1)
    keep_on_disk_only(grid)
    chunks = 3 if model in LOOK_AHEAD else 4
    assert_restores_draft_kv(grid, [*shared, 200, 201], model, chunks * CHUNK)


@for_each(*DRAFTERS)
def test_a_prompt_that_ends_with_a_chunk_does_not_pass_its_sampled_token_to_another(grid, model):
    """EAGLE's KV for a prompt's last token comes from the token that was sampled after it."""
    shared = tokens(4 * CHUNK, seed=8)
    grid.complete(shared, model=model)
    keep_on_disk_only(grid)
    chunks = 3 if model in LOOK_AHEAD else 4
    assert_restores_draft_kv(grid, [*shared, 200, 201], model, chunks * CHUNK)
