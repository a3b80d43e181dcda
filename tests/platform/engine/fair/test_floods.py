"""Floods at a real engine's size, through vLLM's own scheduler. The times are simulated, so they never vary."""

import random

import numpy as np
import pytest

pytestmark = [pytest.mark.e2e, pytest.mark.long]

H200_TOKENS = 900_000
FLOODS = {
    "short requests": (1024, 200, 8),
    "long prompts": (16, 100_000, 1),
    "long outputs that take every sequence": (1100, 64, 4000),
    "long outputs that take all of HBM": (130, 8000, 4000),
}
"""The clients, and each request's prompt and output tokens."""


def p95_ttft_s(rig, prompt_tokens, probes=20):
    """The light tenant sends at random moments, and uses about a tenth of the engine."""
    chance = random.Random(0)
    gap_s = 0.25 * prompt_tokens / 1000
    times = [rig.now + (number + chance.random() / 2) * gap_s for number in range(probes)]
    requests = [rig.send("light", prompt_tokens, max_tokens=4, at=at) for at in times]
    rig.run_until(lambda: all(request.is_finished() for request in requests))
    return np.percentile([rig.ttft_s[request] for request in requests], 95)


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize("prompt_tokens", [2000, 8000])
async def test_a_flood_keeps_another_tenants_ttft_within_half_again(start_paced, flood, prompt_tokens):
    rig = await start_paced(hbm_tokens=H200_TOKENS)
    alone_s = p95_ttft_s(rig, prompt_tokens)
    rig.now += 61  # the flood begins alone, and fills the engine
    rig.flood("flood", *FLOODS[flood])
    rig.run_for(30 if "HBM" in flood else 2)
    rig.send("light", prompt_tokens)
    rig.run_for(3)
    first_step = len(rig.steps)
    flooded_s = p95_ttft_s(rig, prompt_tokens)
    assert flooded_s <= 1.5 * alone_s
    assert rig.tokens_of("flood", first_step) > 5000
    print(f"simulated: {flood} {prompt_tokens} {alone_s=:.3f} {flooded_s=:.3f} {flooded_s / alone_s:.2f}")


async def test_without_fair_scheduling_the_same_flood_takes_the_queue(start_paced):
    rig = await start_paced(fair_scheduling=False, hbm_tokens=H200_TOKENS)
    alone_s = p95_ttft_s(rig, 2000)
    rig.flood("flood", *FLOODS["short requests"])
    rig.run_for(1)
    assert p95_ttft_s(rig, 2000) > 10 * alone_s
