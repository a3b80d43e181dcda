"""Measures how long a server takes to compute prompts of each length, and fits a cost to the times."""

import asyncio
import secrets
from random import Random
from statistics import median

import numpy as np

from kvgrid.tools.bench.client import Client, Target
from kvgrid.tools.bench.generators import unique_requests
from kvgrid.tools.bench.prompts import Prompts
from kvgrid.tools.bench.study import Study
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.rates import PrefillCost

_SHORTEST_PROMPT = 64
_MIN_LONGEST_PROMPT = 8 * _SHORTEST_PROMPT
_UNLIMITED_CONTEXT = 1 << 30
_TRIES = 3
_MIN_LENGTHS = 3
"""A quadratic fit needs three lengths."""
_LONG_PREFILL_S = 10.0
_STALL_S = 600.0
_NO_ATTENTION_COST = 1 << 40
"""A `doubling_tokens` so large that prefill time is linear."""


def measure_prefill(url: str, api_key: str | None, longest_prompt: int) -> dict[int, float]:
    """Times new prompts that double in length, up to `longest_prompt` or until one takes 10 s.

    Returns the median time to first token by length.
    """
    target = Target("server", [url], gpus=0, api_key=api_key)
    return asyncio.run(_measure_prefill(target, longest_prompt))


async def _measure_prefill(target: Target, longest_prompt: int) -> dict[int, float]:
    async with Client.open(target, _STALL_S) as client:
        model = await client.model(None)
        prompts = Prompts(Study(workload="unique"), model.name, salt=secrets.randbits(64))
        rng = Random()

        async def time_to_first_token(tokens: int) -> float:
            request = next(unique_requests(rng, prompt_tokens=tokens, output_tokens=1))
            answer = await client.send(prompts.path, prompts.make(request).body)
            if answer.error or answer.ttft_s is None:
                raise SetupError(f"{target.urls[0]} failed a prompt of {tokens:,} tokens: {answer.error}")
            return answer.ttft_s

        context_tokens = model.context_tokens or _UNLIMITED_CONTEXT
        max_tokens = min(max(longest_prompt, _MIN_LONGEST_PROMPT), context_tokens - 1)
        tokens = min(_SHORTEST_PROMPT, max_tokens)
        await time_to_first_token(tokens)  # warms the server up
        times: dict[int, float] = {}
        while True:
            times[tokens] = median([await time_to_first_token(tokens) for _ in range(_TRIES)])
            takes_too_long = times[tokens] >= _LONG_PREFILL_S and len(times) >= _MIN_LENGTHS
            if tokens == max_tokens or takes_too_long:
                return times
            tokens = min(2 * tokens, max_tokens)


def fit_prefill(times: dict[int, float]) -> PrefillCost:
    """Fits a parabola, or else a line, by least squares on the relative error.

    The constant term is left out of the result, since a restored prompt pays it too.
    """
    tokens = np.array(list(times), float)
    seconds = np.array(list(times.values()))

    def coefficients(degree: int) -> list[float]:
        return [float(value) for value in np.polynomial.polynomial.polyfit(tokens, seconds, degree, w=1 / seconds)]

    if len(times) >= 3:
        _, linear, quadratic = coefficients(degree=2)
        if linear > 0 and quadratic > 0:
            return PrefillCost(linear, doubling_tokens=max(1, round(linear / (2 * quadratic))))
    if len(times) >= 2:
        _, linear = coefficients(degree=1)
        if linear > 0:
            return PrefillCost(linear, _NO_ATTENTION_COST)
    return PrefillCost(float(seconds[-1] / tokens[-1]), _NO_ATTENTION_COST)
