"""Times the first token of a real server."""

import time
from typing import Any, NamedTuple

from kvgrid_cache.types.json import JsonObject


class Timed(NamedTuple):
    """A one-token answer, and how long it took."""

    seconds: float
    answer: JsonObject

    @property
    def logprobs(self) -> dict[str, float]:
        return dict(self.answer["choices"][0]["logprobs"]["top_logprobs"][0])

    def gap_to(self, other: "Timed") -> float:
        """The largest difference in the first token's top logprobs."""
        return max(abs(value - other.logprobs.get(token, float("inf"))) for token, value in self.logprobs.items())


def first_token(client: Any, model: str, prompt: list[int], **options: Any) -> Timed:
    began = time.monotonic()
    answer = client.complete(prompt, model=model, max_tokens=1, logprobs=5, **options)
    return Timed(time.monotonic() - began, answer)
