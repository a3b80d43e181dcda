"""How a chunk's bytes get from one shard's arena into another's, and the default way: as Ray objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.pool.batching import BatchItem
from kvgrid_cache.tasks import in_thread
from kvgrid_cache.types.chunk import Chunk


class TransportError(ConnectionError):
    """The peer answers, but this way of moving bytes does not work."""


class SourceChunk(NamedTuple):
    chunk: Chunk
    checksum: int
    offset: int


@dataclass(eq=False)
class Fetch(BatchItem):
    key: bytes
    buffer: memoryview
    corrupt: bool = False


class Transport(Protocol):
    """The lender keeps its slots pinned meanwhile, and the borrower verifies what arrives."""

    name: str

    def greeting(self, node: str) -> Any:
        """Borrower: what the lender needs to know to make its offer."""

    def offer(self, chunks: Sequence[SourceChunk | None], greeting: Any) -> Any:
        """Lender: what the borrower needs to get the bytes."""

    async def receive(
        self, node: str, offer: Any, chunks: Sequence[SourceChunk | None], fetches: Sequence[Fetch]
    ) -> None:
        """Borrower: fills the buffer of each fetch that it can claim. Ends only when nothing can write to them."""

    def close(self) -> None: ...


class RayTransport:
    """The bytes ride in the lender's reply, which Ray puts in its object store.

    Both ends bound what they have in flight to a small part of that store, so it never spills.
    """

    name = "ray"

    def __init__(self, arena: Arena) -> None:
        self._arena = arena

    def greeting(self, node: str) -> None:
        return None

    def offer(self, chunks: Sequence[SourceChunk | None], greeting: None) -> list[Any]:
        return [item and np.frombuffer(self._arena.view(item.offset, item.chunk.size), np.uint8) for item in chunks]

    async def receive(
        self, node: str, offer: list[Any], chunks: Sequence[SourceChunk | None], fetches: Sequence[Fetch]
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
