"""Carries new chunks from the arena to a disk, and gives up on them when the disk falls behind."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.tasks import Background

_PATIENCE_S = 1.0
_BEHIND_S = 3.0


class _Write(NamedTuple):
    task: asyncio.Task[bool]
    size: int
    since: float


class WriteBehind:
    """A burst may fill the arena with unwritten chunks; a lasting backlog is held to half of it."""

    def __init__(self, dram: DramTier, persist: Callable[[Slot], Awaitable[bool]], background: Background) -> None:
        self._dram, self._persist, self._background = dram, persist, background
        self._pending: dict[bytes, _Write] = {}
        self.written = self.dropped = 0

    def add(self, slot: Slot) -> None:
        assert slot.chunk is not None
        key = slot.chunk.key
        if key in self._pending:
            return

        async def write() -> bool:
            return await self._persist(slot)

        def finish(task: asyncio.Task[bool]) -> None:
            del self._pending[key]
            self._dram.unwritten -= 1
            self._dram.release(slot)
            self._dram.room.fire()
            if not task.cancelled() and task.exception() is None and task.result():
                self.written += 1
            else:
                self.dropped += 1

        self._dram.acquire(slot)
        self._dram.unwritten += 1
        task = self._background.spawn(write())
        task.add_done_callback(finish)
        self._pending[key] = _Write(task, slot.extent.slot_bytes, time.monotonic())

    @property
    def is_behind(self) -> bool:
        return self._longest_wait_s > _BEHIND_S

    @property
    def _longest_wait_s(self) -> float:
        oldest = next(iter(self._pending.values()), None)
        return time.monotonic() - oldest.since if oldest else 0.0

    def shed(self) -> None:
        """Drops the newest writes, which are the tails of their prefixes."""
        if self._longest_wait_s < _PATIENCE_S:
            return
        backlog = 0
        for write in self._pending.values():
            backlog += write.size
            if backlog > self._dram.capacity // 2:
                write.task.cancel()

    async def drain(self) -> None:
        """Waits for the writes that are pending now."""
        if self._pending:
            await asyncio.wait([write.task for write in self._pending.values()])
