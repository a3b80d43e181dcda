"""The holder's side of a fetch: it keeps chunks in its arena while another shard copies them."""

import asyncio
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvgrid_cache.disk.format import payload_checksum
from kvgrid_cache.policy.lower_tier import Locator
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.pool.batching import ByteBudget, take_from_all
from kvgrid_cache.pool.messages import PEER_TIMEOUT_S, FetchReply, FetchRequest
from kvgrid_cache.pool.transport import RayTransport, SourceChunk, Transport
from kvgrid_cache.shard.staging import StagingOptions
from kvgrid_cache.shard.store import Store
from kvgrid_cache.tasks import in_thread
from kvgrid_cache.types.protocol import Shortfall

_ROOM_TIMEOUT_S = 10.0
_HELD_SHARE_DIVISOR = 2
"""Other shards hold at most 1/2 of the arena, so that this node's own engines find room."""
_NO_ROOM = (Shortfall.ARENA_FULL, Shortfall.QUOTA)


class _OpenFetch(NamedTuple):
    """The slots that another shard is copying from."""

    slots: list[Slot]
    size: int
    budgets: list[ByteBudget]
    since: float


class FetchServer:
    """Answers other shards' fetches, on the shard's event loop.

    Unlike an engine's lease, a fetch may time out, because a reader that copies a reused slot fails its checksum.
    """

    def __init__(self, store: Store, transports: Mapping[str, Transport], ray_object_bytes: int) -> None:
        self._store = store
        self._transports = transports
        self._arena_budget = ByteBudget(store.dram.arena.ref.size // _HELD_SHARE_DIVISOR)
        self._ray_budget = ByteBudget(ray_object_bytes)
        self._open: dict[int, _OpenFetch] = {}
        # The start is random, so that a late `finish` cannot end a fetch of a later boot.
        self._numbers = itertools.count(store.dram.arena.ref.id)

    def __len__(self) -> int:
        return len(self._open)

    async def begin(self, request: FetchRequest) -> FetchReply | None:
        """Stages the chunks, and holds them until `finish` or `expire`. None if this shard lacks the transport."""
        self.finish(request.finished)
        transport = self._transports.get(request.transport)
        if transport is None:
            return None
        self._store.advance_epochs(request.epochs)  # the reader may know of a clear that has not got here yet
        locate = await self._store.lower_tiers.lookup([key for key, _ in request.chunks])
        total_bytes = sum(size for _, size in request.chunks)
        budgets = [self._ray_budget] if transport.name == RayTransport.name else []
        budgets.append(self._arena_budget)
        await take_from_all(budgets, total_bytes)
        number = next(self._numbers)
        held: list[Slot] = []
        try:
            # Only the first chunk waits for room, because this fetch's other slots may be what takes it up.
            stagings = [
                self._stage(key, size, locate, held, room_timeout_s=_ROOM_TIMEOUT_S if index == 0 else 0)
                for index, (key, size) in enumerate(request.chunks)
            ]
            outcomes = await asyncio.gather(*stagings)
            without_checksum = [slot for slot in held if slot.checksum is None]
            if without_checksum:
                await in_thread(lambda: self._add_checksums(without_checksum))
        finally:
            self._open[number] = _OpenFetch(held, total_bytes, budgets, since=time.monotonic())
        chunks = [_describe(outcome) for outcome in outcomes]
        return FetchReply(
            number,
            chunks,
            offer=transport.offer(chunks, request.greeting),
            ask_again=[index for index, outcome in enumerate(outcomes) if index > 0 and outcome in _NO_ROOM],
            corrupt=[index for index, outcome in enumerate(outcomes) if outcome is Shortfall.CORRUPT],
        )

    def finish(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if fetch := self._open.pop(number, None):
                self._store.stager.release(fetch.slots)
                for budget in fetch.budgets:
                    budget.give(fetch.size)

    def expire(self) -> None:
        cutoff = time.monotonic() - PEER_TIMEOUT_S
        self.finish([number for number, fetch in self._open.items() if fetch.since < cutoff])

    async def _stage(
        self, key: bytes, size: int, locate: Locator, held: list[Slot], room_timeout_s: float
    ) -> Slot | Shortfall | None:
        """Also adds the slot to `held`, so that it is released even if the fetch is cancelled."""
        on_disk = self._store.disk.find(key)
        if on_disk is None and key not in self._store.dram.published:
            return Shortfall.LOST
        options = StagingOptions(
            locate,
            chunk_bytes=size,
            used_at=on_disk.slot.used_at if on_disk else 0,
            tenant=on_disk.slot.tenant if on_disk else None,
            room_timeout_s=room_timeout_s,
            read_timeout_s=PEER_TIMEOUT_S,
            queued=False,
        )
        slots, shortfall = await self._store.stager.stage([key], options)
        held.extend(slots)
        return slots[0] if slots else shortfall

    def _add_checksums(self, slots: list[Slot]) -> None:
        for slot in slots:
            assert slot.chunk is not None
            slot.checksum = payload_checksum(self._store.dram.buffer(slot)[: slot.chunk.size])


def _describe(outcome: Slot | Shortfall | None) -> SourceChunk | None:
    if not isinstance(outcome, Slot) or outcome.chunk is None:
        return None
    return SourceChunk(outcome.chunk, outcome.checksum or 0, outcome.offset)
