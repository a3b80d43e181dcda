"""The holder's end of the TCP transport."""

import asyncio
import logging
import os
import secrets
import socket
import threading
from contextlib import ExitStack, closing, suppress

from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.pool.tcp_stream import HOLDER, READER, Stream
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.handshake import SECRET_BYTES, Endpoint

SILENCE_S = 60.0
"""A connection whose reader neither asks nor reads for this long is closed. Readers close idle ones sooner."""
HANDSHAKE_S = 2.0
_MAX_HANDSHAKES = 256
"""One more ends the oldest, so silent clients can neither use up file descriptors nor keep a shard out."""
_ACCEPT_RETRY_S = 0.1
logger = logging.getLogger(__name__)


class TcpServer:
    """Sends ranges of the arena to shards that know its secret, with a thread for each connection.

    It only reads the arena, and knows nothing of slots. A reader that asks for a reused slot sees a wrong checksum.
    """

    def __init__(self, arena: Arena, host: str, background: Background) -> None:
        """Listens on a free port of `host`, or raises OSError. Close `background` before this server."""
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with ExitStack() as on_failure:
            self._listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
            on_failure.callback(self._listener.close)
            self._arena_fd = os.open(arena.ref.path, os.O_RDONLY)
            on_failure.pop_all()
        self._listener.setblocking(False)
        self._arena_bytes = arena.ref.size
        self._background = background
        self._handshakes: dict[Stream, asyncio.Task[None]] = {}
        """The oldest comes first."""
        self._threads: dict[Stream, threading.Thread] = {}
        self._lock = threading.Lock()
        """Guards `_threads`, so that no stream is interrupted while its thread closes it."""
        bound_host, port, *_ = self._listener.getsockname()
        self.endpoint = Endpoint(bound_host, port, secrets.token_bytes(SECRET_BYTES))
        background.spawn(self._accept_for_ever())

    def close(self) -> None:
        self._listener.close()
        with self._lock:
            threads = list(self._threads.values())
            for stream in self._threads:
                stream.interrupt()
        for thread in threads:
            thread.join()
        os.close(self._arena_fd)

    async def _accept_for_ever(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                logger.warning("Cannot accept another shard's connection: %s", error)
                await asyncio.sleep(_ACCEPT_RETRY_S)
                continue
            if len(self._handshakes) >= _MAX_HANDSHAKES:
                oldest = next(iter(self._handshakes))
                self._handshakes.pop(oldest).cancel()
            stream = Stream(connection)
            self._handshakes[stream] = self._background.spawn(self._admit(stream))
            await asyncio.sleep(0)  # the handshake starts, and from then on closes its stream if it is cancelled

    async def _admit(self, stream: Stream) -> None:
        with suppress(OSError), ExitStack() as on_failure:
            on_failure.callback(stream.close)
            try:
                async with asyncio.timeout(HANDSHAKE_S):
                    await stream.authenticate(self.endpoint.secret, HOLDER, READER, SILENCE_S)
            finally:
                self._handshakes.pop(stream, None)
            thread = threading.Thread(target=self._serve, args=(stream,), name="kvgrid-send", daemon=True)
            with self._lock:
                thread.start()
                self._threads[stream] = thread
            on_failure.pop_all()

    def _serve(self, stream: Stream) -> None:
        with closing(stream):
            with suppress(OSError):
                while True:
                    stream.serve(self._arena_fd, self._arena_bytes)
            with self._lock:
                del self._threads[stream]
