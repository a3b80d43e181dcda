"""A replica's, a scheduler's or a worker's connection to its node's shard. All three use their engine's id."""

import asyncio
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from kvgrid_cache.client.bridge import ShardAddress, connect_to_shard
from kvgrid_cache.types import protocol
from kvgrid_cache.types.protocol import (
    ArenaRef,
    Commit,
    Hello,
    Message,
    Ping,
    Release,
    Stage,
    Staged,
    StagedPiece,
    StagePiece,
    Welcome,
)

_RECONNECT_S = 0.25
_PING_AFTER_S = 0.25
_STALLED_AFTER_S = 1.5
_MAX_UNSENT = 65536
_UNNUMBERED = 0
"""The call number of a message whose answer nobody waits for."""


def start_loop_thread(name: str) -> asyncio.AbstractEventLoop:
    """An event loop for a process whose own thread must never wait for the shard."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


class ShardLink:
    """Sends messages to the shard, and reconnects when it restarts. Only the event loop that runs `run` may call it."""

    def __init__(
        self, address: ShardAddress, engine: int, on_arena: Callable[[ArenaRef | None], None] | None = None
    ) -> None:
        """That loop calls `on_arena` with each new arena, and with None when the shard cannot be reached."""
        self._address = address
        self._engine = engine
        self._on_arena = on_arena
        self._writer: asyncio.StreamWriter | None = None
        self._calls: dict[int, asyncio.Future[Message | None]] = {}
        self._numbers = itertools.count(1)
        self._stalled = False
        self._heard_at = 0.0
        self.arena: ArenaRef | None = None
        self.last_arena_id: int | None = None
        """Unlike `arena`, it stays while the shard cannot be reached."""
        self._unsent: deque[Message] = deque(maxlen=_MAX_UNSENT)

    @property
    def usable(self) -> bool:
        return self.arena is not None and not self._stalled

    async def run(self) -> None:
        while True:
            try:
                with suppress(OSError):
                    await self._connect_and_receive()
            finally:
                if self._writer is not None:
                    self._writer.close()
                self._writer = None
                self._stalled = False
                for reply in self._calls.values():
                    if not reply.done():
                        reply.set_result(None)
                self._set_arena(None)
            await asyncio.sleep(_RECONNECT_S)

    def send(self, arena: int, message: Message) -> None:
        """Sends to the shard that owns `arena`. If that one has gone, so has everything the message is about.

        A shard can outlive a connection through a bridge. So what gives slots back waits for the next connection.
        """
        if arena != self.last_arena_id:
            return
        if self._writer is not None and self.arena is not None and not self._writer.is_closing():
            protocol.send(self._writer, _UNNUMBERED, message)
        elif isinstance(message, Commit | Release):
            self._unsent.append(message)

    async def call(self, message: Message) -> Message | None:
        """Waits as long as it takes; None if the shard is gone."""
        if self._writer is None or self.arena is None:
            return None
        number = next(self._numbers)
        reply: asyncio.Future[Message | None] = asyncio.get_running_loop().create_future()
        self._calls[number] = reply
        try:
            protocol.send(self._writer, number, message)
            return await reply
        finally:
            del self._calls[number]

    async def stage(self, request: Stage) -> Staged | None:
        """None, and no lease, if the shard is gone or stalled."""
        reply = await self._ask_for_lease(request)
        return reply if isinstance(reply, Staged) else None

    async def stage_piece(self, request: StagePiece) -> StagedPiece | None:
        """None, and no lease, if the shard is gone or stalled."""
        reply = await self._ask_for_lease(request)
        return reply if isinstance(reply, StagedPiece) else None

    async def call_while_alive(self, message: Message, timeout_s: float) -> Message | None:
        """Gives up early on a shard that answers no pings. Later calls then fail at once, until it speaks again."""
        arena = self.arena
        started = time.monotonic()
        call = asyncio.ensure_future(self.call(message))
        pinged_at = 0.0
        unanswered = 0
        try:
            while True:
                await asyncio.wait([call], timeout=_PING_AFTER_S)
                if call.done():
                    return call.result()
                # Counting pings, not seconds, keeps a pause of this process from being blamed on the shard.
                unanswered = 0 if self._heard_at > pinged_at else unanswered + 1
                if unanswered * _PING_AFTER_S >= _STALLED_AFTER_S:
                    self._stalled = True
                if arena is None or self._stalled or time.monotonic() - started > timeout_s:
                    return None
                pinged_at = time.monotonic()
                self.send(arena.id, Ping())
        finally:
            call.cancel()

    async def _ask_for_lease(self, request: Stage | StagePiece) -> Message | None:
        if self.arena is None or self._stalled:
            return None
        arena = self.arena.id
        # The shard may wait one deadline for room, and another for the reads.
        timeout_s = 2 * request.deadline_s + _STALLED_AFTER_S
        reply = None
        try:
            reply = await self.call_while_alive(request, timeout_s)
        finally:
            if reply is None:
                self.send(arena, Release(request.lease))
        return reply

    async def _connect_and_receive(self) -> None:
        reader, self._writer = await connect_to_shard(self._address)
        protocol.send(self._writer, _UNNUMBERED, Hello(self._engine))
        while True:
            number, message = await protocol.receive(reader)
            self._stalled = False
            self._heard_at = time.monotonic()
            if isinstance(message, Welcome):
                self._send_unsent(self._writer, message.arena.id)
                self._set_arena(message.arena)
            elif number in self._calls and not self._calls[number].done():
                self._calls[number].set_result(message)

    def _send_unsent(self, writer: asyncio.StreamWriter, arena: int) -> None:
        """Nothing is ever sent twice, since a slot that has come back may be granted anew."""
        if arena == self.last_arena_id:
            for message in self._unsent:
                protocol.send(writer, _UNNUMBERED, message)
        self._unsent.clear()
        self.last_arena_id = arena

    def _set_arena(self, arena: ArenaRef | None) -> None:
        self.arena = arena
        if self._on_arena is not None:
            self._on_arena(arena)
