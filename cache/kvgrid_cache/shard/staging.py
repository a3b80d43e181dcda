"""Brings a prefix into the arena and holds it there."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.lower_tier import Source
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Chunk, Tier, page_aligned
from kvgrid_cache.types.errors import CorruptChunk
from kvgrid_cache.types.protocol import Shortfall

_SPARE_FOR_PEERS = 16
"""Keep 1/16 of the arena free, so that nodes fetching from each other cannot deadlock."""


@dataclass(slots=True, eq=False)
class _Load:
    slot: Slot
    task: asyncio.Task[None] = field(init=False)
    waiters: int = 0
    corrupt: bool = False


class _Order(NamedTuple):
    size: int
    used_at: int
    in_turn: bool
    tenant: bytes | None


_Claim = tuple[Slot, _Load | None]
Locate = Callable[[bytes, Collection[str]], Source | None]
"""Finds a source for a key, other than those named."""


class Stager:
    def __init__(self, dram: DramTier, locate: Locate, background: Background) -> None:
        self._dram, self._locate, self._background = dram, locate, background
        self._loads: dict[bytes, _Load] = {}
        self._turn = asyncio.Lock()
        self._remote_loads = 0
        self.leased = 0
        """References that will end soon. A request that finds no room waits for them."""

    def __len__(self) -> int:
        return len(self._loads)

    def is_loading(self, key: bytes) -> bool:
        return key in self._loads and not self._loads[key].task.cancelling()

    async def stage(
        self,
        keys: Sequence[bytes],
        size: int,
        used_at: int,
        room_timeout_s: float,
        read_timeout_s: float,
        in_turn: bool = True,
        tenant: bytes | None = None,
    ) -> tuple[list[Slot], Shortfall | None]:
        """Returns the leading chunks that arrived, in use until `release`, and why there are no more.

        Requests take room one at a time, in order of arrival, since partial prefixes would starve each other. A single
        chunk for a peer is not `in_turn`: the request whose turn it is may be waiting for that peer.
        """
        claims: list[_Claim] = []
        arrived, shortfall = 0, None
        try:
            shortfall = await self._reserve(keys, _Order(size, used_at, in_turn, tenant), room_timeout_s, claims)
            try:
                async with asyncio.timeout(read_timeout_s):
                    for key, (slot, load) in zip(keys, claims, strict=False):
                        if load is not None and not load.task.done():
                            await asyncio.wait([load.task])
                        if slot.chunk is None or slot.chunk.key != key:  # a slot gets its chunk once verified
                            shortfall = Shortfall.CORRUPT if load and load.corrupt else Shortfall.LOST
                            break
                        arrived += 1
            except TimeoutError:
                shortfall = Shortfall.DEADLINE
            return [slot for slot, _ in claims[:arrived]], shortfall
        except BaseException:
            arrived = 0
            raise
        finally:
            self.release([slot for slot, _ in claims[arrived:]])
            for _, load in claims:
                if load is not None:
                    load.waiters -= 1
                    # After one bad chunk the rest are still read, so that one recompute mends them all.
                    if not load.waiters and shortfall not in (Shortfall.LOST, Shortfall.CORRUPT):
                        load.task.cancel()

    def release(self, slots: Sequence[Slot]) -> None:
        self.leased -= len(slots)
        for slot in slots:
            self._dram.release(slot)
        self._dram.room.fire()

    def disown_loads(self) -> None:
        """After a clear: loads under way still serve the requests that began them, and nobody else."""
        self._loads.clear()

    async def _reserve(
        self, keys: Sequence[bytes], order: _Order, timeout_s: float, claims: list[_Claim]
    ) -> Shortfall | None:
        needs_room = not all(key in self._dram.published or self.is_loading(key) for key in keys)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s), self._turn if order.in_turn and needs_room else nullcontext():
                for key in keys:
                    while (claim := self._claim(key, order)) is None:
                        if self._locate(key, ()) is None:
                            return Shortfall.LOST
                        if order.tenant and not self._dram.fit_quota(order.tenant, page_aligned(order.size)):
                            return Shortfall.QUOTA  # to wait here would hold up the other tenants
                        if self.leased == len(claims) and not self._dram.unwritten:
                            return Shortfall.ARENA_FULL
                        await self._dram.room.wait()
                    claims.append(claim)
                return None
        return Shortfall.ARENA_FULL

    def _claim(self, key: bytes, order: _Order) -> _Claim | None:
        slot, load = self._dram.published.get(key), None
        if slot is None:
            load = self._loads[key] if self.is_loading(key) else self._begin_load(key, order)
            if load is None:
                return None
            load.waiters += 1
            slot = load.slot
        self._dram.acquire(slot)
        self.leased += 1
        return slot, load

    def _begin_load(self, key: bytes, order: _Order) -> _Load | None:
        size, used_at, in_turn, tenant = order
        source, slot_bytes, capacity = self._locate(key, ()), page_aligned(size), self._dram.capacity
        spare = capacity - self._dram.in_use_bytes - slot_bytes
        if source is None:
            return None
        remote = source.tier is Tier.REMOTE
        if spare < max(slot_bytes, capacity // _SPARE_FOR_PEERS) and in_turn and (remote or self._remote_loads):
            return None
        slot = self._dram.allocate(slot_bytes, tenant=tenant)
        if slot is None:
            return None
        load = self._loads[key] = _Load(slot)
        self._remote_loads += remote

        async def read() -> None:
            if found := await self._read(key, size, load):
                slot.chunk, slot.checksum = found
                if self._loads.get(key) is load:
                    self._dram.publish(slot, found[0], used_at)

        def finish(_: object) -> None:
            if self._loads.get(key) is load:
                del self._loads[key]
            self._remote_loads -= remote
            self._dram.release(slot)
            if remote:
                self._dram.room.fire()

        load.task = self._background.spawn(read())
        load.task.add_done_callback(finish)
        return load

    async def _read(self, key: bytes, size: int, load: _Load) -> tuple[Chunk, int] | None:
        tried: list[str] = []
        while source := self._locate(key, tried):
            tried.append(source.name)
            try:
                with source.meter.transfer(size):
                    found = await source.read(key, size, self._dram.buffer(load.slot))
            except OSError as error:
                load.corrupt |= isinstance(error, CorruptChunk)
                continue
            if found is not None and found[0].size == size:
                return found
        return None
