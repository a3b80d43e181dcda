"""The replica's end of its sockets to gateways."""

import asyncio
import logging
import secrets
import ssl
from collections.abc import Callable, Coroutine
from contextlib import suppress

import msgspec

from kvgrid.messages import Call, Head
from kvgrid.relay import channel as wire
from kvgrid.relay.channel import (
    Channel,
    Credit,
    Data,
    End,
    Endpoint,
    FirstToken,
    Open,
    Progress,
    Start,
    ToReplica,
    Usage,
)
from kvgrid_cache.tasks import Background, Signal
from kvgrid_cache.types import handshake

_decoder = msgspec.msgpack.Decoder(list[ToReplica])
logger = logging.getLogger("ray.serve")


class Answer:
    """Where a replica writes its answer to one request. Once the answer has ended, writes are dropped."""

    def __init__(self, channel: Channel[ToReplica], stream: int) -> None:
        self._channel = channel
        self._stream = stream
        self._window = wire.WINDOW_BYTES
        """How many more bytes may be sent before the gateway gives credit."""
        self._window_changed = Signal()
        self.ended = asyncio.Event()
        """Set by `end`, and when the client or its gateway has gone."""
        self.read_usage: Callable[[], Usage | None] = lambda: None
        """The handler sets it. It gives the request's usage so far."""
        self._end_sent = False

    def first_token(self) -> None:
        if not self.ended.is_set():
            self._channel.send(FirstToken(self._stream))

    def start(self, head: Head) -> None:
        """Sends the head. From here on, the gateway no longer tries another replica."""
        if not self.ended.is_set():
            self._channel.send(Start(self._stream, head))

    async def write(self, body: bytes) -> None:
        """Sends a piece of the body. It first waits while the client is a whole window behind."""
        while self._window <= 0 and not self.ended.is_set():
            await self._window_changed.wait()
        if not self.ended.is_set():
            self._window -= len(body)
            self._channel.send(Data(self._stream, body))

    def end(self, complete: bool) -> None:
        """Unless the answer is `complete`, the gateway treats the request as failed."""
        if not self.ended.is_set():
            self._send_end(complete)

    def close(self) -> None:
        """The server calls it when the handler has returned. A gateway that has cancelled waits for the usage."""
        if not self._end_sent:
            self._send_end(complete=False)

    def send_progress(self) -> None:
        if not self._end_sent and (usage := self._usage()) is not None:
            self._channel.send(Progress(self._stream, usage))

    def credit(self, size: int) -> None:
        """The server calls it when the gateway has passed on `size` more bytes."""
        self._window += size
        self._window_changed.fire()

    def cancel(self) -> None:
        """Ends the answer without a word to the gateway. The handler notices that by `ended`."""
        self.ended.set()
        self._window_changed.fire()

    def _send_end(self, complete: bool) -> None:
        self._end_sent = True
        self.cancel()
        self._channel.send(End(self._stream, complete, self._usage()))

    def _usage(self) -> Usage | None:
        try:
            return self.read_usage()
        except Exception:  # it must stop neither the end of this answer nor the heartbeats
            logger.exception("Could not count a request's usage")
            return None


class RelayServer:
    """Accepts the gateways' connections, and runs `handler` as a task for each request.

    A handler is not cancelled when its client goes, so it must watch `Answer.ended`. A handler that returns without
    ending its answer has failed.
    """

    def __init__(self, handler: Callable[[Call, Answer], Coroutine[object, object, None]]) -> None:
        self._handler = handler
        self._secret = secrets.token_bytes(handshake.SECRET_BYTES)
        self._channels: set[Channel[ToReplica]] = set()
        self._progressing: set[Answer] = set()
        """The running requests whose gateway wants `Progress`."""
        self._background = Background()
        self._request_ended = Signal()
        self.running = 0
        """Requests whose handler has not returned."""

    async def start(self, host: str) -> Endpoint:
        """Listens on a free port of `host`."""
        tls = handshake.tls_context(ssl.Purpose.CLIENT_AUTH)
        self._server = await asyncio.start_server(self._accept, host, 0, limit=wire.READ_BUFFER_BYTES, ssl=tls)
        self._background.spawn(self._send_heartbeats())
        port = self._server.sockets[0].getsockname()[1]
        return Endpoint(host, port, self._secret)

    async def drain(self) -> None:
        """Closes once no request is running. A gateway whose request comes too late tries another replica."""
        while self.running:
            await self._request_ended.wait()
        self._server.close()
        await asyncio.gather(*(channel.close() for channel in self._channels), return_exceptions=True)
        await self._background.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._background.spawn(self._serve(Channel(reader, writer, _decoder)))

    async def _serve(self, channel: Channel[ToReplica]) -> None:
        answers: dict[int, Answer] = {}
        try:
            with suppress(OSError):
                async with asyncio.timeout(handshake.HANDSHAKE_S):
                    await channel.authenticate(self._secret, b"replica", b"gateway")
                self._channels.add(channel)
                while True:
                    for message in await channel.receive():
                        self._dispatch(message, channel, answers)
        finally:
            self._channels.discard(channel)
            channel.abort()
            for answer in answers.values():
                answer.cancel()

    def _dispatch(self, message: ToReplica, channel: Channel[ToReplica], answers: dict[int, Answer]) -> None:
        if isinstance(message, Open):
            answers[message.stream] = Answer(channel, message.stream)
            self.running += 1
            self._background.spawn(self._handle(message, answers))
            return
        answer = answers.get(message.stream)
        if answer is None:  # the request has ended meanwhile
            return
        if isinstance(message, Credit):
            answer.credit(message.size)
        else:
            answer.cancel()

    async def _handle(self, request: Open, answers: dict[int, Answer]) -> None:
        answer = answers[request.stream]
        if request.wants_progress:
            self._progressing.add(answer)
        try:
            if not answer.ended.is_set():
                await self._handler(request.call, answer)
        finally:
            self._progressing.discard(answer)
            del answers[request.stream]
            self.running -= 1
            self._request_ended.fire()
            answer.close()

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(wire.HEARTBEAT_S)
            for answer in self._progressing:
                answer.send_progress()
            for channel in self._channels:
                channel.flush()
