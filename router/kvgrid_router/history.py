"""What one gateway remembers of earlier requests: where conversations went, and which prefixes many share."""

import hashlib
from collections import OrderedDict
from typing import TypeVar

from kvgrid_router.cost import Prompt

_REMEMBERED = 65536
_CONTINUATIONS = 3
"""A prompt's end may be picked up this often, as by retries, before it counts as a shared preamble."""
V = TypeVar("V")


def _remember(table: OrderedDict[bytes, V], key: bytes, value: V) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > _REMEMBERED:
        table.popitem(last=False)


def _session_key(session: str) -> bytes:
    return hashlib.sha256(session.encode()).digest()


class History:
    def __init__(self) -> None:
        self._sessions: OrderedDict[bytes, str] = OrderedDict()
        self._ends: OrderedDict[bytes, tuple[str, int]] = OrderedDict()
        self._branches: OrderedDict[bytes, int] = OrderedDict()

    def home(self, prompt: Prompt) -> str | None:
        """The replica that served the turn before this one. Counts that turn as picked up."""
        if prompt.session is not None and (replica := self._sessions.get(_session_key(prompt.session))):
            return replica
        end = next(filter(self._ends.__contains__, reversed(prompt.block_hashes)), None)
        if end is None:
            return None
        replica, uses = self._ends[end]
        self._ends[end] = replica, uses + 1
        return replica if uses < _CONTINUATIONS else None

    def branch(self, key: bytes) -> int:
        """Counts one more unrelated request whose cached prefix ends at `key`, and returns the count."""
        _remember(self._branches, key, self._branches.get(key, 0) + 1)
        return self._branches[key]

    def record(self, prompt: Prompt, replica: str) -> None:
        if prompt.session is not None:
            _remember(self._sessions, _session_key(prompt.session), replica)
        if prompt.block_hashes:
            end = prompt.block_hashes[-1]
            _remember(self._ends, end, (replica, self._ends.get(end, ("", 0))[1]))
