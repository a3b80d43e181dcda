"""One request's dealings with the cache, by chunk depth. Callers hold the session's lock."""

import itertools
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kvgrid_cache.chunk import Chunk, Tier
from kvgrid_cache.engine_side.reads import Lease, Reads
from kvgrid_cache.engine_side.ticket import Places, Ticket
from kvgrid_cache.engine_side.writes import Writes
from kvgrid_cache.keys import NO_PARENT


class Answer(Enum):
    HIT = auto()
    MISS = auto()
    WAIT = auto()


class StorePlan(NamedTuple):
    depths: list[int]
    offsets: list[int]
    deferred: list[int]
    """Depths to offer again, because the slots ran out."""


class Visit:
    def __init__(
        self, ticket: Ticket, engine_keys: Callable[[], list[bytes]], chunk_bytes: int, reads: Reads, writes: Writes
    ) -> None:
        """`engine_keys` gives the keys of the request's full chunks so far, from the engine's own hashes."""
        self._ticket, self.keys, self._chunk_bytes = ticket, engine_keys, chunk_bytes
        self._reads, self._writes = reads, writes
        self._lease = reads.adopt(ticket)
        self._own_lease: Lease | None = None
        self._loading: Lease | None = None
        self._preempted = False
        self._deferred = 0
        staged = ticket.staged
        tiers, restored = (staged.tiers, staged.first + len(staged.offsets)) if staged else ([], 0)
        # A chunk that lies below the arena and was not fetched gets computed, and that copy is worth keeping.
        front = range(staged.split.first, staged.split.meeting) if staged and staged.split else ()
        held = [
            tier is Tier.DRAM or (tier is not None and depth < restored and depth not in front)
            for depth, tier in enumerate(tiers)
        ]
        self._held = set(itertools.compress(ticket.keys, held))
        self._unstored = {depth for depth, is_held in enumerate(held) if not is_held}
        self._used_at = staged.used_at if staged else 0
        writes.expect(len(self._unstored), self._used_at)

    def lookup(self, depth: int) -> Answer:
        key, lease = self.keys()[depth], self._own_lease or self._lease
        if lease is not None and lease.pending:
            return Answer.WAIT
        if lease is not None and self._reads.holds(lease, key):
            return Answer.HIT
        # The frontend leased nothing that the engine then had, but the engine may have evicted it since.
        staged = self._ticket.staged
        evicted = staged is not None and depth < staged.first and staged.tiers[depth] is not None
        if self._own_lease is None and (self._preempted or evicted):
            self._own_lease = self._reads.restage(list(self.keys()), depth, self._ticket.prefill)
            return Answer.WAIT
        return Answer.MISS

    def begin_load(self, depths: Sequence[int]) -> Places:
        """For chunks that `lookup` called hits. If their lease has gone since, the places name no arena and fail."""
        lease, keys = self._own_lease or self._lease, self.keys()
        if lease is None or not all(self._reads.holds(lease, keys[depth]) for depth in depths):
            return Places(0, [])
        self._loading = lease
        self._reads.begin_load(lease)
        return Places(lease.arena, [lease.offsets[keys[depth]] for depth in depths])

    def end_load(self) -> None:
        if self._loading is not None:
            self._reads.end_load(self._loading)
            self._loading = None

    def begin_store(self, depths: Sequence[int]) -> StorePlan:
        plan, keys, staged = StorePlan([], [], []), self.keys(), self._ticket.staged
        if staged is None:  # with no clear epoch, the shard could not tell whether these chunks are still wanted
            self._writes.dropped += len(depths)
            return plan
        expected = len(self._unstored)
        self._writes.owed -= self._deferred
        for index, depth in enumerate(depths):
            key = keys[depth]
            if key not in self._held and not self._writes.stored_since(key, self._used_at):
                parent = keys[depth - 1] if depth else NO_PARENT
                chunk = Chunk(key, parent, depth, self._chunk_bytes, self._ticket.tenant, staged.epoch)
                offset = self._writes.begin(chunk, self._used_at, is_owed=len(plan.depths) < self._deferred)
                if offset is None:
                    plan.deferred.extend(depths[index:])
                    break
                plan.depths.append(depth)
                plan.offsets.append(offset)
            self._unstored.discard(depth)
        self._deferred = sum(keys[depth] not in self._held for depth in plan.deferred)
        self._writes.owed += self._deferred
        self._unstored.update(depth for depth in plan.deferred if keys[depth] not in self._held)
        self._writes.expect(len(self._unstored) - expected, self._used_at)
        return plan

    def running(self) -> None:
        """The request is computing, and has no more use for what was staged."""
        self._lease = None
        if self._own_lease is not None:
            self._reads.end(self._own_lease.number, self._own_lease.arena)
            self._own_lease = None

    def preempted(self) -> None:
        self._preempted = True

    def close(self) -> None:
        self.running()
        self._writes.dropped += self._deferred
        self._writes.owed -= self._deferred
        self._writes.expect(-len(self._unstored), self._used_at)
