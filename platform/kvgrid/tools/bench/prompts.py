"""Makes up the content of a request, so that prompts share exactly what their block ids do."""

from itertools import count
from typing import Any

import numpy as np

from kvgrid.paced.words import WORDS
from kvgrid.tools.bench.study import Study
from kvgrid.tools.traces.request import BlockIds, Request, chained_ids, hash_with_position, reshape, seed_of

_FIRST_ID, _ID_COUNT = 1000, 29_000
"""Ordinary tokens in any vocabulary of 30,000 or more."""
_WORDS = np.array(WORDS)


class Prompts:
    def __init__(self, study: Study, model: str, salt: int) -> None:
        """Prompts made with different salts share nothing."""
        self._study, self._model, self._salt = study, model, salt
        self._tails = count()
        self.path = "/v1/chat/completions" if study.api == "chat" else "/v1/completions"

    def make(self, request: Request) -> tuple[dict[str, Any], int]:
        """The body, and its prompt's length."""
        scaled = reshape(request, self._study.scale, 1)
        values = self._values(scaled)
        body: dict[str, Any] = {
            "model": self._model,
            "max_tokens": max(1, scaled.output_tokens),
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._study.ignore_eos:
            body["ignore_eos"] = True
        if self._study.api == "chat":
            body["messages"] = [{"role": "user", "content": "".join(_WORDS[values % len(_WORDS)].tolist())}]
        else:
            body["prompt"] = (values % _ID_COUNT + _FIRST_ID).tolist()
        return body, len(values)

    def _values(self, scaled: Request) -> BlockIds:
        """Tokens after the last block that has an id are new."""
        tail = chained_ids(np.zeros(scaled.prompt_tokens - len(scaled.blocks)), seed_of(next(self._tails)))
        return hash_with_position(np.concatenate([scaled.blocks, tail]), self._salt)
