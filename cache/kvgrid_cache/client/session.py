"""The scheduler's connection to the shard."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from kvgrid_cache.client.link import start_loop_thread
from kvgrid_cache.client.spanned_link import Part, make_link
from kvgrid_cache.types.protocol import ArenaRef, Message

T = TypeVar("T")


class Session:
    """Runs a link on a thread of its own, so that the scheduler never waits for the shard.

    `lock` guards all of the scheduler's cache state. The link's thread takes it before it touches any.
    """

    def __init__(self, parts: Sequence[Part], engine: int) -> None:
        self.lock = threading.RLock()
        self.link = make_link(parts, engine, self._set_arena)
        self.arena: ArenaRef | None = None
        self._listeners: list[Callable[[], None]] = []
        self._loop = start_loop_thread("kvgrid-shard-link")
        self._running = self.run(self.link.run())

    def on_new_arena(self, listener: Callable[[], None]) -> None:
        """Calls `listener`, with the lock held: now, and on the link's thread whenever `arena` has changed."""
        with self.lock:
            self._listeners.append(listener)
            listener()

    def is_current(self, arena: int) -> bool:
        return self.arena is not None and self.arena.id == arena

    def send(self, arena: int, message: Message) -> None:
        self._loop.call_soon_threadsafe(self.link.send, arena, message)

    def run(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts `work` on the link's thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        self._running.cancel()

    def _set_arena(self, arena: ArenaRef | None) -> None:
        with self.lock:
            if arena != self.arena:
                self.arena = arena
                for listener in self._listeners:
                    listener()
