"""How a chunk's bytes get from one shard's arena into another's, and the way that always works: as Ray objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.pool.batching import BatchItem
from kvgrid_cache.tasks import in_thread
from kvgrid_cache.types.chunk import Chunk

_Payload = NDArray[np.uint8]


class TransportError(ConnectionError):
    """The peer answers, but this way of moving bytes does not work."""


class SourceChunk(NamedTuple):
    """A chunk that the holder keeps for a fetch, and its offset in the holder's arena."""

    chunk: Chunk
    checksum: int
    offset: int


@dataclass(eq=False)
class Fetch(BatchItem):
    """One chunk to copy from a peer into `buffer`."""

    key: bytes
    buffer: memoryview
    corrupt: bool = False
    checksum: int | None = None
    """Of the bytes that have arrived in `buffer`, if the transport has hashed them."""

    def set_checksum(self, checksum: int) -> None:
        self.checksum = checksum


class Transport(Protocol):
    """A way to copy bytes from the holder's arena into the reader's.

    A fetch calls `greeting` on the reader, `offer` on the holder and `receive` on the reader, each on that shard's
    event loop. The holder's FetchServer keeps its slots in use meanwhile, and the reader's Peer verifies what arrives.
    Ray carries the greeting and the offer, whose types each transport chooses.
    """

    name: str

    def greeting(self, node: str) -> Any:
        """What the holder on `node` needs to know to make its offer."""

    def offer(self, chunks: Sequence[SourceChunk | None], greeting: Any) -> Any:
        """What the reader needs to get the bytes."""

    async def receive(
        self, node: str, offer: Any, chunks: Sequence[SourceChunk | None], fetches: Sequence[Fetch]
    ) -> None:
        """Fills the buffer of each fetch that it can claim, unless that fetch is abandoned meanwhile.

        Even if it fails or is cancelled, it ends only when nothing can write to those buffers.
        """

    def close(self) -> None:
        """The shard calls it last, once its fetches have ended."""


class RayTransport:
    """Sends the bytes in the holder's reply, which Ray puts in its object store.

    Both ends bound what they have in flight to a small part of that store, so it never spills.
    """

    name = "ray"

    def __init__(self, arena: Arena) -> None:
        self._arena = arena

    def greeting(self, node: str) -> None:
        return None

    def offer(self, chunks: Sequence[SourceChunk | None], greeting: None) -> list[_Payload | None]:
        return [self._payload(source) if source else None for source in chunks]

    async def receive(
        self, node: str, offer: list[_Payload | None], chunks: Sequence[SourceChunk | None], fetches: Sequence[Fetch]
    ) -> None:
        copies = [
            (np.frombuffer(fetch.buffer, np.uint8, fetch.size), payload)
            for fetch, payload in zip(fetches, offer, strict=True)
            if payload is not None and len(payload) == fetch.size and fetch.claim()
        ]

        def copy_all() -> None:
            for target, payload in copies:
                np.copyto(target, payload)

        await in_thread(copy_all)

    def close(self) -> None:
        """Ray frees an object when its last reference goes."""

    def _payload(self, source: SourceChunk) -> _Payload:
        return np.frombuffer(self._arena.view(source.offset, source.chunk.size), np.uint8)
