"""What the work of a step costs. The unit is one token that is computed with no context."""

from typing import NamedTuple

from kvgrid_cache.types.rates import PrefillCost

_SHORT_STEP = 256
"""A GPU computes about so many tokens of a dense model in the time that it takes to read the weights."""
_LARGE_HIDDEN_SIZE = 4096
"""A narrower model's steps are bound by the host, so they need more tokens to be worth their fixed cost."""
_EXPERTS_FACTOR = 4
"""A step reads most experts' weights, though each token passes through only a few."""
_DECODE_PENALTY = 32
"""A prompt's tokens share one read of their context, whereas each decoded token needs its own."""


class Costs(NamedTuple):
    """Rough costs for one model. They serve only to compare tenants, and to size steps."""

    attention: PrefillCost
    short_step: float
    """The least work for which a step is worth its fixed cost."""

    @classmethod
    def of(cls, hidden_size: int, has_experts: bool) -> "Costs":
        factor = max(1.0, _LARGE_HIDDEN_SIZE / hidden_size) ** 2
        if has_experts:
            factor = max(factor, _EXPERTS_FACTOR)
        return cls(PrefillCost.of(1.0, hidden_size), _SHORT_STEP * factor)

    def prefill(self, start: int, tokens: int) -> float:
        return self.attention.seconds(start, start + tokens)

    def decode(self, requests: int, context_tokens: int) -> float:
        """One token for each of some requests, whose contexts have so many tokens together."""
        return requests + context_tokens * _DECODE_PENALTY / self.attention.doubling_tokens
