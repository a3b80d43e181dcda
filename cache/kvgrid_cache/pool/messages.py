"""What one shard asks of another to fetch chunks, and the reply."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvgrid_cache.pool.transport import SourceChunk
from kvgrid_cache.types.epochs import Epochs

PEER_TIMEOUT_S = 30.0


class FetchRequest(NamedTuple):
    chunks: list[tuple[bytes, int]]
    """Key and size."""
    epochs: Epochs
    transport: str
    greeting: Any
    returned: Sequence[int] = ()
    """Earlier loans that the borrower is done with."""


class FetchReply(NamedTuple):
    number: int
    chunks: list[SourceChunk | None]
    offer: Any
    ask_again: list[int]
    """Positions of chunks that are on the lender's disk, and for which its arena has no room just now."""
    corrupt: list[int]
