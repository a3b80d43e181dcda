"""Carries new chunks from the arena to a disk, and gives up on them when the disk falls behind."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import NamedTuple

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.tasks import Background

_SHED_AFTER_S = 1.0
"""Once the oldest write has waited this long, the backlog is cut to half of the arena."""
_BEHIND_AFTER_S = 3.0
"""Once it has waited this long, the shard reports a problem."""


class _Write(NamedTuple):
    """A chunk on its way to a lower tier."""

    task: asyncio.Task[bool]
    size: int
    since: float
    tenant: bytes


class WriteBehind:
    """Writes chunks in the background, and keeps each one's slot in use until its write has ended.

    A burst may fill the arena with unwritten chunks. A lasting backlog is held to half of it.
    """

    def __init__(
        self, dram: DramTier, persist: Callable[[Slot], Coroutine[None, None, bool]], background: Background
    ) -> None:
        self._dram = dram
        self._persist = persist
        self._background = background
        self._pending: dict[bytes, _Write] = {}
        self.written = 0
        self.dropped = 0

    def add(self, slot: Slot) -> None:
        assert slot.chunk is not None
        key = slot.chunk.key
        if key in self._pending:
            return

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
        task = self._background.spawn(self._persist(slot))
        task.add_done_callback(finish)
        self._pending[key] = _Write(task, slot.extent.slot_bytes, time.monotonic(), slot.chunk.tenant)

    @property
    def is_behind(self) -> bool:
        return self._longest_wait_s > _BEHIND_AFTER_S

    @property
    def _longest_wait_s(self) -> float:
        oldest = next(iter(self._pending.values()), None)
        return time.monotonic() - oldest.since if oldest else 0.0

    def shed(self) -> None:
        """Drops the newest writes of the tenants with the most. Those are the tails of their prefixes."""
        if self._longest_wait_s < _SHED_AFTER_S:
            return
        by_tenant: Counter[bytes] = Counter()
        own_backlog = {}
        for write in self._pending.values():
            by_tenant[write.tenant] += write.size
            own_backlog[write] = by_tenant[write.tenant]
        backlog = 0
        for write in sorted(own_backlog, key=own_backlog.__getitem__):
            backlog += write.size
            if backlog > self._dram.capacity // 2:
                write.task.cancel()

    async def drain(self) -> None:
        """Waits for the writes that are pending now."""
        if self._pending:
            await asyncio.wait([write.task for write in self._pending.values()])
