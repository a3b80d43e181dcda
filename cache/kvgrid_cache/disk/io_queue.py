"""The threads of one drive. Reads go first, because a request is waiting for each."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvgrid_cache.tasks import outlast

T = TypeVar("T")
_Job = tuple[Future[Any], Callable[[], Any]]


class IoQueue:
    def __init__(self, threads: int) -> None:
        self._reads: deque[_Job] = deque()
        self._writes: deque[_Job] = deque()
        self._idle_writers = max(1, threads // 4)  # the other threads stay free for reads
        self._closed = False
        self._changed = threading.Condition()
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
        job: Future[T] = Future()
        with self._changed:
            queue.append((job, work))
            self._changed.notify()
        result = asyncio.wrap_future(job)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            if not job.cancel():
                await outlast(result)
            raise

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._reads or (self._writes and self._idle_writers))
                if self._closed:
                    return
                writing = not self._reads
                self._idle_writers -= writing
                job, work = (self._writes if writing else self._reads).popleft()
            if job.set_running_or_notify_cancel():
                try:
                    job.set_result(work())
                except Exception as error:
                    job.set_exception(error)
            del job, work  # they hold a view of the arena
            if writing:
                with self._changed:
                    self._idle_writers += 1
                    self._changed.notify()
