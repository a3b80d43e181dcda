"""Brings a prefix into the arena and pins it there."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from kvgrid_cache.chunk import Chunk, Tier, page_aligned
from kvgrid_cache.dram import DramTier
from kvgrid_cache.protocol import Shortfall
from kvgrid_cache.rates import Meter
from kvgrid_cache.slots import Slot
from kvgrid_cache.tasks import Background


class Source(Protocol):
    """The local disk, or another node's shard."""

    name: str
    tier: Tier
    meter: Meter

    async def read(self, key: bytes, size: int, buffer: memoryview) -> tuple[Chunk, int] | None:
        """Fills `buffer` with verified bytes, and returns their chunk and checksum.

        Whether it returns, raises or is cancelled, it ends only once nothing can write to `buffer` any more.
        """


@dataclass(slots=True, eq=False)
class _Load:
    slot: Slot
    task: asyncio.Task[bool] = field(init=False)
    waiters: int = 0


class Stager:
    def __init__(self, dram: DramTier, locate: Callable[[bytes], Source | None], background: Background) -> None:
        self._dram, self._locate, self._background = dram, locate, background
        self._loads: dict[bytes, _Load] = {}
        self._turn = asyncio.Lock()
        self.leased = 0
        """Pins that will end soon, and so are worth waiting for."""

    def __len__(self) -> int:
        return len(self._loads)

    def is_loading(self, key: bytes) -> bool:
        return key in self._loads

    async def stage(
        self, keys: Sequence[bytes], size: int, used_at: int, room_timeout_s: float, read_timeout_s: float
    ) -> tuple[list[Slot], Shortfall | None]:
        """Returns the leading chunks that arrived, pinned until `release`, and why there are no more."""
        claims: list[tuple[Slot, _Load | None]] = []
        arrived = 0
        try:
            shortfall = await self._reserve(keys, size, used_at, room_timeout_s, claims)
            try:
                async with asyncio.timeout(read_timeout_s):
                    for _, load in claims:
                        if load is not None and not load.task.done():
                            await asyncio.wait([load.task])
                        if load is not None and (load.task.cancelled() or not load.task.result()):
                            shortfall = Shortfall.LOST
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
                    if not load.waiters:
                        load.task.cancel()

    def release(self, slots: Sequence[Slot]) -> None:
        self.leased -= len(slots)
        for slot in slots:
            self._dram.unpin(slot)
        self._dram.room.fire()

    def disown_loads(self) -> None:
        """After a clear: loads under way still serve the requests that began them, and nobody else."""
        self._loads.clear()

    async def _reserve(
        self, keys: Sequence[bytes], size: int, used_at: int, timeout_s: float, claims: list[tuple[Slot, _Load | None]]
    ) -> Shortfall | None:
        """One request at a time takes room, in order of arrival, since partial prefixes would starve each other."""
        if all(key in self._dram.published or key in self._loads for key in keys):
            claims.extend(claim for key in keys if (claim := self._claim(key, size, used_at)))
            return None
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s), self._turn:
                for key in keys:
                    while (claim := self._claim(key, size, used_at)) is None:
                        if self._locate(key) is None:
                            return Shortfall.LOST
                        if self.leased == len(claims) and not self._dram.unwritten:
                            return Shortfall.ARENA_FULL
                        await self._dram.room.wait()
                    claims.append(claim)
                return None
        return Shortfall.ARENA_FULL

    def _claim(self, key: bytes, size: int, used_at: int) -> tuple[Slot, _Load | None] | None:
        slot, load = self._dram.published.get(key), None
        if slot is None:
            load = self._loads.get(key)
            if load is None or load.task.cancelling():
                load = self._begin_load(key, size, used_at)
            if load is None:
                return None
            load.waiters += 1
            slot = load.slot
        self._dram.pin(slot)
        self.leased += 1
        return slot, load

    def _begin_load(self, key: bytes, size: int, used_at: int) -> _Load | None:
        source = self._locate(key)
        slot = self._dram.allocate(page_aligned(size)) if source else None
        if source is None or slot is None:
            return None
        load = self._loads[key] = _Load(slot)

        async def read() -> bool:
            try:
                with source.meter.transfer(size):
                    found = await source.read(key, size, self._dram.buffer(slot))
            except OSError:
                return False
            if found is None or found[0].size != size:
                return False
            slot.chunk, slot.checksum = found
            if self._loads.get(key) is load:
                self._dram.publish(slot, found[0], used_at)
            return True

        def finish(_: object) -> None:
            if self._loads.get(key) is load:
                del self._loads[key]
            self._dram.unpin(slot)

        load.task = self._background.spawn(read())
        load.task.add_done_callback(finish)
        return load
