"""Two tenants on real engines at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import fairness
from tests.e2e.harness import Client, assert_same, tokens
from tests.e2e.one_node.conftest import KEYS
from tests.support import wait_for

pytestmark = pytest.mark.e2e


def test_benchmark_fairness(grid):
    light, flood = (Client(grid.url, KEYS[name]) for name in ("acme", "rival"))
    probes = fairness.Probes(requests=2, prompt_tokens=40, gap_s=0.05)
    floods = {"tiny": fairness.Flood(clients=3, prompt_tokens=40, output_tokens=4, warm_up_s=0.1)}
    phases = fairness.measure(grid, light, flood, probes, floods)
    assert [len(phase.ttfts_s) for phase in phases.values()] == [2, 2]
    slower = phases | {"tiny": phases["tiny"]._replace(ttfts_s=[2 * ttft_s for ttft_s in phases["none"].ttfts_s])}
    assert fairness.ratios(slower) == pytest.approx({"none": 1, "tiny": 2})
    assert "2.00x" in fairness.report(slower)


@pytest.mark.long
def test_tenants_that_take_blocks_from_each_other_get_the_logprobs_of_plain_vllm(grid, plain):
    """The engine's cache holds 4,800 tokens, so the last request finds it full."""
    on_one_replica = {"replica": grid.replicas()[0], "ignore_eos": True}
    requests = [("rival", tokens(1000), 150) for _ in range(4)] + [("acme", tokens(1000), 8)]
    with ThreadPoolExecutor(len(requests)) as pool:

        def send(tenant, prompt, max_tokens):
            headers = {"x-kvgrid-tenant": tenant}
            return pool.submit(grid.complete, prompt, max_tokens=max_tokens, headers=headers, **on_one_replica)

        answers = [send(*request) for request in requests[:4]]
        wait_for(lambda: sum(replica["blocks_in_use"] for replica in grid.status()["replicas"]) > 245)
        answers.append(send(*requests[4]))
    for (_, prompt, max_tokens), answer in zip(requests, answers, strict=True):
        assert_same(answer.result(), plain.uncached(prompt, max_tokens=max_tokens, ignore_eos=True))
