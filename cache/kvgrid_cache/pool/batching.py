"""Gathers chunks into calls, and bounds the bytes that those calls have in flight."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvgrid_cache.tasks import Background, Signal, outlast

_BATCHES_IN_FLIGHT = 4
_MAX_BATCH_CHUNKS = 64
_WORTH_A_CALL_BYTES = 64 << 20
"""Beyond this size a batch takes at most half of the queue, so that the stages of even a short restore overlap."""


class ByteBudget:
    """A semaphore that counts bytes, first come, first served. Something larger than the whole budget passes alone."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._queue = asyncio.Lock()
        self._freed = Signal()

    async def take(self, size: int) -> None:
        async with self._queue:
            while self.used and self.used + size > self.limit:
                await self._freed.wait()
            self.used += size

    def give(self, size: int) -> None:
        self.used -= size
        self._freed.fire()


async def take_from_all(budgets: Sequence[ByteBudget], size: int) -> None:
    """If it is cancelled, it has taken nothing."""
    with ExitStack() as on_cancel:
        for budget in budgets:
            await budget.take(size)
            on_cancel.callback(budget.give, size)
        on_cancel.pop_all()


@dataclass(eq=False)
class BatchItem:
    """One chunk's share of a call."""

    size: int
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future, init=False)
    abandoned: bool = field(default=False, init=False)
    """Whether its submitter was cancelled."""
    claimed: bool = field(default=False, init=False)
    on_abandoned: Callable[[], None] | None = field(default=None, init=False)
    """Whoever has claimed it may set this, to stop early."""

    def claim(self) -> bool:
        """Call it before touching the submitter's buffer. After True, a cancelled submitter waits for the batch."""
        if not self.abandoned:
            self.claimed = True
        return self.claimed


Item = TypeVar("Item", bound=BatchItem)
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Sends the items that were submitted one by one in batches, as the budgets allow."""

    def __init__(
        self,
        send: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        budgets: Sequence[ByteBudget],
        background: Background,
    ) -> None:
        """`send` returns one result per item. If it raises OSError, so does each item's `submit`."""
        self._send = send
        self._budgets = budgets
        self._background = background
        self._queue: deque[Item] = deque()
        self._is_batching = False

    async def submit(self, item: Item) -> Result:
        self._queue.append(item)
        if not self._is_batching:
            self._is_batching = True
            self._background.spawn(self._batch_until_empty())
        result: asyncio.Future[Result] = item.result
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            item.abandoned = True
            if item.on_abandoned is not None:
                item.on_abandoned()
            if item.claimed:
                await outlast(result)
            else:
                result.cancel()
            raise

    async def _batch_until_empty(self) -> None:
        while self._queue:
            batch = self._next_batch()
            size = sum(item.size for item in batch)
            await take_from_all(self._budgets, size)
            self._background.spawn(self._dispatch(batch, size))
        self._is_batching = False

    def _next_batch(self) -> list[Item]:
        smallest_budget = min(budget.limit for budget in self._budgets)
        target_size = max(1, smallest_budget // _BATCHES_IN_FLIGHT)
        batch: list[Item] = []
        size = 0
        while self._queue and size < target_size and len(batch) < _MAX_BATCH_CHUNKS:
            item = self._queue.popleft()
            if not item.abandoned:
                batch.append(item)
                size += item.size
            if size >= _WORTH_A_CALL_BYTES and len(batch) >= len(self._queue):
                break
        return batch

    async def _dispatch(self, batch: list[Item], size: int) -> None:
        failure: OSError = ConnectionError("the transfer was given up")
        batch = [item for item in batch if not item.abandoned]
        try:
            if batch:
                results = await self._send(batch)
                for item, result in zip(batch, results, strict=True):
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
