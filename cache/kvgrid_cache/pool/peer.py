"""Another node's shard, as a place to read chunks from and to write them to."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from kvgrid_cache.disk.format import payload_checksum
from kvgrid_cache.named_actor import Remote
from kvgrid_cache.policy.lower_tier import VerifiedChunk
from kvgrid_cache.pool.batching import Batcher, BatchItem, ByteBudget
from kvgrid_cache.pool.messages import PEER_TIMEOUT_S, FetchRequest, PeerApi
from kvgrid_cache.pool.transport import Fetch, RayTransport, SourceChunk, Transport, TransportError
from kvgrid_cache.pool.window import Window
from kvgrid_cache.tasks import Background, in_thread
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.errors import CorruptChunk
from kvgrid_cache.types.rates import Meter
from kvgrid_cache.types.status import PeerStatus

T = TypeVar("T")
AVOID_PEER_S = 2.0
"""A peer that failed a call is passed over for this long."""
_MIN_AVOID_TRANSPORT_S = 4.0
_MAX_AVOID_TRANSPORT_S = 60.0
_REPORT_FINISHED_AFTER_S = 0.02
"""Within a long restore the next fetch comes sooner than this, and reports the finished ones at no cost."""
_VERIFY_ALONE_BYTES = 4 << 20
"""A chunk of this size gets a thread of its own for its checksum."""
logger = logging.getLogger(__name__)


class LocalEnd(NamedTuple):
    """This shard's side of its links, which all of its peers share."""

    node: str
    transports: Sequence[Transport]
    """In order of preference."""
    epochs: Callable[[], Epochs]
    max_window_bytes: int
    ray_objects: ByteBudget
    """Bounds what arrives through Ray's object store."""
    inbound: Meter
    background: Background


@dataclass(eq=False)
class _RemoteWrite(BatchItem):
    """A chunk that the peer is to put on its disk."""

    chunk: Chunk
    used_at: int


class _FetchOutcome(NamedTuple):
    """What one call to the peer brought, by index into its batch."""

    verified: list[SourceChunk | None]
    ask_again: list[int]


@dataclass(eq=False)
class _Route:
    """The queue of fetches from one peer by one transport, and whether that transport works."""

    transport: Transport
    fetches: Batcher[Fetch, SourceChunk | None]
    avoid_until: float = 0.0
    avoid_s: float = _MIN_AVOID_TRANSPORT_S
    """It doubles with each failure in a row, so one reset costs little, and a firewall is seldom tried."""

    @property
    def is_avoided(self) -> bool:
        return time.monotonic() < self.avoid_until

    def avoid(self) -> None:
        self.avoid_until = time.monotonic() + self.avoid_s
        self.avoid_s = min(2 * self.avoid_s, _MAX_AVOID_TRANSPORT_S)


class Peer:
    """The `Source` for one other node. It batches calls to that node's shard, on this shard's event loop."""

    tier = Tier.REMOTE

    def __init__(self, node: str, remote: Remote[PeerApi], local: LocalEnd) -> None:
        self.name = node
        self.meter = Meter()
        self.failing = False
        """Whether the last call got no answer."""
        self._shard = remote.within(PEER_TIMEOUT_S)
        self._local = local
        self._read_window = Window(local.max_window_bytes)
        self._write_window = Window(local.max_window_bytes)
        self._routes = {transport.name: self._route(transport) for transport in local.transports}
        self._writes = Batcher(self._write_batch, [self._write_window], local.background)
        self._avoid_until = 0.0
        self._unsent_touches: dict[bytes, int] = {}
        self._sending_touches = False
        self._finished_fetches: list[int] = []
        """The fetches whose slots the peer still holds, though this shard has its copies."""
        self._last_transport: str | None = None
        self._transport_error: str | None = None
        self._corrupt_chunks = 0

    @property
    def answers(self) -> bool:
        """False for AVOID_PEER_S after a call has failed."""
        return time.monotonic() >= self._avoid_until

    async def read(self, key: bytes, size: int, buffer: memoryview) -> VerifiedChunk | None:
        self._read_window.fit(size)
        *preferred, last_resort = self._routes.values()
        with self._local.inbound.transfer(size):
            for route in preferred:
                if not route.is_avoided:
                    with suppress(TransportError):
                        return await self._read_by(route, Fetch(size, key, buffer))
            return await self._read_by(last_resort, Fetch(size, key, buffer))

    async def write(self, chunk: Chunk, used_at: int) -> bool:
        """Has the peer fetch a chunk that this shard holds, and put it on its disk."""
        self._write_window.fit(chunk.size)
        return await self._writes.submit(_RemoteWrite(chunk.size, chunk, used_at))

    def touch(self, key: bytes, used_at: int) -> None:
        self._unsent_touches[key] = used_at
        if not self._sending_touches:
            self._sending_touches = True
            self._local.background.spawn(self._send_touches())

    def status(self) -> PeerStatus:
        return {
            "node": self.name,
            "transport": self._last_transport,
            "transport_error": self._transport_error,
            "bytes_per_s": self.meter.rate,
            "bytes_fetched": self.meter.totals.bytes,
            "corrupt_chunks": self._corrupt_chunks,
            "failing": self.failing,
        }

    def _route(self, transport: Transport) -> _Route:
        budgets: list[ByteBudget] = [self._read_window]
        if transport.name == RayTransport.name:
            # One peer gets half of the budget, so that a stalled one cannot hold all of it.
            budgets += [ByteBudget(self._local.ray_objects.limit // 2), self._local.ray_objects]
        return _Route(transport, Batcher(partial(self._fetch, transport.name), budgets, self._local.background))

    async def _read_by(self, route: _Route, fetch: Fetch) -> VerifiedChunk | None:
        source = await route.fetches.submit(fetch)
        if fetch.corrupt:
            raise CorruptChunk(f"a chunk from node {self.name} is damaged")
        if source is None:
            return None
        padding = fetch.buffer[fetch.size :]  # it may go to disk too, and may hold another tenant's bytes
        padding[:] = bytes(len(padding))
        return VerifiedChunk(source.chunk, source.checksum)

    async def _track_health(self, call: Awaitable[T]) -> T:
        try:
            answer = await call
        except ConnectionError:
            self.failing = True
            self._avoid_until = time.monotonic() + AVOID_PEER_S
            raise
        self.failing = False
        return answer

    async def _time_call(self, call: Awaitable[T], window: Window) -> T:
        began = time.monotonic()
        answer = await self._track_health(call)
        window.delays_s.append(time.monotonic() - began)
        return answer

    def _take_finished(self) -> list[int]:
        finished = self._finished_fetches
        self._finished_fetches = []
        return finished

    async def _report_finished(self) -> None:
        await asyncio.sleep(_REPORT_FINISHED_AFTER_S)
        if self._finished_fetches:
            with suppress(ConnectionError):
                await self._track_health(self._shard.finish_fetches(self._take_finished()))

    async def _send_touches(self) -> None:
        while self._unsent_touches:
            touches = self._unsent_touches
            self._unsent_touches = {}
            with suppress(ConnectionError):
                await self._track_health(self._shard.touch(touches))
        self._sending_touches = False

    async def _write_batch(self, batch: list[_RemoteWrite]) -> list[bool]:
        if not self.answers:  # or each batch in the queue would wait out a timeout of its own
            raise ConnectionError(f"node {self.name} does not answer")
        chunks = [(write.chunk, write.used_at) for write in batch]
        with self._write_window.meter.transfer(sum(write.size for write in batch)):
            call = self._shard.adopt(self._local.node, chunks, self._local.epochs())
            return await self._time_call(call, self._write_window)

    async def _fetch(self, transport_name: str, batch: list[Fetch]) -> list[SourceChunk | None]:
        route = self._routes[transport_name]
        if route.is_avoided:  # it failed while this batch was queued
            raise TransportError(f"{transport_name} does not work at the moment")
        results: dict[Fetch, SourceChunk | None] = {}
        wanted = batch
        try:
            with self._read_window.meter.transfer(sum(fetch.size for fetch in batch)) as transfer:
                while wanted:
                    outcome = await self._fetch_by(route.transport, wanted)
                    results.update(zip(wanted, outcome.verified, strict=True))
                    wanted = [wanted[index] for index in outcome.ask_again if not wanted[index].abandoned]
                transfer.moved_bytes = sum(fetch.size for fetch in batch if results[fetch] is not None)
        except TransportError as error:
            self._note_failure(route, error)
            raise
        finally:
            self._local.background.spawn(self._report_finished())
        self._read_window.fit(batch[-1].size)
        return [results[fetch] for fetch in batch]

    def _note_success(self, route: _Route) -> None:
        self._last_transport = route.transport.name
        if route.is_avoided:  # a later batch has failed already
            return
        route.avoid_s = _MIN_AVOID_TRANSPORT_S
        if route.transport is self._local.transports[0]:
            self._transport_error = None

    def _note_failure(self, route: _Route, error: TransportError) -> None:
        self._transport_error = str(error)
        is_last_resort = route.transport is self._local.transports[-1]
        if not is_last_resort and not route.is_avoided:
            logger.warning("Falling back from %s for node %s: %s", route.transport.name, self.name, error)
            route.avoid()

    async def _fetch_by(self, transport: Transport, batch: list[Fetch]) -> _FetchOutcome:
        request = FetchRequest(
            chunks=[(fetch.key, fetch.size) for fetch in batch],
            epochs=self._local.epochs(),
            transport=transport.name,
            greeting=transport.greeting(self.name),
            finished=self._take_finished(),
        )
        reply = await self._time_call(self._shard.begin_fetch(request), self._read_window)
        if reply is None:
            raise TransportError(f"the peer has no {transport.name}")
        try:
            await transport.receive(self.name, reply.offer, reply.chunks, batch)
        finally:
            self._finished_fetches.append(reply.number)
        if any(fetch.claimed and not fetch.abandoned for fetch in batch):  # or nothing has shown that it works
            self._note_success(self._routes[transport.name])
        for index in reply.corrupt:
            batch[index].corrupt = True
        arrived = [
            source if fetch.claimed and not fetch.abandoned else None
            for source, fetch in zip(reply.chunks, batch, strict=True)
        ]
        ask_again = reply.ask_again
        del reply  # frees the Ray object
        return _FetchOutcome(await self._verify(arrived, batch), ask_again)

    async def _verify(self, arrived: list[SourceChunk | None], batch: list[Fetch]) -> list[SourceChunk | None]:
        """Returns `arrived` with None for each chunk that is damaged, and marks those fetches as corrupt."""
        verified: list[SourceChunk | None]
        if all(fetch.checksum is not None for fetch in batch):
            verified = list(map(_if_intact, arrived, batch))
        elif batch[0].size < _VERIFY_ALONE_BYTES:
            verified = await in_thread(lambda: list(map(_if_intact, arrived, batch)))
        else:
            checks = [partial(_if_intact, source, fetch) for source, fetch in zip(arrived, batch, strict=True)]
            verified = await asyncio.gather(*map(in_thread, checks))
        for fetch, source, intact in zip(batch, arrived, verified, strict=True):
            if source is not None and intact is None:
                fetch.corrupt = True
                self._corrupt_chunks += 1
        return verified


def _if_intact(source: SourceChunk | None, fetch: Fetch) -> SourceChunk | None:
    if source is None or source.chunk.key != fetch.key or source.chunk.size != fetch.size:
        return None
    checksum = payload_checksum(fetch.buffer[: fetch.size]) if fetch.checksum is None else fetch.checksum
    return source if checksum == source.checksum else None
