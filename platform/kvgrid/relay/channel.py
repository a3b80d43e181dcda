"""An authenticated connection that carries the messages of many requests.

Both ends first prove that they know the replica's secret, which never crosses the connection. After that, each frame
is an 8-byte length and a MessagePack list of messages.

In a rolling update two releases read each other's messages. So a new field goes last and has a default, and a new
kind of message is sent only to an end that has asked for it.
"""

import asyncio
import socket
from typing import Generic, NamedTuple, TypeVar

import msgspec

from kvgrid.messages import Call, Head
from kvgrid_cache.types.handshake import authenticate, read_exactly

WINDOW_BYTES = 256 << 10
"""A replica stops sending a stream once this much of it has not been passed on to the client."""
HEARTBEAT_S = 2.0
SILENCE_S = 30.0
"""After this long without a sign of the other end, the connection is closed. Serve's health check waits as long."""
READ_BUFFER_BYTES = 1 << 20
_LENGTH_BYTES = 8


class Endpoint(NamedTuple):
    """Where a replica listens. Serve hands this to the gateways, over Ray's own connections."""

    host: str
    port: int
    secret: bytes

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


class Usage(msgspec.Struct, array_like=True, frozen=True):
    """What the engine has done for one request. A prompt counts once it has been computed to its end."""

    cached: dict[str, int] = {}
    """Prompt tokens by tier."""
    missed: dict[str, int] = {}
    """The other prompt tokens, by reason."""
    output_tokens: int = 0
    prefill_saved_s: float = 0.0

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached.values())

    @property
    def prompt_tokens(self) -> int:
        return self.cached_tokens + sum(self.missed.values())


class Message(msgspec.Struct, array_like=True, gc=False):
    """The base of all messages on a connection."""

    stream: int
    """The request that the message belongs to. The gateway numbers the requests on each connection."""


class Open(Message, tag=0):
    """Starts a request."""

    call: Call
    wants_progress: bool = False


class Credit(Message, tag=1):
    """The gateway has passed on `size` more bytes of the answer, so the replica may send as many again."""

    size: int


class Cancel(Message, tag=2):
    """The client has gone."""


class FirstToken(Message, tag=3):
    """The engine has computed the prompt."""


class Start(Message, tag=4):
    """The answer's status and headers. The first `Data` follows at once."""

    head: Head


class Data(Message, tag=5):
    """A piece of the answer's body."""

    body: bytes


class End(Message, tag=6):
    """The last message of a stream, also of a cancelled one. Unless it is `complete`, the answer broke off."""

    complete: bool
    usage: Usage | None = None
    """None if the request gave the engine nothing to do."""


class Progress(Message, tag=7):
    """A running request's usage so far. It goes with each heartbeat, so that little is lost if the replica dies."""

    usage: Usage


ToReplica = Open | Credit | Cancel
ToGateway = FirstToken | Start | Data | End | Progress
Incoming = TypeVar("Incoming", ToReplica, ToGateway)


class Channel(Generic[Incoming]):
    """One end of a connection. Use it from one event loop."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        decoder: "msgspec.msgpack.Decoder[list[Incoming]]",
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder: msgspec.msgpack.Decoder[list[Incoming]] = decoder
        self._encoder = msgspec.msgpack.Encoder()
        self._loop = asyncio.get_running_loop()
        self._outbox: list[Message] = []
        # Without this limit, the kernel would resend for 15 minutes to a machine that has lost power.
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SILENCE_S * 1000))

    async def authenticate(self, secret: bytes, own_role: bytes, other_role: bytes) -> None:
        """Raises PermissionError unless the other end knows `secret`."""
        await authenticate(self._reader, self._writer, secret, own_role, other_role)

    def send(self, message: Message) -> None:
        """Never waits. All that is sent in one turn of the event loop, such as one engine step, goes in one write."""
        if not self._outbox:
            self._loop.call_soon(self._flush_if_any)
        self._outbox.append(message)

    def flush(self) -> None:
        """Writes what has been sent. If that is nothing, it writes an empty frame, which serves as a heartbeat."""
        frame = self._encoder.encode(self._outbox)
        self._outbox = []
        if not self._writer.is_closing():
            self._writer.writelines((len(frame).to_bytes(_LENGTH_BYTES, "big"), frame))

    async def receive(self) -> list[Incoming]:
        """Waits for the next frame. Raises OSError once the connection has ended."""
        length = int.from_bytes(await read_exactly(self._reader, _LENGTH_BYTES), "big")
        return self._decoder.decode(await read_exactly(self._reader, length))

    async def close(self) -> None:
        """Delivers what has been sent, and then closes."""
        self.flush()
        self._writer.close()
        await self._writer.wait_closed()

    def abort(self) -> None:
        """Closes at once, and drops what has not been delivered."""
        self._writer.transport.abort()

    def _flush_if_any(self) -> None:
        if self._outbox:
            self.flush()
