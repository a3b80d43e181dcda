"""Sessions: requests that follow each other, and the order in which a pool of them takes turns."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from random import Random
from typing import NamedTuple

import numpy as np

from kvgrid.tools.traces.request import Ids, Request, scatter


class _Turn(NamedTuple):
    request: Request
    """With only the blocks that no earlier turn had."""
    shared: int
    shared_with: int


class Session:
    """Holds each distinct block once, since every turn repeats nearly all of the one before."""

    def __init__(self, name: str, requests: Iterable[Request]) -> None:
        self.name = name
        self._turns: list[_Turn] = []
        first_had: dict[int, int] = {}
        for request in requests:
            shared = request.leading_blocks_in(first_had)
            new = request.blocks[shared:].copy()
            source = first_had[int(request.blocks[shared - 1])] if shared else 0
            first_had.update(dict.fromkeys(new.tolist(), len(self._turns)))
            self._turns.append(_Turn(request._replace(blocks=new, session=name), shared, source))

    def __len__(self) -> int:
        return len(self._turns)

    def __iter__(self) -> Iterator[Request]:
        return (turn.request._replace(blocks=self._blocks(turn)) for turn in self._turns)

    @property
    def duration_s(self) -> float:
        return self._turns[-1].request.at_s - self._turns[0].request.at_s if self._turns else 0.0

    def within(self, max_tokens: int | None) -> "Session":
        """Ends before the first request that would not fit in a context of `max_tokens`."""
        for count, (request, _, _) in enumerate(self._turns if max_tokens else ()):
            if max_tokens and request.prompt_tokens + request.output_tokens > max_tokens:
                shorter = Session(self.name, ())
                shorter._turns = self._turns[:count]
                return shorter
        return self

    def _blocks(self, turn: _Turn) -> Ids:
        pieces, missing = [turn.request.blocks], turn.shared
        while missing:
            turn = self._turns[turn.shared_with]
            pieces.append(turn.request.blocks[: missing - turn.shared])
            missing = turn.shared
        return np.concatenate(pieces[::-1])


def as_stranger(requests: Iterable[Request], seed: int) -> Iterator[Request]:
    """The same requests, sharing nothing with the originals."""
    for request in requests:
        yield request._replace(blocks=scatter(request.blocks, seed), session=f"{request.session}/{seed:x}")


def take_turns(sessions: Iterable[Iterable[Request]], active: int, rng: Random | None = None) -> Iterator[Request]:
    """Goes round a pool of `active` sessions, or picks from it at random. One that ends is replaced by the next."""
    waiting = map(iter, sessions)
    pool = deque(islice(waiting, active))
    while pool:
        if (request := next(pool[0], None)) is not None:
            yield request
            pool.rotate(rng.randrange(len(pool)) if rng else -1)
        else:
            pool.popleft()
            pool.extendleft(islice(waiting, 1))
