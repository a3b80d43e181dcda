"""Seeded synthetic traffic, at full length. Each generator is endless.

The order of the random draws decides what a seed sends. Changing it makes new results incomparable with earlier ones.
"""

from collections.abc import Iterator
from itertools import count
from math import log
from random import Random
from typing import NamedTuple

import numpy as np

from kvgrid.tools.traces.request import BlockIds, Request, chained_ids
from kvgrid.tools.traces.session import Session, interleave

_BLOCK_TOKENS = 64
_MAX_TIMES_MEDIAN = 20


class _LogNormal(NamedTuple):
    """A distribution of counts with a long tail, cut off at 1 and at 20 times its median."""

    median: int
    sigma: float

    def draw(self, rng: Random) -> int:
        value = round(rng.lognormvariate(log(self.median), self.sigma))
        return max(1, min(_MAX_TIMES_MEDIAN * self.median, value))


_AGENT_PREAMBLE_TOKENS = (14_000, 30_000)
_AGENT_TURNS = _LogNormal(median=45, sigma=0.9)
_AGENT_OUTPUT_TOKENS = _LogNormal(median=220, sigma=1.0)
_AGENT_INPUT_TOKENS = _LogNormal(median=700, sigma=1.3)
_AGENT_MAX_CONTEXT_TOKENS = 125_000
_AGENT_SUMMARY_TOKENS = _LogNormal(median=4000, sigma=0.3)
_SUB_AGENT_PROBABILITY = 0.01
_SUB_AGENT_PREAMBLE_TOKENS = 9000
_SUB_AGENT_TURNS = _LogNormal(median=9, sigma=0.4)

_SHORT_CHAT_PROBABILITY = 2 / 3
_SHORT_CHAT_TOKENS = (200, 1000)
_PASTED_TEXT_TOKENS = (6000, 16_000)
_CHAT_MEAN_FOLLOW_UPS = 4
_CHAT_MAX_TURNS = 16
_CHAT_OUTPUT_TOKENS = _LogNormal(median=150, sigma=0.6)
_CHAT_INPUT_TOKENS = _LogNormal(median=120, sigma=0.8)
_CHAT_ARRIVALS_PER_S = 2.0

_SHORTEST_DOCUMENT_PERCENT = 77
_QUESTION_TOKENS = 64


class _Context:
    """A prompt that grows at its end, and shares no block with any other context."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._scope = rng.getrandbits(64)
        self._contents: BlockIds = np.zeros(0, np.uint64)
        """For each whole block, a random number that stands for its text."""
        self.tokens = 0

    def grow(self, tokens: int) -> None:
        self.tokens += tokens
        new_blocks = self.tokens // _BLOCK_TOKENS - len(self._contents)
        new_contents = np.full(new_blocks, self._rng.getrandbits(64), np.uint64)
        self._contents = np.concatenate([self._contents, new_contents])

    def truncate(self, tokens: int) -> None:
        self.tokens = tokens
        self._contents = self._contents[: tokens // _BLOCK_TOKENS]

    def request(self, output_tokens: int) -> Request:
        return Request(self.tokens, output_tokens, chained_ids(self._contents, self._scope), _BLOCK_TOKENS)


def agent_sessions(rng: Random) -> Iterator[Session]:
    """Coding agents: a long preamble, many short turns, a few sub-agents, and a summary when the context fills."""
    for number in count():
        preamble_tokens = rng.randint(*_AGENT_PREAMBLE_TOKENS)
        turns = _AGENT_TURNS.draw(rng)
        yield Session(f"agent-{number}", _agent_turns(rng, preamble_tokens, turns, may_delegate=True))


def _agent_turns(rng: Random, preamble_tokens: int, turns: int, may_delegate: bool) -> Iterator[Request]:
    context = _Context(rng)
    context.grow(preamble_tokens)
    for _ in range(turns):
        output_tokens = _AGENT_OUTPUT_TOKENS.draw(rng)
        yield context.request(output_tokens)
        if may_delegate and rng.random() < _SUB_AGENT_PROBABILITY:
            yield from _agent_turns(rng, _SUB_AGENT_PREAMBLE_TOKENS, _SUB_AGENT_TURNS.draw(rng), may_delegate=False)
        context.grow(output_tokens + _AGENT_INPUT_TOKENS.draw(rng))
        if context.tokens > _AGENT_MAX_CONTEXT_TOKENS:
            context.truncate(preamble_tokens)
            context.grow(_AGENT_SUMMARY_TOKENS.draw(rng))


def chat_sessions(rng: Random) -> Iterator[Session]:
    """Chats of 1 to 16 turns. Two in three start with a short prompt, and the others with a pasted text."""
    for number in count():
        yield Session(f"chat-{number}", _chat_turns(rng))


def _chat_turns(rng: Random) -> Iterator[Request]:
    context = _Context(rng)
    is_short = rng.random() < _SHORT_CHAT_PROBABILITY
    shortest, longest = _SHORT_CHAT_TOKENS if is_short else _PASTED_TEXT_TOKENS
    context.grow(rng.randint(shortest, longest))
    follow_ups = int(rng.expovariate(1 / _CHAT_MEAN_FOLLOW_UPS))
    for _ in range(min(_CHAT_MAX_TURNS, 1 + follow_ups)):
        output_tokens = _CHAT_OUTPUT_TOKENS.draw(rng)
        yield context.request(output_tokens)
        context.grow(output_tokens + _CHAT_INPUT_TOKENS.draw(rng))


def timed_chats(rng: Random, active: int) -> Iterator[Request]:
    """The turns of `active` chats, interleaved at random, with Poisson arrivals."""
    at_s = 0.0
    for request in interleave(chat_sessions(rng), active, rng):
        yield request._replace(at_s=at_s)
        at_s += rng.expovariate(_CHAT_ARRIVALS_PER_S)


def document_questions(rng: Random, longest: int, output_tokens: int) -> Iterator[Request]:
    """Questions on one document, whose length is 77% to 100% of `longest`."""
    context = _Context(rng)
    document_tokens = rng.randint(longest * _SHORTEST_DOCUMENT_PERCENT // 100, longest)
    context.grow(document_tokens)
    while True:
        context.grow(_QUESTION_TOKENS)
        yield context.request(output_tokens)
        context.truncate(document_tokens)


def unique_requests(rng: Random, prompt_tokens: int, output_tokens: int) -> Iterator[Request]:
    """Requests that share no prefix."""
    while True:
        context = _Context(rng)
        context.grow(prompt_tokens)
        yield context.request(output_tokens)
