"""Sessions, which are requests that follow each other, and the order in which several sessions take turns."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from random import Random
from typing import NamedTuple

import numpy as np

from kvgrid.tools.traces.request import BlockIds, Request, hash_with_position


class _Turn(NamedTuple):
    """Stores a request without the leading blocks that an earlier turn has."""

    request: Request
    """Its `blocks` are only those that no earlier turn had."""
    shared_blocks: int
    parent: int
    """The index of the turn that stores the last of the shared blocks."""


class Session:
    """Holds the requests of one conversation. It stores each block once, as a turn repeats most of the one before."""

    def __init__(self, name: str, requests: Iterable[Request]) -> None:
        self.name = name
        self._turns: list[_Turn] = []
        turn_by_block: dict[int, int] = {}
        for index, request in enumerate(requests):
            shared_blocks = request.leading_blocks_in(turn_by_block)
            new_blocks = request.blocks[shared_blocks:].copy()
            parent = turn_by_block[int(request.blocks[shared_blocks - 1])] if shared_blocks else 0
            turn_by_block.update(dict.fromkeys(new_blocks.tolist(), index))
            self._turns.append(_Turn(request._replace(blocks=new_blocks, session=name), shared_blocks, parent))

    def __len__(self) -> int:
        return len(self._turns)

    def __iter__(self) -> Iterator[Request]:
        for turn in self._turns:
            yield turn.request._replace(blocks=self._all_blocks(turn))

    @property
    def duration_s(self) -> float:
        if not self._turns:
            return 0.0
        return self._turns[-1].request.at_s - self._turns[0].request.at_s

    def within(self, max_tokens: int | None) -> "Session":
        """This session, ended before the first request that would not fit in a context of `max_tokens`."""
        if not max_tokens:
            return self
        for index, turn in enumerate(self._turns):
            if turn.request.prompt_tokens + turn.request.output_tokens > max_tokens:
                shorter = Session(self.name, ())
                shorter._turns = self._turns[:index]
                return shorter
        return self

    def _all_blocks(self, turn: _Turn) -> BlockIds:
        pieces_last_first = [turn.request.blocks]
        missing = turn.shared_blocks
        while missing:
            turn = self._turns[turn.parent]
            pieces_last_first.append(turn.request.blocks[: missing - turn.shared_blocks])
            missing = turn.shared_blocks
        return np.concatenate(pieces_last_first[::-1])


def with_new_content(requests: Iterable[Request], seed: int) -> Iterator[Request]:
    """Copies of the requests, in a session of their own, that share no block with the originals."""
    for request in requests:
        yield request._replace(blocks=hash_with_position(request.blocks, seed), session=f"{request.session}/{seed:x}")


def interleave(sessions: Iterable[Iterable[Request]], active: int, rng: Random | None = None) -> Iterator[Request]:
    """Takes requests from `active` sessions, round robin or, with `rng`, at random.

    A session that ends is replaced by the next one.
    """
    waiting = map(iter, sessions)
    pool = deque(islice(waiting, active))
    while pool:
        request = next(pool[0], None)
        if request is None:
            pool.popleft()
            pool.extendleft(islice(waiting, 1))
        else:
            yield request
            pool.rotate(rng.randrange(len(pool)) if rng else -1)
