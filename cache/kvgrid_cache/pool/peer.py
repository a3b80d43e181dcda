"""Another node's shard, as a source of chunks and as a home for them."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from kvgrid_cache.disk.format import payload_checksum
from kvgrid_cache.named_actor import Remote
from kvgrid_cache.pool.batching import Batcher, BatchItem, ByteBudget
from kvgrid_cache.pool.messages import PEER_TIMEOUT_S, FetchRequest, PeerApi
from kvgrid_cache.pool.transport import Fetch, SourceChunk, Transport, TransportError
from kvgrid_cache.tasks import Background, in_thread
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.errors import CorruptChunk
from kvgrid_cache.types.rates import Meter

T = TypeVar("T")
_RETURN_AFTER_S = 0.02
"""Within a long fetch the next call comes sooner, and returns the loan at no cost."""
_WINDOW_S = 0.5
AVOID_PEER_S = 2.0
_AVOID_TRANSPORT_S = 60.0
logger = logging.getLogger(__name__)


class LocalEnd(NamedTuple):
    """What all of a shard's peers share."""

    node: str
    transports: Sequence[Transport]
    """In order of preference."""
    epochs: Callable[[], Epochs]
    in_flight: ByteBudget
    inbound: Meter
    background: Background


@dataclass(eq=False)
class _Handover(BatchItem):
    chunk: Chunk
    used_at: int


class _Round(NamedTuple):
    verified: list[SourceChunk | None]
    ask_again: list[int]


class Peer:
    tier = Tier.REMOTE

    def __init__(self, node: str, remote: Remote[PeerApi], local: LocalEnd) -> None:
        self.name, self._remote, self._local = node, remote.within(PEER_TIMEOUT_S), local
        self.meter = Meter()
        # Half of the budget each, so that one stalled peer cannot hold all of it.
        self._share = local.in_flight.limit // 2
        self._window = ByteBudget(self._share)
        self._fetches = Batcher(self._fetch, [self._window, local.in_flight], local.background)
        self._handovers = Batcher(self._hand_over, [ByteBudget(self._share)], local.background)
        self._avoid_until = 0.0
        self.failing = False
        """The last call got no answer."""
        self._failed_transports: dict[str, float] = {}
        self._touched: dict[bytes, int] = {}
        self._touching = False
        self._returns: list[int] = []
        self.transport_used: str | None = None
        self.transport_error: str | None = None
        self.corrupt = 0

    @property
    def answers(self) -> bool:
        return time.monotonic() >= self._avoid_until

    async def read(self, key: bytes, size: int, buffer: memoryview) -> tuple[Chunk, int] | None:
        self._fit_window()
        with self._local.inbound.transfer(size):
            source: SourceChunk | None = await self._fetches.submit(fetch := Fetch(size, key, buffer))
        if fetch.corrupt:
            raise CorruptChunk(f"a chunk from node {self.name} is damaged")
        return (source.chunk, source.checksum) if source else None

    async def hand_over(self, chunk: Chunk, used_at: int) -> bool:
        """Has the peer fetch a chunk that this shard holds, and put it on its disk."""
        return bool(await self._handovers.submit(_Handover(chunk.size, chunk, used_at)))

    def touch(self, key: bytes, used_at: int) -> None:
        self._touched[key] = used_at
        if not self._touching:
            self._touching = True
            self._local.background.spawn(self._send_touches())

    def _fit_window(self) -> None:
        """On a slow link, little is in flight: leading chunks arrive first, and giving up frees the link soon."""
        self._window.limit = int(min(self._share, (self.meter.rate or math.inf) * _WINDOW_S))

    async def _watched(self, call: Awaitable[T]) -> T:
        try:
            answer = await call
        except ConnectionError:
            self.failing, self._avoid_until = True, time.monotonic() + AVOID_PEER_S
            raise
        self.failing = False
        return answer

    async def _tell(self, call: Awaitable[None]) -> None:
        with suppress(ConnectionError):
            await self._watched(call)

    def _take_returns(self) -> list[int]:
        returns, self._returns = self._returns, []
        return returns

    async def _return_loans(self) -> None:
        await asyncio.sleep(_RETURN_AFTER_S)
        if self._returns:
            await self._tell(self._remote.take_back(self._take_returns()))

    async def _send_touches(self) -> None:
        while self._touched:
            touched, self._touched = self._touched, {}
            await self._tell(self._remote.touch(touched))
        self._touching = False

    async def _hand_over(self, batch: list[_Handover]) -> list[bool]:
        if not self.answers:  # or each batch in the queue would wait out a timeout of its own
            raise ConnectionError(f"node {self.name} does not answer")
        chunks = [(handover.chunk, handover.used_at) for handover in batch]
        return await self._watched(self._remote.adopt(self._local.node, chunks, self._local.epochs()))

    async def _fetch(self, batch: list[Fetch]) -> list[SourceChunk | None]:
        self._fit_window()
        results: dict[Fetch, SourceChunk | None] = {}
        wanted = batch
        while wanted:
            verified, ask_again = await self._fetch_once(wanted)
            results.update(zip(wanted, verified, strict=True))
            wanted = [wanted[position] for position in ask_again if not wanted[position].abandoned]
        return [results[fetch] for fetch in batch]

    async def _fetch_once(self, batch: list[Fetch]) -> _Round:
        *preferred, last = self._local.transports
        for transport in preferred:
            if time.monotonic() >= self._failed_transports.get(transport.name, 0):
                try:
                    return await self._fetch_by(transport, batch)
                except TransportError as error:
                    logger.warning("Falling back from %s for node %s: %s", transport.name, self.name, error)
                    self._failed_transports[transport.name] = time.monotonic() + _AVOID_TRANSPORT_S
        return await self._fetch_by(last, batch)

    async def _fetch_by(self, transport: Transport, batch: list[Fetch]) -> _Round:
        wanted = [(fetch.key, fetch.size) for fetch in batch]
        request = FetchRequest(
            wanted, self._local.epochs(), transport.name, transport.greeting(self.name), self._take_returns()
        )
        reply = await self._watched(self._remote.lend(request))
        try:
            if reply is None:
                raise TransportError(f"the peer has no {transport.name}")
            await transport.receive(self.name, reply.offer, reply.chunks, batch)
        except TransportError as error:
            self.transport_error = str(error)
            raise
        finally:
            if reply is not None:
                self._returns.append(reply.number)
                self._local.background.spawn(self._return_loans())
        self.transport_used = transport.name
        chunks = reply.chunks
        ask_again = reply.ask_again
        if transport is self._local.transports[0]:
            self.transport_error = None
        for position in reply.corrupt:
            batch[position].corrupt = True
        del reply  # frees the Ray object
        arrived = [item if fetch.claimed else None for item, fetch in zip(chunks, batch, strict=True)]
        verified = await in_thread(lambda: list(map(_verified, arrived, batch)))
        for fetch, item, sound in zip(batch, arrived, verified, strict=True):
            if item is not None and sound is None:
                fetch.corrupt = True
                self.corrupt += 1
        return _Round(verified, ask_again)


def _verified(source: SourceChunk | None, fetch: Fetch) -> SourceChunk | None:
    if source is None or (source.chunk.key, source.chunk.size) != (fetch.key, fetch.size):
        return None
    return source if payload_checksum(fetch.buffer[: fetch.size]) == source.checksum else None
