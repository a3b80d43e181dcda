"""The default transport: several TCP streams, from the holder's arena straight into the reader's."""

import asyncio
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.pool.messages import PEER_TIMEOUT_S
from kvgrid_cache.pool.tcp_server import HANDSHAKE_S, SILENCE_S, TcpServer
from kvgrid_cache.pool.tcp_stream import HOLDER, READER, Piece, Stream
from kvgrid_cache.pool.transport import Fetch, SourceChunk, TransportError
from kvgrid_cache.tasks import Background, outlast
from kvgrid_cache.types.handshake import Endpoint

_STREAMS_PER_LINK = 8
"""One stream is bound by one core, and clouds limit each flow."""
_STREAMS_PER_BATCH = 4
"""With two batches on a link, one fills it while the other waits out a round trip."""
_MIN_STRIPE_BYTES = 1 << 20
_CONNECT_S = HANDSHAKE_S
"""This is what a firewall that drops packets costs a fetch, before it falls back."""
_STALL_S = 5.0
_IDLE_S = SILENCE_S / 2
_MAX_THREADS = 128 * _STREAMS_PER_LINK
"""A thread starts only if all others are busy. The limit is high, so that stalled peers cannot hold up the rest."""


class _Link:
    """The streams to one holder. Only the event loop may call it."""

    def __init__(self, endpoint: Endpoint, threads: ThreadPoolExecutor) -> None:
        self._endpoint = endpoint
        self._threads = threads
        self._turns = asyncio.Semaphore(_STREAMS_PER_LINK)
        self._idle: dict[Stream, asyncio.TimerHandle] = {}
        """Each with the timer that closes it."""
        self._reads: set[asyncio.Task[None]] = set()

    def start_reads(self, chunks: Sequence[Piece]) -> list[asyncio.Task[None]]:
        """Whole chunks are cheaper to verify. They are cut up only if they would leave most streams idle."""
        are_enough = len(self._reads) + len(chunks) >= _STREAMS_PER_BATCH
        stripes = _whole_chunks(chunks) if are_enough else _equal_parts(chunks)
        reads = [asyncio.create_task(self._read(stripe)) for stripe in stripes]
        for read in reads:
            self._reads.add(read)
            read.add_done_callback(self._reads.discard)
        return reads

    def close_idle(self) -> None:
        while self._idle:
            self._take_idle().close()

    async def _read(self, pieces: Sequence[Piece]) -> None:
        """Even if it fails or is cancelled, it ends only once nothing can write to the pieces."""
        async with self._turns:
            stream = self._take_idle() if self._idle else await self._connect()
            loop = asyncio.get_running_loop()
            reading = loop.run_in_executor(self._threads, stream.read, pieces)
            try:
                await asyncio.shield(reading)
            except BaseException:
                stream.interrupt()
                await outlast(reading)
                stream.close()
                raise
            self._idle[stream] = loop.call_later(_IDLE_S, self._close, stream)

    def _take_idle(self) -> Stream:
        stream, timer = self._idle.popitem()
        timer.cancel()
        return stream

    def _close(self, stream: Stream) -> None:
        del self._idle[stream]
        stream.close()

    async def _connect(self) -> Stream:
        family = socket.AF_INET6 if ":" in self._endpoint.host else socket.AF_INET
        stream = Stream(socket.socket(family))
        try:
            async with asyncio.timeout(_CONNECT_S):
                await stream.connect(self._endpoint)
                await stream.authenticate(self._endpoint.secret, READER, HOLDER, _STALL_S)
        except BaseException:
            stream.close()
            raise
        return stream


class TcpTransport:
    """The `Transport` that needs nothing but a route between the nodes. It opens its port when a peer first asks."""

    name = "tcp"

    def __init__(self, arena: Arena, host: str, background: Background) -> None:
        """Close `background` before this transport."""
        self._arena = arena
        self._host = host
        self._background = background
        self._server: TcpServer | None = None
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "kvgrid-receive")
        self._links: WeakValueDictionary[Endpoint, _Link] = WeakValueDictionary()
        """A link lasts while it has a read or an idle stream."""

    def greeting(self, node: str) -> None:
        return None

    def offer(self, chunks: Sequence[SourceChunk | None], greeting: None) -> Endpoint | str:
        """A string says why this shard cannot listen."""
        if self._server is None:
            try:
                self._server = TcpServer(self._arena, self._host, self._background)
            except OSError as error:
                return f"the peer cannot listen on {self._host}: {error}"
        return self._server.endpoint

    async def receive(
        self, node: str, offer: Endpoint | str, chunks: Sequence[SourceChunk | None], fetches: Sequence[Fetch]
    ) -> None:
        if isinstance(offer, str):
            raise TransportError(offer)
        claimed = [
            (source, fetch)
            for source, fetch in zip(chunks, fetches, strict=True)
            if source is not None and source.chunk.size == fetch.size and fetch.claim()
        ]
        if not claimed:
            return
        link = self._links.get(offer)
        if link is None:
            link = _Link(offer, self._threads)
            self._links[offer] = link
        pieces = [Piece(source.offset, fetch.buffer[: fetch.size], fetch.set_checksum) for source, fetch in claimed]
        reads = link.start_reads(pieces)

        def stop_if_unwanted() -> None:
            if all(fetch.abandoned for _, fetch in claimed):
                for read in reads:
                    read.cancel()

        for _, fetch in claimed:
            fetch.on_abandoned = stop_if_unwanted
        try:
            failure = await _first_failure(reads)
        finally:
            for _, fetch in claimed:
                fetch.on_abandoned = None
        if failure is not None:
            link.close_idle()  # whatever broke one stream has probably broken these
            raise TransportError(f"TCP to {offer}: {str(failure) or 'no answer in time'}") from failure

    def close(self) -> None:
        for link in list(self._links.values()):
            link.close_idle()
        self._threads.shutdown()
        if self._server is not None:
            self._server.close()


def _whole_chunks(chunks: Sequence[Piece]) -> list[list[Piece]]:
    """Deals a batch's chunks out to the streams."""
    total = sum(len(chunk.buffer) for chunk in chunks)
    streams = min(len(chunks), _STREAMS_PER_LINK, -(-total // _MIN_STRIPE_BYTES))
    return [list(chunks[stream::streams]) for stream in range(streams)]


def _equal_parts(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Cuts a batch into equal parts, one for each stream. So even a single chunk comes over several streams."""
    total = sum(len(piece.buffer) for piece in pieces)
    stripe_bytes = max(_MIN_STRIPE_BYTES, -(-total // _STREAMS_PER_BATCH))
    stripes: list[list[Piece]] = []
    room = 0
    for offset, buffer, _ in pieces:
        while buffer:
            if not room:
                stripes.append([])
                room = stripe_bytes
            part = buffer[:room]
            stripes[-1].append(Piece(offset, part))
            offset += len(part)
            room -= len(part)
            buffer = buffer[len(part) :]
    return stripes


async def _first_failure(reads: Sequence[asyncio.Task[None]]) -> BaseException | None:
    """Stops the other reads when one fails, or once the holder may have reused its slots. Ends only when all have."""
    try:
        done, pending = await asyncio.wait(reads, timeout=PEER_TIMEOUT_S, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for read in reads:
            read.cancel()
        for read in reads:
            await outlast(read)
    for read in done:
        if not read.cancelled() and read.exception():
            return read.exception()
    return TimeoutError() if pending else None
