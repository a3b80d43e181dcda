"""Turns a request's block ids into tokens or words."""

from itertools import count
from typing import NamedTuple

import numpy as np

from kvgrid.paced.words import WORDS
from kvgrid.tools.bench.study import Study
from kvgrid.tools.traces.request import BlockIds, Request, chained_ids, hash_with_position, reshape, seed_of
from kvgrid_cache.types.json import JsonObject

_FIRST_TOKEN_ID = 1000
_TOKEN_ID_COUNT = 29_000
"""These ids are ordinary tokens in any vocabulary of 30,000 or more."""
_WORDS = np.array(WORDS)


class PreparedRequest(NamedTuple):
    """A request that is ready to be sent."""

    body: JsonObject
    tokens: int
    """The prompt's length. For a chat it is the number of words."""


class Prompts:
    """Makes up the content of requests, so that their prompts share exactly what their block ids do."""

    def __init__(self, study: Study, model: str, salt: int) -> None:
        """Prompts made with different salts share nothing."""
        self._study = study
        self._model = model
        self._salt = salt
        self._tail_numbers = count()
        self.path = "/v1/chat/completions" if study.api == "chat" else "/v1/completions"

    def make(self, request: Request) -> PreparedRequest:
        scaled = reshape(request, self._study.scale, block_tokens=1)
        hashes = self._token_hashes(scaled)
        body: JsonObject = {
            "model": self._model,
            "max_tokens": max(1, scaled.output_tokens),
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._study.ignore_eos:
            body["ignore_eos"] = True
        if self._study.api == "chat":
            words = _WORDS[hashes % len(_WORDS)].tolist()
            body["messages"] = [{"role": "user", "content": "".join(words)}]
        else:
            body["prompt"] = (hashes % _TOKEN_ID_COUNT + _FIRST_TOKEN_ID).tolist()
        return PreparedRequest(body, tokens=len(hashes))

    def _token_hashes(self, scaled: Request) -> BlockIds:
        """One hash for each token of the prompt. The tokens after the last block with an id are always new."""
        tail_tokens = scaled.prompt_tokens - len(scaled.blocks)
        tail = chained_ids(np.zeros(tail_tokens), scope=seed_of(next(self._tail_numbers)))
        return hash_with_position(np.concatenate([scaled.blocks, tail]), self._salt)
