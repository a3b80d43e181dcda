"""The shard's side of the engine socket: who holds which slots, and when they come back."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.shard.restorer import RestoreId
from kvgrid_cache.shard.store import Store
from kvgrid_cache.tasks import Background
from kvgrid_cache.types import protocol
from kvgrid_cache.types.protocol import (
    Commit,
    Grant,
    Granted,
    Hello,
    Message,
    Offset,
    Ping,
    Release,
    Stage,
    StagePiece,
    Welcome,
)
from kvgrid_cache.types.status import EnginesStatus

_QUARANTINE_AFTER_S = 300.0


@dataclass(slots=True)
class _Lease:
    """The slots that one request holds, or the task that is still staging them."""

    staging: asyncio.Task[None]
    since: float
    slots: list[Slot] = field(default_factory=list)


@dataclass(slots=True)
class _Engine:
    """What all processes of one engine hold of the arena."""

    number: int
    connections: int = 0
    leases: dict[int, _Lease] = field(default_factory=dict)
    grants: dict[Offset, Slot] = field(default_factory=dict)
    """The write slots, by offset."""
    restores: set[int] = field(default_factory=set)
    """The open restores. They hold no slots."""


class EngineServer:
    """Answers the node's engines, on the shard's event loop, and tracks the slots that each holds.

    A slot comes back by release or by its engine's proven death. It never times out, because a paused engine may wake.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._engines: dict[int, _Engine] = {}
        self._background = Background()
        self._server: asyncio.Server | None = None

    async def listen(self, address: str) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._background.spawn(self._serve(reader, writer))

        self._server = await asyncio.start_unix_server(accept, address)

    def reap(self) -> None:
        """Takes back the slots of engines that have no connection and no mapping left."""
        for number, engine in list(self._engines.items()):
            if not engine.connections and self._store.dram.arena.fence(number):
                del self._engines[number]
                for lease in [*engine.leases, *engine.restores]:
                    self._release(engine, Release(lease))
                for slot in engine.grants.values():
                    self._store.take_back(slot)

    def status(self) -> EnginesStatus:
        leases = [lease for engine in self._engines.values() for lease in engine.leases.values()]
        overdue = time.monotonic() - _QUARANTINE_AFTER_S
        return {
            "engines": len(self._engines),
            "leases": len(leases),
            "write_slots": sum(len(engine.grants) for engine in self._engines.values()),
            "quarantined_slots": sum(len(lease.slots) for lease in leases if lease.since < overdue),
        }

    async def close(self) -> None:
        if self._server is not None:
            self._server.close()
        await self._background.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                protocol.require_same_user(writer)
                call, hello = await protocol.receive(reader)
                if isinstance(hello, Hello):
                    engine = self._engines.setdefault(hello.engine, _Engine(hello.engine))
                    protocol.send(writer, call, Welcome(self._store.dram.arena.ref))
                    await self._serve_engine(engine, reader, writer)
        finally:
            writer.close()

    async def _serve_engine(self, engine: _Engine, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        engine.connections += 1
        try:
            while True:
                call, message = await protocol.receive(reader)
                self._handle(engine, writer, call, message)
        finally:
            engine.connections -= 1

    def _handle(self, engine: _Engine, writer: asyncio.StreamWriter, call: int, message: Message) -> None:
        match message:
            case Stage() | StagePiece():
                staging = self._background.spawn(self._stage(engine, writer, call, message))
                engine.leases[message.lease] = _Lease(staging, time.monotonic())
            case Release():
                self._release(engine, message)
            case Grant():
                engine.connections += 1  # the engine must not be reaped while it is being given slots
                self._background.spawn(self._grant(engine, writer, call, message))
            case Commit():
                for stored in message.stored:
                    self._store.commit(engine.grants.pop(stored.offset), stored.chunk, stored.used_at)
                for offset in message.unused:
                    self._store.take_back(engine.grants.pop(offset))
            case Ping():
                protocol.send(writer, call, message)

    async def _stage(
        self, engine: _Engine, writer: asyncio.StreamWriter, call: int, request: Stage | StagePiece
    ) -> None:
        staged: Message
        if isinstance(request, StagePiece):
            staged, slots = await self._store.restorer.stage_piece(request, engine.number)
        else:
            staged, slots = await self._store.stage(request, engine.number, engines=max(1, len(self._engines)))
            if staged.pipeline is not None:
                engine.restores.add(request.lease)
        if slots:
            engine.leases[request.lease].slots = slots
        else:
            del engine.leases[request.lease]
        protocol.send(writer, call, staged)

    async def _grant(self, engine: _Engine, writer: asyncio.StreamWriter, call: int, request: Grant) -> None:
        try:
            slots = await self._store.grant(request)
            engine.grants.update((slot.offset, slot) for slot in slots)
            protocol.send(writer, call, Granted([slot.offset for slot in slots]))
        finally:
            engine.connections -= 1

    def _release(self, engine: _Engine, release: Release) -> None:
        if lease := engine.leases.pop(release.lease, None):
            lease.staging.cancel()
            self._store.stager.release(lease.slots)
        if release.lease in engine.restores and not release.keeps_restore:
            engine.restores.remove(release.lease)
            self._store.restorer.end(RestoreId(engine.number, release.lease))
