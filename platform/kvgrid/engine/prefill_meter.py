"""Measures how fast this replica computes prompts."""

import time
from collections.abc import Sequence

from kvgrid_cache.types.rates import PrefillCost

_SMALLEST_SAMPLE_TOKENS = 128
_KEPT = 0.9


class PrefillMeter:
    def __init__(self, hidden_size: int) -> None:
        self._unit = PrefillCost.of(1.0, hidden_size)
        self._last_first_token = self._seconds = self._work = 0.0

    @property
    def cost(self) -> PrefillCost | None:
        return PrefillCost(self._seconds / self._work, self._unit.doubling_tokens) if self._work else None

    def observe(self, prefills: Sequence[tuple[float, int, int]]) -> None:
        """Takes the submission time, cached tokens and prompt tokens of the prompts that one step finished."""
        now = time.monotonic()
        began = max(self._last_first_token, min(submitted for submitted, _, _ in prefills))  # not time spent queueing
        self._last_first_token = now
        if sum(total - cached for _, cached, total in prefills) >= _SMALLEST_SAMPLE_TOKENS:
            self._seconds = self._seconds * _KEPT + now - began
            self._work = self._work * _KEPT + sum(self._unit.seconds(cached, total) for _, cached, total in prefills)
