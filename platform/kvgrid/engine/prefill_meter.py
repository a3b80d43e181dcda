"""Measures how fast this replica computes prompts."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from kvgrid_cache.types.rates import PrefillCost

_MIN_SAMPLE_TOKENS = 128
_DECAY = 0.9
"""Each new sample multiplies the weight of all earlier ones by this."""


class Prefill(NamedTuple):
    """A prompt that has just got its first token."""

    submitted_at: float
    cached_tokens: int
    prompt_tokens: int


class PrefillMeter:
    """Fits a `PrefillCost` to the times that recent prompts took."""

    def __init__(self, hidden_size: int) -> None:
        self._unit_cost = PrefillCost.of(1.0, hidden_size)
        self._last_first_token_at = 0.0
        self._seconds = 0.0
        self._work = 0.0
        """The seconds that the same prompts would have taken at `_unit_cost`."""

    @property
    def cost(self) -> PrefillCost | None:
        """None before the first sample."""
        if not self._work:
            return None
        return PrefillCost(self._seconds / self._work, self._unit_cost.doubling_tokens)

    def observe(self, prefills: Sequence[Prefill]) -> None:
        """Takes the prompts that one step finished."""
        now = time.monotonic()
        first_submitted_at = min(prefill.submitted_at for prefill in prefills)
        began = max(self._last_first_token_at, first_submitted_at)  # leaves out the time spent queueing
        self._last_first_token_at = now
        computed_tokens = sum(prefill.prompt_tokens - prefill.cached_tokens for prefill in prefills)
        if computed_tokens < _MIN_SAMPLE_TOKENS:
            return
        work = sum(self._unit_cost.seconds(prefill.cached_tokens, prefill.prompt_tokens) for prefill in prefills)
        self._seconds = self._seconds * _DECAY + now - began
        self._work = self._work * _DECAY + work
