"""What one gateway remembers of earlier requests: where conversations went, and which prefixes many share."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from kvgrid_router.cost import Prompt

_REMEMBERED = 65536
_LONGEST_NEWS = 1024
_SEARCHED_BLOCKS = 256
"""The turn before ended near where the cached prefix does: within so many blocks to either side."""
_CONTINUATIONS = 3
"""A prompt's end may be picked up this often, as by retries, before it counts as a shared preamble."""
V = TypeVar("V")


class PreviousTurn(NamedTuple):
    replica: str
    tokens: int
    """How much of the prompt that replica has seen."""


def _remember(table: OrderedDict[bytes, V], key: bytes, value: V) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > _REMEMBERED:
        table.popitem(last=False)


def _session_key(session: str) -> bytes:
    return hashlib.sha256(session.encode()).digest()


class History:
    def __init__(self) -> None:
        self._homes: OrderedDict[bytes, tuple[str, int]] = OrderedDict()
        """By session, or by a prompt's last block: its replica, and how often it was picked up."""
        self._branches: OrderedDict[bytes, int] = OrderedDict()
        self._news: deque[tuple[bytes, str]] = deque(maxlen=_LONGEST_NEWS)

    def previous_turn(self, prompt: Prompt, cached_chunks: int, counts: bool = True) -> PreviousTurn | None:
        """Where the turn before this one was served. If this one `counts`, that turn has been picked up."""
        found = None
        cached_blocks = cached_chunks * prompt.chunk_tokens // prompt.block_tokens
        start = max(0, cached_blocks - _SEARCHED_BLOCKS)
        near = prompt.block_hashes[start : cached_blocks + _SEARCHED_BLOCKS]
        if end := next(filter(self._homes.__contains__, reversed(near)), None):
            replica, uses = self._homes[end]
            self._homes[end] = replica, uses + counts
            if uses < _CONTINUATIONS:
                found = PreviousTurn(replica, (start + near.index(end) + 1) * prompt.block_tokens)
        named = self._homes.get(_session_key(prompt.session)) if prompt.session is not None else None
        return PreviousTurn(named[0], 0) if named and not (found and found.replica == named[0]) else found

    def branch(self, key: bytes, counts: bool = True) -> int:
        """Counts one more unrelated request whose cached prefix ends at `key`, and returns the count."""
        count = self._branches.get(key, 0) + 1
        if counts:
            _remember(self._branches, key, count)
        return count

    def record(self, prompt: Prompt, replica: str) -> None:
        keys = [*prompt.block_hashes[-1:], *([] if prompt.session is None else [_session_key(prompt.session)])]
        news = [(key, replica) for key in keys]
        self.learn(news)
        self._news.extend(news)

    def take_news(self) -> list[tuple[bytes, str]]:
        """What was recorded since the last call, for other gateways to `learn`."""
        news = list(self._news)
        self._news.clear()
        return news

    def learn(self, news: Iterable[tuple[bytes, str]]) -> None:
        for key, replica in news:
            _remember(self._homes, key, (replica, self._homes.get(key, ("", 0))[1]))
