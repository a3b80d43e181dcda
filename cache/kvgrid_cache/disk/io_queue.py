"""The threads of one drive. Reads go first, because a request is waiting for each, but do not starve writes."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from kvgrid_cache.tasks import outlast

T = TypeVar("T")
_READS_PER_WRITE = 15
"""Agents store about one chunk for every 25 that they read."""


@dataclass(slots=True, eq=False)
class _Job:
    work: Callable[[], Any] | None
    """None once it has begun or is withdrawn. It holds a view of the arena, which must not outlive it."""
    waiter: asyncio.Future[None]
    ended: bool = False
    result: Any = None
    error: Exception | None = None


class IoQueue:
    def __init__(self, threads: int) -> None:
        self._reads: deque[_Job] = deque()
        self._writes: deque[_Job] = deque()
        self._ended: list[_Job] = []
        self._idle_writers = max(1, threads // 4)  # the other threads stay free for reads
        self._overtakes = 0
        self._closed = False
        self._changed = threading.Condition(threading.Lock())
        self._threads = [threading.Thread(target=self._work, name="kvgrid-io", daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    async def read(self, work: Callable[[], T]) -> T:
        return await self._run(self._reads, work)

    async def write(self, work: Callable[[], T]) -> T:
        return await self._run(self._writes, work)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    async def _run(self, queue: deque[_Job], work: Callable[[], T]) -> T:
        """Cancelling withdraws a job that has not begun, and waits for one that has: it is using its buffer."""
        loop = asyncio.get_running_loop()
        job = _Job(work, loop.create_future())
        with self._changed:
            queue.append(job)
            self._changed.notify()
        try:
            await job.waiter
        except asyncio.CancelledError:
            with self._changed:
                running, job.work = job.work is None and not job.ended, None
            if running:
                job.waiter = loop.create_future()
                await outlast(job.waiter)
            raise
        if job.error is not None:
            raise job.error
        return cast(T, job.result)

    def _work(self) -> None:
        while True:
            with self._changed:
                while not (self._closed or self._reads or (self._writes and self._idle_writers)):
                    self._changed.wait()
                if self._closed:
                    return
                may_write = bool(self._writes and self._idle_writers)
                writing = not self._reads or (may_write and self._overtakes >= _READS_PER_WRITE)
                self._overtakes = 0 if writing else self._overtakes + bool(self._writes)
                job = (self._writes if writing else self._reads).popleft()
                work, job.work = job.work, None
                if work is None:
                    continue
                self._idle_writers -= writing
            try:
                job.result = work()
            except Exception as error:
                job.error = error
            del work
            with self._changed:
                self._idle_writers += writing
                if writing and self._writes:
                    self._changed.notify()
                job.ended, first = True, not self._ended
                self._ended.append(job)
            if first:  # one wake-up of the loop serves all that end before it runs
                with suppress(RuntimeError):  # the loop has closed
                    job.waiter.get_loop().call_soon_threadsafe(self._deliver)
            del job

    def _deliver(self) -> None:
        with self._changed:
            jobs, self._ended = self._ended, []
        for job in jobs:
            if not job.waiter.done():
                job.waiter.set_result(None)
