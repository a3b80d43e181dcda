"""Seeded synthetic traffic, at full length. Each generator is endless."""

from collections.abc import Iterator
from itertools import count
from math import log
from random import Random

import numpy as np

from kvgrid.tools.traces.request import BlockIds, Request, chained_ids
from kvgrid.tools.traces.session import Session, interleave

_BLOCK_TOKENS = 64
_QUESTION_TOKENS = 64
_ARRIVALS_PER_S = 2.0


class _Context:
    """A prompt that grows at its end."""

    def __init__(self, rng: Random) -> None:
        self._rng, self._scope = rng, rng.getrandbits(64)
        self._pieces: BlockIds = np.zeros(0, np.uint64)
        self.tokens = 0

    def grow(self, tokens: int) -> None:
        self.tokens += tokens
        new = np.full(self.tokens // _BLOCK_TOKENS - len(self._pieces), self._rng.getrandbits(64), np.uint64)
        self._pieces = np.concatenate([self._pieces, new])

    def cut(self, tokens: int) -> None:
        self.tokens, self._pieces = tokens, self._pieces[: tokens // _BLOCK_TOKENS]

    def request(self, output_tokens: int) -> Request:
        return Request(self.tokens, output_tokens, chained_ids(self._pieces, self._scope), _BLOCK_TOKENS)


def _skewed(rng: Random, median: int, sigma: float) -> int:
    return max(1, min(20 * median, round(rng.lognormvariate(log(median), sigma))))


def agent_sessions(rng: Random) -> Iterator[Session]:
    """Coding agents: a long preamble, many short turns, a few sub-agents, and a summary when the context fills."""

    def turns(preamble: int, length: int, may_delegate: bool) -> Iterator[Request]:
        context = _Context(rng)
        context.grow(preamble)
        for _ in range(length):
            output = _skewed(rng, 220, 1.0)
            yield context.request(output)
            if may_delegate and rng.random() < 0.01:
                yield from turns(9000, _skewed(rng, 9, 0.4), may_delegate=False)
            context.grow(output + _skewed(rng, 700, 1.3))
            if context.tokens > 125_000:
                context.cut(preamble)
                context.grow(_skewed(rng, 4000, 0.3))

    for number in count():
        yield Session(f"agent-{number}", turns(rng.randint(14_000, 30_000), _skewed(rng, 45, 0.9), may_delegate=True))


def chat_sessions(rng: Random) -> Iterator[Session]:
    """Chats of one turn or a dozen. Two in three start with a short prompt, and the others with a pasted text."""

    def turns() -> Iterator[Request]:
        context = _Context(rng)
        context.grow(rng.randint(200, 1000) if rng.random() < 2 / 3 else rng.randint(6000, 16_000))
        for _ in range(min(16, 1 + int(rng.expovariate(1 / 4)))):
            output = _skewed(rng, 150, 0.6)
            yield context.request(output)
            context.grow(output + _skewed(rng, 120, 0.8))

    for number in count():
        yield Session(f"chat-{number}", turns())


def timed_chats(rng: Random, active: int) -> Iterator[Request]:
    """Interleaved chats with Poisson arrivals."""
    at_s = 0.0
    for request in interleave(chat_sessions(rng), active, rng):
        yield request._replace(at_s=at_s)
        at_s += rng.expovariate(_ARRIVALS_PER_S)


def document_questions(rng: Random, longest: int, output_tokens: int) -> Iterator[Request]:
    """Questions on one document, whose length is 77% to 100% of `longest`."""
    context, tokens = _Context(rng), rng.randint(longest * 77 // 100, longest)
    context.grow(tokens)
    while True:
        context.grow(_QUESTION_TOKENS)
        yield context.request(output_tokens)
        context.cut(tokens)


def unique_requests(rng: Random, prompt_tokens: int, output_tokens: int) -> Iterator[Request]:
    while True:
        context = _Context(rng)
        context.grow(prompt_tokens)
        yield context.request(output_tokens)
