"""Each large model's pages, as an H100 would lay them out, come back from disk to the right places on every rank.

So do those of gpu-check's features, with the flags that it gives them on a GPU.
"""

import pytest

from benchmarks.gpu_check.feature_models import FEATURES
from tests.large_models.configs import MODELS, VARIANTS

pytestmark = pytest.mark.e2e

QUICK = "llama-8b-uneven-stages"
NAMES = [pytest.param(name, marks=() if name == QUICK else pytest.mark.long) for name in MODELS | VARIANTS | FEATURES]


@pytest.fixture(params=NAMES)
def trip(request, proof):
    return proof(request.param)


def assert_right_hit(outcome, tokens):
    assert outcome.hit_tokens == tokens
    assert outcome.loads == 1
    assert outcome.pages > 0
    assert outcome.wrong == []


def test_it_is_cached_with_no_option_set(trip):
    assert trip.report["bypass"] is None


def test_a_prompt_comes_back_from_disk(trip):
    assert trip.outcomes["first"].hit_tokens == 0
    assert trip.outcomes["again"].tiers == ["disk"]
    assert_right_hit(trip.outcomes["again"], trip.stored_tokens)


def test_what_is_computed_after_a_hit_comes_back_too(trip):
    assert_right_hit(trip.outcomes["next turn"], trip.stored_tokens)
    assert trip.outcomes["next turn again"].tiers == ["disk"]
    assert_right_hit(trip.outcomes["next turn again"], trip.stored_tokens + trip.report["chunk_tokens"])


def test_a_chunk_hits_only_if_all_tokens_that_it_depends_on_are_the_same(trip):
    inside = trip.outcomes["last stored token differs"]
    assert inside.hit_tokens < trip.stored_tokens
    assert inside.wrong == []
    after = trip.outcomes["first token after them differs"]
    draft_reads_next_token = any("mtp" in flag or "eagle" in flag for flag in trip.flags)
    assert (after.hit_tokens < trip.stored_tokens) == draft_reads_next_token
    assert after.wrong == []


def test_the_proof_fails_without_one_page(trip):
    assert trip.outcomes["without a page"].wrong == [trip.left_out]


def test_the_proof_fails_without_one_rank(trip):
    assert {page.worker for page in trip.outcomes["without a rank"].wrong} == {trip.left_out.worker}


def test_the_proof_fails_without_one_group(trip):
    assert {page.group for page in trip.outcomes["without a group"].wrong} == {trip.left_out.group}
