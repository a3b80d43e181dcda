"""What one gateway remembers of earlier requests: where conversations went, and which prefixes many share."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from kvgrid_router.cost import Prompt

_MAX_ENTRIES = 65536
_MAX_UNPUBLISHED = 1024
_SEARCHED_BLOCKS = 256
"""The turn before ended near the end of the cached prefix: within this many blocks to either side."""
_MAX_CONTINUATIONS = 3
"""A prompt may be continued this often, as retries do. After that it counts as a preamble that many requests share."""
_LANDMARK_CHUNKS = 32
"""Of the chunks that were routed, one in so many is remembered, and each prompt's last."""

Value = TypeVar("Value")
Placement = tuple[bytes, str]
"""The digest of a session or of a prompt's last block, and the replica that served it. The index carries these."""


class PreviousTurn(NamedTuple):
    """Where the turn before a request was served."""

    replica: str
    tokens: int
    """How much of the prompt that replica has seen. 0 if only the session's name tells of the turn."""


def _remember(table: OrderedDict[bytes, Value], key: bytes, value: Value) -> None:
    """Drops the entry that was written longest ago. An LRU cache would not do, because reading must leave no trace."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > _MAX_ENTRIES:
        table.popitem(last=False)


def _session_key(session: str) -> bytes:
    return hashlib.sha256(session.encode()).digest()


class History:
    """Remembers where one model's conversations went. With `counts=False`, a method changes nothing."""

    def __init__(self) -> None:
        self._turns: OrderedDict[bytes, tuple[str, int]] = OrderedDict()
        """By session, or by a prompt's last block: its replica, and how often the prompt was continued."""
        self._branches: OrderedDict[bytes, int] = OrderedDict()
        """By the key of a prefix's last chunk: how many unrelated requests have started with that prefix."""
        self._landmarks: OrderedDict[bytes, None] = OrderedDict()
        """Keys of chunks that were sent to be computed. They tell what the shared tier is likely to hold."""
        self._unpublished: deque[Placement] = deque(maxlen=_MAX_UNPUBLISHED)

    def previous_turn(self, prompt: Prompt, cached_chunks: int, counts: bool = True) -> PreviousTurn | None:
        """Finds the turn before by the prompt's blocks and by its session. If they disagree, the session wins."""
        by_blocks = self._continued_prompt(prompt, cached_chunks, counts)
        by_session = None if prompt.session is None else self._turns.get(_session_key(prompt.session))
        if by_session is None:
            return by_blocks
        replica, _ = by_session
        if by_blocks is not None and by_blocks.replica == replica:
            return by_blocks
        return PreviousTurn(replica, tokens=0)

    def branch(self, key: bytes, counts: bool = True) -> int:
        """Counts one more unrelated request whose cached prefix ends at `key`, and returns the count."""
        count = self._branches.get(key, 0) + 1
        if counts:
            _remember(self._branches, key, count)
        return count

    def record(self, prompt: Prompt, replica: str) -> None:
        """Remembers that `prompt` was sent to `replica`."""
        placements = []
        if prompt.block_hashes:
            placements.append((prompt.block_hashes[-1], replica))
        if prompt.session is not None:
            placements.append((_session_key(prompt.session), replica))
        self.learn(placements)
        self._unpublished.extend(placements)

    def record_chunks(self, keys: Sequence[bytes]) -> None:
        """Remembers that these chunks, the end of a prompt, were sent to be computed."""
        for key in keys[::-_LANDMARK_CHUNKS]:
            _remember(self._landmarks, key, None)

    def routed_chunks(self, keys: Sequence[bytes]) -> int:
        """How many leading keys are known to have been routed before."""
        last = next(filter(self._landmarks.__contains__, reversed(keys)), None)
        return 0 if last is None else keys.index(last) + 1

    def take_unpublished(self) -> list[Placement]:
        """What was recorded since the last call, for other gateways to `learn`."""
        placements = list(self._unpublished)
        self._unpublished.clear()
        return placements

    def learn(self, placements: Iterable[Placement]) -> None:
        for key, replica in placements:
            _, continuations = self._turns.get(key, ("", 0))
            _remember(self._turns, key, (replica, continuations))

    def _continued_prompt(self, prompt: Prompt, cached_chunks: int, counts: bool) -> PreviousTurn | None:
        """The longest earlier prompt that this one starts with, unless that is a shared preamble."""
        cached_blocks = cached_chunks * prompt.chunk_tokens // prompt.block_tokens
        start = max(0, cached_blocks - _SEARCHED_BLOCKS)
        searched = prompt.block_hashes[start : cached_blocks + _SEARCHED_BLOCKS]
        last_block = next(filter(self._turns.__contains__, reversed(searched)), None)  # no Python step for each block
        if not last_block:
            return None
        replica, continuations = self._turns[last_block]
        if counts:
            self._turns[last_block] = (replica, continuations + 1)
        if continuations >= _MAX_CONTINUATIONS:
            return None
        blocks = start + searched.index(last_block) + 1
        return PreviousTurn(replica, blocks * prompt.block_tokens)
