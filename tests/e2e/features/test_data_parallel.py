"""Data parallelism in plain vLLM on the portable CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.features.reference import assert_greedy, load_reference
from tests.e2e.harness import ENGINE_FLAGS, plain_vllm, tokens
from tests.model_families import make_experts

pytestmark = [pytest.mark.e2e, pytest.mark.long]


@pytest.fixture
def model(tmp_path):
    return make_experts(tmp_path)


@pytest.fixture
def server(model):
    flags = ["--data-parallel-size", "2", "--enable-expert-parallel", "--api-server-count", "1"]
    server = plain_vllm(model, [*ENGINE_FLAGS, *flags]).ready()
    yield server
    server.stop()


def test_ranks_that_each_hold_half_of_the_experts_answer_as_transformers_does(server, model):
    prompts = [tokens(length, seed=length) for length in (70, 200)]
    reference = load_reference(model)

    def ask(rank):
        headers = {"x-data-parallel-rank": str(rank)}
        return server.complete(prompts[rank], headers=headers, max_tokens=12, return_token_ids=True)["choices"][0]

    for rank in (0, 1):  # the other rank is idle, and only lends its experts
        assert_greedy(ask(rank), prompts[rank], reference)
    with ThreadPoolExecutor() as threads:
        for prompt, choice in zip(prompts, threads.map(ask, (0, 1)), strict=True):
            assert_greedy(choice, prompt, reference)
