"""The verdicts of gpu-check's stage for each feature, on a server that makes its answers up."""

import itertools
import math
import random
import zlib
from array import array

import pytest

from benchmarks.gpu_check.feature_models import FEATURES
from benchmarks.gpu_check.features import CPU_LOAD, compare_with_hbm

CHUNK = 32
TIERS = ("hbm", "dram", "disk")


class MadeUpServer:
    """Its logprobs depend on the whole prompt. `spoil` may change a choice, and is told which tier served it."""

    def __init__(self, spoil):
        self._spoil = spoil
        self._held = {tier: set() for tier in TIERS}

    def status(self):
        return {"replicas": [{"id": "r", "chunk_tokens": CHUNK, "chunk_bytes": 1, "hbm_bytes": 64}]}

    def clear(self, *tiers):
        for tier in tiers:
            self._held[tier].clear()

    def complete(self, prompt, headers=None, max_tokens=1, **_):
        answer = [7] * max_tokens
        hit = len(prompt) // CHUNK * CHUNK
        tier = next((tier for tier in TIERS if tuple(prompt[:hit]) in self._held[tier]), None)
        for held in self._held.values():
            held.add(tuple((prompt + answer)[: (len(prompt) + max_tokens) // CHUNK * CHUNK]))
        logprobs = [-zlib.crc32(array("I", prompt)) / 2**29] * max_tokens
        choice = {"tokens": answer, "logprobs": logprobs, "accepted": [1, 0], "hit": hit}
        if tier:
            self._spoil(tier, choice)
        return {
            "choices": [{"token_ids": choice["tokens"], "logprobs": {"token_logprobs": choice["logprobs"]}}],
            "kvgrid": {"cached": {each: choice["hit"] if each == tier else 0 for each in TIERS}},
            "metrics": {"speculative_decoding": {"per_step_accepted": choice["accepted"]}},
        }


def missed(spoil):
    random.seed(0)
    checks, _ = compare_with_hbm(MadeUpServer(spoil), CPU_LOAD, FEATURES["mtp"])
    return [check.name for check in checks if not check.met]


def test_a_restore_that_answers_as_hbm_does_passes():
    assert missed(lambda tier, choice: None) == []


@pytest.mark.parametrize("error", [0.002, math.nan])
def test_one_wrong_logprob_fails(error):
    def spoil(tier, choice):
        if tier == "disk":
            choice["logprobs"][-1] += error

    assert missed(spoil) == ["Largest logprob error, from disk"]


@pytest.mark.parametrize(("first_wrong", "passes"), [(2, False), (3, True)])
def test_logprobs_count_up_to_and_including_the_first_other_token(first_wrong, passes):
    def spoil(tier, choice):
        if tier == "disk":
            choice["tokens"][2] = 8
            choice["logprobs"][first_wrong] += 1

    assert (missed(spoil) == []) == passes


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ({"hit": CHUNK}, "Prompts whose chunks did not all come from dram"),
        ({"accepted": [0, 1]}, "Answers with other drafts accepted, from dram"),
    ],
)
def test_a_short_hit_or_other_guesses_fail(change, check):
    assert missed(lambda tier, choice: choice.update(change if tier == "dram" else {})) == [check]


def test_a_drafter_that_is_never_right_proves_nothing():
    assert "Drafted tokens accepted, from disk" in missed(lambda tier, choice: choice.update(accepted=[0, 0]))


@pytest.mark.parametrize(("noise", "passes"), [(0.002, True), (2, False)])
def test_kernels_that_do_not_repeat_themselves_widen_the_tolerance_until_wrong_tokens_would_pass(noise, passes):
    prompts = len(CPU_LOAD.prompt_chunks)
    signs = itertools.cycle([1] * prompts + [-1] * prompts)  # each prompt is off the other way than last time

    def spoil(tier, choice):
        choice["logprobs"][0] += next(signs) * noise

    assert missed(spoil) == ([] if passes else ["Largest logprob error with 64 tokens made wrong on purpose"])
