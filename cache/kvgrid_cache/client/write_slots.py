"""The write slots that the scheduler holds in advance. Callers hold the session's lock."""

import time
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future

from kvgrid_cache.client.session import Session
from kvgrid_cache.types.chunk import Chunk, page_aligned
from kvgrid_cache.types.protocol import Commit, Grant, Granted, Ping, Stored

_REMEMBERED_STORES = 16384
_FLUSH_TIMEOUT_S = 30.0


class WriteSlotPool:
    """Keeps a small reserve, since a held slot caches nothing, and asks for more as soon as a long prompt arrives."""

    def __init__(self, session: Session, chunk_bytes: int, chunks_per_step: int) -> None:
        self._session, self._chunk_bytes, self._chunks_per_step = session, chunk_bytes, chunks_per_step
        self._free: list[int] = []
        self._refilling = False
        self._expected = self._newest_use = 0
        self._stored_at: OrderedDict[bytes, int] = OrderedDict()
        self._flushes: list[tuple[set[bytes], Future[bool]]] = []
        self.storing: dict[bytes, tuple[int, Stored]] = {}
        self.dropped = 0
        self.owed = 0
        """Chunks that found no slot. A request that has ended is offered just once more, so newer ones must wait."""
        session.on_new_arena(self._start_over)

    def expect(self, chunks: int, used_at: int) -> None:
        """Adjusts the number of chunks that admitted requests are yet to store."""
        self._expected += chunks
        self._newest_use = max(self._newest_use, used_at)
        self._refill()

    def stored_since(self, key: bytes, used_at: int) -> bool:
        """Whether this engine stored `key` after the shard answered a request, which therefore does not know."""
        return key in self.storing or self._stored_at.get(key, 0) > used_at

    def begin(self, chunk: Chunk, used_at: int, is_owed: bool) -> int | None:
        """An offset in the current arena, or None if no slot is at hand."""
        if len(self._free) <= (0 if is_owed else self.owed) or self._session.arena is None:
            return None
        stored = Stored(self._free.pop(), chunk, used_at)
        self.storing[chunk.key] = self._session.arena.id, stored
        return stored.offset

    def end(self, keys: Collection[bytes], success: bool) -> None:
        """All ranks have finished with the slots of one job."""
        jobs = [self.storing.pop(key) for key in keys]
        arena, chunks = jobs[0][0], [stored for _, stored in jobs]
        if success and self._session.is_current(arena):
            self._session.send(arena, Commit(stored=chunks))
            self._stored_at.update(dict.fromkeys(keys, time.time_ns()))
            while len(self._stored_at) > _REMEMBERED_STORES:
                self._stored_at.popitem(last=False)
        else:
            self.dropped += len(chunks)
            self._session.send(arena, Commit(unused=[stored.offset for stored in chunks]))
        for waiting_for, _ in self._flushes:
            waiting_for.difference_update(keys)
        self._finish_flushes()

    def flush(self, done: Future[bool]) -> None:
        """Resolves `done` once the shard has the stores now under way; to False if it did not say so."""
        self._flushes.append((set(self.storing), done))
        self._finish_flushes()

    def rebalance(self) -> None:
        """Tops the free slots up, or returns those that no request will need."""
        arena = self._session.arena
        if arena is not None and not self._expected and len(self._free) > (reserve := self._targets()[0]):
            self._session.send(arena.id, Commit(unused=self._free[reserve:]))
            del self._free[reserve:]
        self._refill()

    def _targets(self) -> tuple[int, int]:
        """The reserve, and the most slots worth holding now."""
        arena = self._session.arena
        slots = arena.size // page_aligned(self._chunk_bytes) if arena else 0
        reserve = min(self._chunks_per_step, max(1, slots // 32), slots // 2)
        # Beyond one step's worth, a queue of cold prompts must not take the room that restores need.
        most = min(slots, max(self._chunks_per_step, min(3 * self._chunks_per_step, slots // 4)))
        return reserve, max(reserve, min(reserve + self._expected, most))

    def _start_over(self) -> None:
        self._free.clear()
        self._stored_at.clear()
        self._refill()

    def _refill(self) -> None:
        if not self._refilling and len(self._free) < self._targets()[1]:
            self._refilling = True
            self._session.run(self._ask())

    async def _ask(self) -> None:
        while True:
            with self._session.lock:
                arena, (reserve, most), held = self._session.arena, self._targets(), len(self._free)
                if arena is None or held >= most:
                    self._refilling = False
                    return self.rebalance()
                request = Grant(most - held, self._chunk_bytes, max(0, reserve - held), self._newest_use)
            reply = await self._session.link.call(request)
            with self._session.lock:
                if isinstance(reply, Granted) and self._session.is_current(arena.id):
                    self._free += reply.offsets

    def _finish_flushes(self) -> None:
        for waiting_for, done in self._flushes:
            if not waiting_for:
                self._session.run(self._confirm(done))
        self._flushes = [flush for flush in self._flushes if flush[0]]

    async def _confirm(self, done: Future[bool]) -> None:
        done.set_result(await self._session.link.call_while_alive(Ping(), _FLUSH_TIMEOUT_S) is not None)
