"""The gateway's end of its sockets to replicas."""

import asyncio
import itertools
import ssl
import time
from collections import deque
from collections.abc import Callable

import msgspec

from kvgrid.messages import Call, Head
from kvgrid.relay import channel as wire
from kvgrid.relay.channel import (
    Cancel,
    Channel,
    Credit,
    Data,
    Endpoint,
    FirstToken,
    Open,
    Progress,
    Start,
    ToGateway,
    Usage,
)
from kvgrid_cache.tasks import Background
from kvgrid_cache.types import handshake

SETTLE_S = 5.0
"""How long a cancelled request waits for its final usage. A replica of an older release sends none."""
_decoder = msgspec.msgpack.Decoder(list[ToGateway])


def _without_block_hashes(call: Call) -> Call:
    """The hashes take 2 bytes for each token, and the replica has no use for them.

    The field is left out and not emptied, because an older replica refuses a `TokenisedPrompt` of 8 fields.
    """
    if call.tokenised is None:
        return call
    return call._replace(tokenised=call.tokenised[:-1])  # type: ignore[arg-type]


class Reply:
    """A replica's answer to one request. Whoever opened it must `close` it."""

    def __init__(self, link: "_Link", stream: int, on_first_token: Callable[[], None]) -> None:
        self._link = link
        self._stream = stream
        self._on_first_token = on_first_token
        self._head: Head | None = None
        self._pieces: deque[bytes] = deque()
        self._ended = False
        self._error: OSError | None = None
        self._loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] | None = None
        self._uncredited = 0
        """The bytes that the caller has read, and for which the replica has had no `Credit` yet."""
        self.first_token_at: float | None = None
        """By `time.monotonic`."""
        self.usage: Usage | None = None
        """As the replica last reported it."""
        self.complete = False
        """Whether the replica has sent all of the answer."""
        self.cancelled = False
        """Whether the caller closed the reply while it was running."""
        self._settled = False
        self._on_settled: Callable[[], None] | None = None
        self._settle_timer: asyncio.TimerHandle | None = None

    async def head(self) -> Head:
        """Raises OSError if the replica fails first. The request can then go to another."""
        while self._head is None:
            if self._ended:
                raise self._error or ConnectionError("the replica gave no answer")
            await self._next_arrival()
        return self._head

    async def read(self) -> bytes:
        """All of the body that has arrived, or b"" at its end. Raises OSError if the replica failed before the end."""
        if self._uncredited >= wire.WINDOW_BYTES // 2:  # the caller is back, so it has passed the last piece on
            self._link.channel.send(Credit(self._stream, self._uncredited))
            self._uncredited = 0
        while not self._pieces:
            if self._error is not None:
                raise self._error
            if self._ended:
                return b""
            await self._next_arrival()
        piece = b"".join(self._pieces)
        self._pieces.clear()
        self._uncredited += len(piece)
        return piece

    def close(self) -> None:
        """Stops the request, if it is still running."""
        self._pieces.clear()
        if not self._ended:
            self._ended = True
            self.cancelled = True
            self._link.channel.send(Cancel(self._stream))
            self._settle_timer = self._loop.call_later(SETTLE_S, self._settle)

    def when_settled(self, callback: Callable[[], None]) -> None:
        """Calls back once `usage` is final: at once if it is, and at most `SETTLE_S` after `close`."""
        if self._settled:
            callback()
        else:
            self._on_settled = callback

    def deliver(self, message: ToGateway) -> None:
        """The connection's task calls it for each message of this request."""
        if isinstance(message, Data):
            self._pieces.append(message.body)
        elif isinstance(message, FirstToken):
            self.first_token_at = self.first_token_at or time.monotonic()
            if not self.cancelled:
                self._on_first_token()
            return
        elif isinstance(message, Progress):
            self.usage = message.usage
            return
        elif isinstance(message, Start):
            self._head = message.head
        else:
            self.usage = message.usage
            self.complete = message.complete
            if message.complete:
                self._ended = True
                self._settle()
            else:
                self.fail(ConnectionError("the replica could not finish the answer"))
        self._wake()

    def fail(self, error: OSError) -> None:
        """The caller gets `error` once it has read all that arrived before."""
        if not self._ended:
            self._ended = True
            self._error = error
            self._wake()
        self._settle()

    def _settle(self) -> None:
        """Nothing more will be delivered."""
        self._settled = True
        self._link.replies.pop(self._stream, None)
        if self._settle_timer is not None:
            self._settle_timer.cancel()
        callback = self._on_settled
        self._on_settled = None
        if callback is not None:
            callback()

    def _next_arrival(self) -> asyncio.Future[None]:
        self._arrival = self._loop.create_future()
        return self._arrival

    def _wake(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)


class _Link:
    """The connection to one replica, and the requests that are running on it."""

    def __init__(self, channel: Channel[ToGateway]) -> None:
        self.channel = channel
        self.replies: dict[int, Reply] = {}
        self._streams = itertools.count()
        self._silent_s = 0.0
        self._ended = False

    def open(self, call: Call, on_first_token: Callable[[], None]) -> Reply:
        if self._ended:
            raise ConnectionResetError("the replica closed the connection")
        stream = next(self._streams)
        reply = Reply(self, stream, on_first_token)
        self.replies[stream] = reply
        self.channel.send(Open(stream, _without_block_hashes(call), wants_progress=True))
        self.channel.flush()  # prompts are large, and a frame of hundreds would stall both ends
        return reply

    async def run(self) -> None:
        """Returns when the connection has ended. Its requests have then failed."""
        watchdog = asyncio.create_task(self._abort_when_silent())
        reason = "the gateway is stopping"
        try:
            while True:
                messages = await self.channel.receive()
                self._silent_s = 0.0
                for message in messages:
                    reply = self.replies.get(message.stream)
                    if reply is not None:
                        reply.deliver(message)
        except OSError as error:
            reason = f"it was silent for {wire.SILENCE_S:g} s" if watchdog.done() else str(error)
        finally:
            self._ended = True
            watchdog.cancel()
            self.channel.abort()
            for reply in list(self.replies.values()):
                reply.fail(ConnectionError(f"the connection to the replica ended: {reason}"))

    async def _abort_when_silent(self) -> None:
        """It adds up its sleeps and reads no clock, so that a pause of this process is not blamed on the replica."""
        while self._silent_s < wire.SILENCE_S:
            await asyncio.sleep(wire.HEARTBEAT_S)
            self._silent_s += wire.HEARTBEAT_S
        self.channel.abort()


class RelayClient:
    """Keeps one connection to each replica, which it makes on the first request."""

    def __init__(self) -> None:
        self._links: dict[Endpoint, asyncio.Task[_Link | OSError]] = {}
        self._background = Background()
        self._tls = handshake.tls_context(ssl.Purpose.SERVER_AUTH)

    async def open(self, endpoint: Endpoint, call: Call, on_first_token: Callable[[], None]) -> Reply:
        """Sends a request. Raises OSError if the replica cannot be reached. The caller must close the reply.

        `on_first_token` runs on this event loop, once for each of the request's prompts and samples.
        """
        if endpoint not in self._links:
            self._links[endpoint] = self._background.spawn(self._connect(endpoint))
        link = await asyncio.shield(self._links[endpoint])  # other requests may be waiting for it too
        if isinstance(link, OSError):
            raise ConnectionError(f"cannot connect to {endpoint}: {link!r}")
        return link.open(call, on_first_token)

    async def close(self) -> None:
        await self._background.close()

    async def _connect(self, endpoint: Endpoint) -> _Link | OSError:
        """Returns the error in place of raising it, because the task would log it as its own failure."""
        writer = None
        try:
            async with asyncio.timeout(handshake.HANDSHAKE_S):
                reader, writer = await asyncio.open_connection(
                    endpoint.host, endpoint.port, limit=wire.READ_BUFFER_BYTES, ssl=self._tls
                )
                channel: Channel[ToGateway] = Channel(reader, writer, _decoder)
                await channel.authenticate(endpoint.secret, b"gateway", b"replica")
        except OSError as error:
            if writer is not None:
                writer.transport.abort()
            del self._links[endpoint]
            return error
        link = _Link(channel)
        receiving = self._background.spawn(link.run())
        receiving.add_done_callback(lambda _: self._links.pop(endpoint))
        return link
