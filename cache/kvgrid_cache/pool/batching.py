"""Gathers chunks into calls, and bounds the bytes that those calls have in flight."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvgrid_cache.tasks import Background, Signal, outlast

_BATCHES_IN_FLIGHT = 4
_BATCH_CHUNKS = 64


class ByteBudget:
    """First come, first served. Something larger than the whole budget passes alone."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._turn, self._freed = asyncio.Lock(), Signal()

    async def take(self, size: int) -> None:
        async with self._turn:
            while self.used and self.used + size > self.limit:
                await self._freed.wait()
            self.used += size

    def give(self, size: int) -> None:
        self.used -= size
        self._freed.fire()


@dataclass(eq=False)
class BatchItem:
    """One chunk's share of a call."""

    size: int
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future, init=False)
    abandoned: bool = field(default=False, init=False)
    claimed: bool = field(default=False, init=False)

    def claim(self) -> bool:
        """Call it before touching the caller's buffer. If it says yes, the caller waits for the batch to end."""
        self.claimed = self.claimed or not self.abandoned
        return self.claimed


P = TypeVar("P", bound=BatchItem)


class Batcher(Generic[P]):
    def __init__(
        self, send: Callable[[list[P]], Awaitable[Sequence[Any]]], budgets: Sequence[ByteBudget], background: Background
    ) -> None:
        """`send` returns one result per item."""
        self._send, self._budgets, self._background = send, budgets, background
        self._queue: deque[P] = deque()
        self._pumping = False

    async def submit(self, item: P) -> Any:
        self._queue.append(item)
        if not self._pumping:
            self._pumping = True
            self._background.spawn(self._pump())
        try:
            return await asyncio.shield(item.result)
        except asyncio.CancelledError:
            item.abandoned = True
            if item.claimed:
                await outlast(item.result)
            else:
                item.result.cancel()
            raise

    async def _pump(self) -> None:
        while self._queue:
            batch: list[P] = []
            size, enough = 0, max(1, min(budget.limit for budget in self._budgets) // _BATCHES_IN_FLIGHT)
            while self._queue and size < enough and len(batch) < _BATCH_CHUNKS:
                if not (item := self._queue.popleft()).abandoned:
                    batch.append(item)
                    size += item.size
            for budget in self._budgets:
                await budget.take(size)
            self._background.spawn(self._dispatch(batch, size))
        self._pumping = False

    async def _dispatch(self, batch: list[P], size: int) -> None:
        failure: OSError = ConnectionError("the transfer was given up")
        try:
            if batch := [item for item in batch if not item.abandoned]:
                for item, result in zip(batch, await self._send(batch), strict=True):
                    if not item.result.done():
                        item.result.set_result(result)
        except OSError as error:
            failure = error
        finally:
            for item in batch:
                if not item.result.done():
                    item.result.set_exception(failure)
            for budget in self._budgets:
                budget.give(size)
