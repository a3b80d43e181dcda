"""The I/O threads of one drive."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvgrid_cache.tasks import outlast

T = TypeVar("T")
_READS_PER_WRITE = 15
"""A waiting write gets a turn after this many reads. Agents store about one chunk for every 25 that they read."""
_THREADS_PER_WRITER = 4
"""A quarter of the threads may write at once. The others stay free for reads."""


@dataclass(slots=True, eq=False)
class _Job(Generic[T]):
    """One read or write, from when it is queued until the event loop has its result."""

    work: Callable[[], T] | None
    """None once it has begun or is withdrawn. It holds a view of the arena, which must not outlive it."""
    waiter: asyncio.Future[None]
    ended: bool = False
    result: T = field(init=False)
    error: Exception | None = None


class IoQueue:
    """Runs one event loop's blocking I/O on threads. Reads go first, because a request is waiting for each."""

    def __init__(self, threads: int) -> None:
        self._changed = threading.Condition(threading.Lock())
        """Guards the queues and counts below."""
        self._reads: deque[_Job[Any]] = deque()
        self._writes: deque[_Job[Any]] = deque()
        self._ended: list[_Job[Any]] = []
        self._idle_writers = max(1, threads // _THREADS_PER_WRITER)
        self._reads_ahead_of_write = 0
        self._closed = False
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

    async def _run(self, queue: deque[_Job[Any]], work: Callable[[], T]) -> T:
        """Cancelling withdraws a job that has not begun. It waits for one that has, which is using its buffer."""
        loop = asyncio.get_running_loop()
        job = _Job(work, loop.create_future())
        with self._changed:
            queue.append(job)
            self._changed.notify()
        try:
            await job.waiter
        except asyncio.CancelledError:
            with self._changed:
                is_running = job.work is None and not job.ended
                job.work = None
            if is_running:
                job.waiter = loop.create_future()
                await outlast(job.waiter)
            raise
        if job.error is not None:
            raise job.error
        return job.result

    def _work(self) -> None:
        """Runs on each I/O thread. It drops its references to a job at once, since they keep the arena mapped."""
        while True:
            with self._changed:
                while not (self._closed or self._reads or self._may_write()):
                    self._changed.wait()
                if self._closed:
                    return
                is_write = self._choose_write()
                job = self._writes.popleft() if is_write else self._reads.popleft()
                work = job.work
                job.work = None
                if work is None:
                    continue
                if is_write:
                    self._idle_writers -= 1
            try:
                job.result = work()
            except Exception as error:
                job.error = error
            del work
            self._end(job, is_write)
            del job

    def _may_write(self) -> bool:
        return bool(self._writes and self._idle_writers)

    def _choose_write(self) -> bool:
        """Decides whether the next job is a write, and counts the reads that overtake one."""
        write_is_due = self._reads_ahead_of_write >= _READS_PER_WRITE and self._may_write()
        if write_is_due or not self._reads:
            self._reads_ahead_of_write = 0
            return True
        if self._writes:
            self._reads_ahead_of_write += 1
        return False

    def _end(self, job: _Job[Any], is_write: bool) -> None:
        with self._changed:
            if is_write:
                self._idle_writers += 1
                if self._writes:
                    self._changed.notify()
            job.ended = True
            is_first = not self._ended
            self._ended.append(job)
        if is_first:  # one wake-up of the loop serves all jobs that end before it runs
            with suppress(RuntimeError):  # the loop has closed
                job.waiter.get_loop().call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        with self._changed:
            jobs = self._ended
            self._ended = []
        for job in jobs:
            if not job.waiter.done():
                job.waiter.set_result(None)
