"""The write slots that the scheduler holds in advance."""

import time
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future
from typing import NamedTuple

from kvgrid_cache.client.session import Session
from kvgrid_cache.types.chunk import Chunk, page_aligned
from kvgrid_cache.types.protocol import Commit, Grant, Granted, Offset, Ping, Stored

_MAX_REMEMBERED_STORES = 16384
_FLUSH_TIMEOUT_S = 30.0
_RESERVE_DIVISOR = 32
"""An idle engine holds at most 1/32 of the arena's slots."""

# Beyond one step's chunks, an engine holds at most three steps' chunks and 1/4 of the arena's slots. Otherwise a queue
# of cold prompts would take the room that restores need.
_MAX_STEPS_AHEAD = 3
_BACKLOG_DIVISOR = 4


class _Flush(NamedTuple):
    """A caller that waits for some stores to end."""

    waiting_for: set[bytes]
    done: Future[bool]


class WriteSlotPool:
    """Holds granted arena slots, so that a store never waits for the shard. Callers hold the session's lock.

    It keeps a small reserve, since a held slot caches nothing, and asks for more as soon as a long prompt arrives.
    """

    def __init__(self, session: Session, chunk_bytes: int, chunks_per_step: int) -> None:
        self._session = session
        self._chunk_bytes = chunk_bytes
        self._chunks_per_step = chunks_per_step
        self._free: list[Offset] = []
        self._arena_of_free = 0
        self._reserve = 0
        """How many slots to hold when no request has anything to store."""
        self._max_free = 0
        self._refilling = False
        self._expected = 0
        self._newest_used_at = 0
        self._stored_at: OrderedDict[bytes, int] = OrderedDict()
        """Bounded by hand, because a cachetools cache takes twice as long for each chunk."""
        self._flushes: list[_Flush] = []
        self.storing: dict[bytes, tuple[int, Stored]] = {}
        """The arena's id and the slot of each chunk that the workers are copying."""
        self.dropped = 0
        self.deferred = 0
        """Chunks that found no slot. That many are set aside, since an ended request is offered just once more."""
        session.on_new_arena(self._start_over)

    def expect(self, chunks: int, used_at: int) -> None:
        """Adds to the number of chunks that admitted requests are yet to store. `chunks` may be negative."""
        self._expected += chunks
        self._newest_used_at = max(self._newest_used_at, used_at)
        self._refill()

    def stored_since(self, key: bytes, used_at: int) -> bool:
        """Whether this engine stored `key` after the shard answered a request, which therefore does not know."""
        return key in self.storing or self._stored_at.get(key, 0) > used_at

    def begin(self, chunk: Chunk, used_at: int, is_urgent: bool) -> Offset | None:
        """An offset in the current arena, or None if no slot is at hand. The caller gives it back with `end`."""
        set_aside = 0 if is_urgent else self.deferred
        if len(self._free) <= set_aside or self._session.arena is None:
            return None
        stored = Stored(self._free.pop(), chunk, used_at)
        self.storing[chunk.key] = (self._session.arena.id, stored)
        return stored.offset

    def end(self, keys: Collection[bytes], success: bool) -> None:
        """Call it when all ranks have finished with the slots of one job."""
        ended = [self.storing.pop(key) for key in keys]
        arena, _ = ended[0]
        chunks = [stored for _, stored in ended]
        if success and self._session.is_current(arena):
            self._session.send(arena, Commit(stored=chunks))
            self._stored_at.update(dict.fromkeys(keys, time.time_ns()))
            while len(self._stored_at) > _MAX_REMEMBERED_STORES:
                self._stored_at.popitem(last=False)
        else:
            self.dropped += len(chunks)
            self._session.send(arena, Commit(unused=[stored.offset for stored in chunks]))
        for flush in self._flushes:
            flush.waiting_for.difference_update(keys)
        self._finish_flushes()

    def flush(self, done: Future[bool]) -> None:
        """Resolves `done`, on the session's thread, once the shard has the stores now under way.

        The result is False if the shard did not confirm them.
        """
        self._flushes.append(_Flush(set(self.storing), done))
        self._finish_flushes()

    def rebalance(self) -> None:
        """Tops the free slots up, or returns those that no request will need."""
        arena = self._session.arena
        if arena is not None and not self._expected and len(self._free) > self._reserve:
            self._session.send(arena.id, Commit(unused=self._free[self._reserve :]))
            del self._free[self._reserve :]
        self._refill()

    def _start_over(self) -> None:
        arena = self._session.arena
        arena_slots = arena.size // page_aligned(self._chunk_bytes) if arena else 0
        step = self._chunks_per_step
        self._reserve = min(step, max(1, arena_slots // _RESERVE_DIVISOR), arena_slots // 2)
        backlog = min(_MAX_STEPS_AHEAD * step, arena_slots // _BACKLOG_DIVISOR)
        self._max_free = min(arena_slots, max(step, backlog))
        if self._free:  # of an engine that spans nodes, the shards that have not restarted take these back
            self._session.send(self._arena_of_free, Commit(unused=self._free))
        self._free = []
        self._arena_of_free = arena.id if arena else 0
        self._stored_at.clear()
        self._refill()

    def _missing(self) -> int:
        """How many more free slots the admitted requests call for."""
        wanted = min(self._reserve + self._expected, self._max_free)
        return max(self._reserve, wanted) - len(self._free)

    def _refill(self) -> None:
        if not self._refilling and self._missing() > 0:
            self._refilling = True
            self._session.run(self._ask_for_slots())

    async def _ask_for_slots(self) -> None:
        """Runs on the session's thread."""
        while True:
            with self._session.lock:
                arena = self._session.arena
                if arena is None or self._missing() <= 0:
                    self._refilling = False
                    self.rebalance()
                    return
                request = Grant(
                    count=self._missing(),
                    chunk_bytes=self._chunk_bytes,
                    needed=max(0, self._reserve - len(self._free)),
                    used_at=self._newest_used_at,
                )
            reply = await self._session.link.call(request)
            with self._session.lock:
                if isinstance(reply, Granted) and self._session.is_current(arena.id):
                    self._free += reply.offsets

    def _finish_flushes(self) -> None:
        for flush in self._flushes:
            if not flush.waiting_for:
                self._session.run(self._confirm(flush.done))
        self._flushes = [flush for flush in self._flushes if flush.waiting_for]

    async def _confirm(self, done: Future[bool]) -> None:
        reply = await self._session.link.call_while_alive(Ping(), _FLUSH_TIMEOUT_S)
        done.set_result(reply is not None)
