"""What shards ask of each other, and the replies. Ray pickles these classes, so their names and field order stay."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from kvgrid_cache.pool.transport import SourceChunk
from kvgrid_cache.types.chunk import Chunk
from kvgrid_cache.types.epochs import Epochs

PEER_TIMEOUT_S = 30.0


class FetchRequest(NamedTuple):
    """Asks a shard to hold a batch of chunks in its arena, so that the caller can copy them."""

    chunks: list[tuple[bytes, int]]
    """Each chunk's key and size."""
    epochs: Epochs
    transport: str
    greeting: Any
    """From the transport's `greeting`."""
    finished: Sequence[int] = ()
    """The numbers of earlier fetches whose slots the holder may release."""


class FetchReply(NamedTuple):
    """Says which chunks of a FetchRequest are held, and how to get their bytes."""

    number: int
    """Names this fetch when the caller has finished it."""
    chunks: list[SourceChunk | None]
    offer: Any
    """From the transport's `offer`."""
    ask_again: list[int]
    """Indices of the chunks that are on the holder's disk, and for which its arena has no room at the moment."""
    corrupt: list[int]
    """Indices of the chunks that failed their checksum on the holder's disk."""


class PeerApi(Protocol):
    """The methods of the shard actor that another shard's `Peer` calls. All run on the actor's event loop.

    Shards of two releases call each other during an update, so these names cannot change.
    """

    async def begin_fetch(self, request: FetchRequest, /) -> FetchReply | None:
        """Begins a fetch. Returns None if this shard lacks the transport.

        The slots stay in use until the caller gives the reply's number to `finish_fetches` or to a later
        `begin_fetch`, or until PEER_TIMEOUT_S has passed.
        """

    async def finish_fetches(self, finished: list[int], /) -> None:
        """Releases the slots of the fetches with these numbers."""

    async def adopt(self, origin: str, chunks: list[tuple[Chunk, int]], epochs: Epochs, /) -> list[bool]:
        """Fetches chunks from the node `origin` onto this shard's disk, and says which are there.

        Each chunk comes with the time of its last use.
        """

    async def touch(self, used_at: dict[bytes, int], /) -> None:
        """Records when the caller last used these keys, so that this shard evicts them later."""
