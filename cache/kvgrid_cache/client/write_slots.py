"""The write slots that the scheduler holds in advance."""

import time
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future
from typing import NamedTuple

from kvgrid_cache.client.session import Session
from kvgrid_cache.client.slot_stock import SlotStock
from kvgrid_cache.types.chunk import Chunk
from kvgrid_cache.types.protocol import Commit, Offset, Ping, Stored

_MAX_REMEMBERED_STORES = 16384
_FLUSH_TIMEOUT_S = 30.0


class _Flush(NamedTuple):
    """A caller that waits for some stores to end."""

    waiting_for: set[bytes]
    done: Future[bool]


class WriteSlotPool:
    """Holds granted arena slots, so that a store never waits for the shard. Callers hold the session's lock."""

    def __init__(self, session: Session, chunk_bytes: int, chunks_per_step: int) -> None:
        self._session = session
        self.stock = SlotStock(session, chunk_bytes, chunks_per_step, paced=False)
        self.paced_stock = SlotStock(session, chunk_bytes, chunks_per_step, paced=True)
        """For prefixes that do not fit in the arena."""
        self._stored_at: OrderedDict[bytes, int] = OrderedDict()
        """Bounded by hand, because a cachetools cache takes twice as long for each chunk."""
        self._flushes: list[_Flush] = []
        self.storing: dict[bytes, tuple[int, Stored]] = {}
        """The arena's id and the slot of each chunk that the workers are copying."""
        self.dropped = 0
        session.on_new_arena(self._stored_at.clear)

    def stored_since(self, key: bytes, used_at: int) -> bool:
        """Whether this engine stored `key` after the shard answered a request, which therefore does not know."""
        return key in self.storing or self._stored_at.get(key, 0) > used_at

    def begin(self, chunk: Chunk, used_at: int, stock: SlotStock, is_urgent: bool, leave: int) -> Offset | None:
        """An offset in the current arena, or None if no slot is at hand. The caller gives it back with `end`."""
        offset = stock.take(chunk.tenant, is_urgent, leave)
        if offset is None or self._session.arena is None:
            return None
        stored = Stored(offset, chunk, used_at)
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
        self.stock.rebalance()
        self.paced_stock.rebalance()

    def _finish_flushes(self) -> None:
        for flush in self._flushes:
            if not flush.waiting_for:
                self._session.run(self._confirm(flush.done))
        self._flushes = [flush for flush in self._flushes if flush.waiting_for]

    async def _confirm(self, done: Future[bool]) -> None:
        reply = await self._session.link.call_while_alive(Ping(), _FLUSH_TIMEOUT_S)
        done.set_result(reply is not None)
