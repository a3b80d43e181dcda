"""The free write slots that a scheduler keeps at hand."""

import math
import time
from collections import Counter

from kvgrid_cache.client.session import Session
from kvgrid_cache.policy.shares import RecentUse
from kvgrid_cache.types.chunk import page_aligned
from kvgrid_cache.types.protocol import Commit, Grant, Granted, Offset

_RESERVE_DIVISOR = 32
"""An idle engine holds at most 1/32 of the arena's slots."""

# Beyond one step's chunks, an engine holds at most three steps' chunks and 1/4 of the arena's slots. Otherwise a queue
# of cold prompts would take the room that restores need. It never holds more than half, since those prompts may be
# waiting for blocks that a load holds, while the load waits for room.
_MAX_STEPS_AHEAD = 3
_BACKLOG_DIVISOR = 4


class SlotStock:
    """Asks the shard for slots before they are needed. Callers hold the session's lock.

    It keeps a small reserve, since a held slot caches nothing, and asks for more as soon as a long prompt arrives.
    A `paced` stock has no reserve. Its slots come as fast as the drives write, and may evict anything.
    """

    def __init__(self, session: Session, chunk_bytes: int, chunks_per_step: int, paced: bool) -> None:
        self._session = session
        self._chunk_bytes = chunk_bytes
        self._chunks_per_step = chunks_per_step
        self._paced = paced
        self._free: list[Offset] = []
        self._arena_of_free = 0
        self._reserve = 0
        """How many slots to hold when no request has anything to store."""
        self._max_free = 0
        self._expected = 0
        self._newest_used_at = 0
        self.is_refilling = False
        self.taken_at = 0.0
        """When a chunk last got a slot."""
        self._deferred: Counter[bytes] = Counter()
        """By tenant. That many slots are set aside, since an ended request is offered just once more."""
        self._owed: Counter[bytes] = Counter()
        """By tenant, the chunks that its computing requests have yet to store."""
        self._taken = RecentUse()
        session.on_new_arena(self._start_over)

    def __len__(self) -> int:
        return len(self._free)

    @property
    def deferred(self) -> int:
        """How many chunks found no slot."""
        return self._deferred.total()

    def defer(self, tenant: bytes, chunks: int) -> None:
        """`chunks` may be negative."""
        _add(self._deferred, tenant, chunks)

    def owe(self, tenant: bytes, chunks: int) -> None:
        """`chunks` may be negative."""
        _add(self._owed, tenant, chunks)

    def owed_to_others(self, tenant: bytes) -> int:
        """The slots that this tenant must leave to those that have lately taken fewer. It is at most half."""
        taken = self._taken.of(tenant)
        owed = sum(chunks for other, chunks in self._owed.items() if other != tenant and self._taken.of(other) < taken)
        return min(owed, self._max_free // 2)

    def expect(self, chunks: int, used_at: int) -> None:
        """Adds to the number of chunks that admitted requests are yet to store. `chunks` may be negative."""
        self._expected += chunks
        self._newest_used_at = max(self._newest_used_at, used_at)
        self._refill()

    def take(self, tenant: bytes, is_urgent: bool, leave: int) -> Offset | None:
        """Only an urgent chunk gets a slot that is set aside for its tenant, and none gets the last `leave`."""
        set_aside = 0 if is_urgent else self._deferred[tenant]
        if len(self._free) <= set_aside + leave:
            return None
        self._taken.add(tenant, 1)
        self.taken_at = time.monotonic()
        return self._free.pop()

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
        self._reserve = 0 if self._paced else min(step, max(1, arena_slots // _RESERVE_DIVISOR), arena_slots // 2)
        backlog = min(_MAX_STEPS_AHEAD * step, arena_slots // _BACKLOG_DIVISOR)
        self._max_free = min(math.ceil(arena_slots / 2), max(step, backlog))
        if self._free:  # of an engine that spans nodes, the shards that have not restarted take these back
            self._session.send(self._arena_of_free, Commit(unused=self._free))
        self._free = []
        self._arena_of_free = arena.id if arena else 0
        self._refill()

    def _missing(self) -> int:
        """How many more free slots the admitted requests call for."""
        wanted = min(self._reserve + self._expected, self._max_free)
        return max(self._reserve, wanted) - len(self._free)

    def _refill(self) -> None:
        if not self.is_refilling and self._missing() > 0:
            self.is_refilling = True
            self._session.run(self._ask_for_slots())

    async def _ask_for_slots(self) -> None:
        """Runs on the session's thread."""
        while True:
            with self._session.lock:
                arena = self._session.arena
                missing = self._missing()
                if arena is None or missing <= 0:
                    self.is_refilling = False
                    self.rebalance()
                    return
                request = Grant(
                    count=missing,
                    chunk_bytes=self._chunk_bytes,
                    needed=missing if self._paced else max(0, self._reserve - len(self._free)),
                    used_at=self._newest_used_at,
                    paced=self._paced,
                )
            reply = await self._session.link.call(request)
            with self._session.lock:
                if isinstance(reply, Granted) and self._session.is_current(arena.id):
                    self._free += reply.offsets


def _add(counts: Counter[bytes], tenant: bytes, chunks: int) -> None:
    """Keeps no zeros, so that the count does not grow with the number of tenants."""
    counts[tenant] += chunks
    if not counts[tenant]:
        del counts[tenant]
