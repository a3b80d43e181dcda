"""Pins chunks for other shards to copy."""

import asyncio
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvgrid_cache.disk.format import payload_checksum
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.pool.batching import ByteBudget
from kvgrid_cache.pool.messages import PEER_TIMEOUT_S, FetchReply, FetchRequest
from kvgrid_cache.pool.transport import SourceChunk, Transport
from kvgrid_cache.shard.store import Store
from kvgrid_cache.tasks import in_thread
from kvgrid_cache.types.protocol import Shortfall

_ROOM_TIMEOUT_S = 10.0


class _Pinned(NamedTuple):
    slots: list[Slot]
    size: int
    since: float


class Lender:
    """Unlike an engine's lease, a loan may time out: a borrower that reads a reused slot fails its checksum."""

    def __init__(self, store: Store, transports: Mapping[str, Transport], in_flight_bytes: int) -> None:
        self._store, self._transports = store, transports
        self._budget = ByteBudget(in_flight_bytes)
        self._loans: dict[int, _Pinned] = {}
        self._numbers = itertools.count(store.dram.arena.ref.id)  # a late return must not end a later boot's loan

    def __len__(self) -> int:
        return len(self._loans)

    async def lend(self, request: FetchRequest) -> FetchReply | None:
        """None if this shard lacks the transport."""
        self.take_back(request.finished)
        transport = self._transports.get(request.transport)
        if transport is None:
            return None
        self._store.advance_epochs(request.epochs)  # the borrower may know of a clear that has not got here yet
        size = sum(size for _, size in request.chunks)
        await self._budget.take(size)
        number, pinned = next(self._numbers), _Pinned([], size, time.monotonic())
        try:
            # Only the first chunk waits for room, because the loan's other pins may be what takes it up.
            pins = [
                self._pin(key, size, 0 if position else _ROOM_TIMEOUT_S, pinned.slots)
                for position, (key, size) in enumerate(request.chunks)
            ]
            outcomes = await asyncio.gather(*pins)
            slots = [outcome if isinstance(outcome, Slot) else None for outcome in outcomes]
            if unsummed := [slot for slot in slots if slot is not None and slot.checksum is None]:
                await in_thread(lambda: self._sum(unsummed))
        finally:
            self._loans[number] = pinned._replace(since=time.monotonic())
        chunks = [SourceChunk(s.chunk, s.checksum or 0, s.offset) if s is not None and s.chunk else None for s in slots]
        no_room = (Shortfall.ARENA_FULL, Shortfall.QUOTA)
        ask_again = [position for position in range(1, len(outcomes)) if outcomes[position] in no_room]
        corrupt = [position for position, outcome in enumerate(outcomes) if outcome is Shortfall.CORRUPT]
        return FetchReply(number, chunks, transport.offer(chunks, request.greeting), ask_again, corrupt)

    def take_back(self, loans: Sequence[int]) -> None:
        for number in loans:
            if pinned := self._loans.pop(number, None):
                self._store.stager.release(pinned.slots)
                self._budget.give(pinned.size)

    def expire(self) -> None:
        oldest = time.monotonic() - PEER_TIMEOUT_S
        self.take_back([number for number, pinned in self._loans.items() if pinned.since < oldest])

    async def _pin(self, key: bytes, size: int, room_timeout_s: float, pinned: list[Slot]) -> Slot | Shortfall | None:
        store = self._store
        on_disk = store.disk.find(key)
        if on_disk is None and key not in store.dram.published:
            return Shortfall.LOST
        used_at = on_disk[1].used_at if on_disk else 0
        tenant = on_disk[1].tenant if on_disk else None
        slots, shortfall = await store.stager.stage([key], size, used_at, room_timeout_s, PEER_TIMEOUT_S, False, tenant)
        pinned += slots
        return slots[0] if slots else shortfall

    def _sum(self, slots: list[Slot]) -> None:
        for slot in slots:
            assert slot.chunk is not None
            slot.checksum = payload_checksum(self._store.dram.buffer(slot)[: slot.chunk.size])
