"""One request's dealings with the cache, by its keys' positions. Callers hold the session's lock."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kvgrid_cache.client.reads import Lease, Reads
from kvgrid_cache.client.ticket import Places, Ticket
from kvgrid_cache.client.writes import Writes
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.keys import NO_PARENT, model_tag
from kvgrid_cache.types.protocol import Staged


class Answer(Enum):
    HIT = auto()
    MISS = auto()
    WAIT = auto()


class StorePlan(NamedTuple):
    positions: list[int]
    offsets: list[int]
    deferred: list[int]
    """Positions to offer again, because the slots ran out."""


class Visit:
    def __init__(self, ticket: Ticket, engine_keys: Callable[[], list[bytes]], reads: Reads, writes: Writes) -> None:
        """`engine_keys` gives the keys of the request's full chunks so far, from the engine's own hashes."""
        self._ticket, self.keys, self._groups = ticket, engine_keys, reads.shape.groups
        self._reads, self._writes = reads, writes
        self._lease = reads.adopt(ticket)
        self._own_lease: Lease | None = None
        self._loading: Lease | None = None
        self._preempted = False
        self._deferred = 0
        staged = ticket.staged
        held = self._held_positions(staged) if staged else set()
        self._held = {ticket.keys[position] for position in held}
        to_store = self._groups.needed(0, len(staged.tiers) // self._groups.count) if staged and ticket.stores else ()
        self._unstored = set(to_store) - held
        self._used_at = staged.used_at if staged else 0
        writes.expect(len(self._unstored), self._used_at)

    @property
    def shared_depth(self) -> int:
        """How far earlier prompts went along with this one. Later ones may part from it there too."""
        staged = self._ticket.staged
        return self._groups.unbroken(staged.tiers) if staged and self._groups.spine is not None else 0

    def lookup(self, position: int, limit: int | None = None) -> Answer:
        """`limit` is the greatest depth that the engine can use now."""
        key, lease, depth = self.keys()[position], self._own_lease or self._lease, position // self._groups.count
        if lease is not None and lease.pending:
            return Answer.WAIT
        if lease is not None and self._reads.holds(lease, key):
            return Answer.HIT
        # The frontend leased nothing that the engine then had, but the engine may have evicted it since.
        staged = self._ticket.staged
        evicted = staged is not None and depth < staged.first and staged.tiers[position] is not None
        if self._own_lease is None and (self._preempted or evicted):
            first = 0 if self._groups.spine is None else depth  # windows are looked up from their end
            self._own_lease = self._reads.restage(list(self.keys()), first, limit, self._ticket)
            return Answer.WAIT
        return Answer.MISS

    def begin_load(self, positions: Sequence[int]) -> Places:
        """For chunks that `lookup` called hits. If their lease has gone since, the places name no arena and fail."""
        lease, keys = self._own_lease or self._lease, self.keys()
        if lease is None or not all(self._reads.holds(lease, keys[position]) for position in positions):
            return Places(0, [])
        self._loading = lease
        self._reads.begin_load(lease)
        return Places(lease.arena, [lease.offsets[keys[position]] for position in positions])

    def end_load(self) -> None:
        if self._loading is not None:
            self._reads.end_load(self._loading)
            self._loading = None

    def begin_store(self, positions: Sequence[int]) -> StorePlan:
        """For chunks that the engine offers again if they are deferred."""
        self._writes.owed -= self._deferred
        plan, keys = self._take_slots(positions, owed=self._deferred), self.keys()
        self._deferred = sum(keys[position] not in self._held for position in plan.deferred)
        self._writes.owed += self._deferred
        return plan

    def begin_last_store(self, positions: Sequence[int]) -> StorePlan:
        """For a recurrent state, which is offered once, and without which the rest of its prefix is of no use."""
        plan = self._take_slots(positions, owed=len(positions))
        self._writes.dropped += len(plan.deferred)
        return plan._replace(deferred=[])

    def _take_slots(self, positions: Sequence[int], owed: int) -> StorePlan:
        plan, keys, ticket = StorePlan([], [], []), self.keys(), self._ticket
        if not ticket.stores:
            return plan
        if ticket.staged is None:  # with no clear epoch, the shard could not tell whether these are still wanted
            self._writes.dropped += len(positions)
            return plan
        expected, count, size = len(self._unstored), self._groups.count, self._reads.shape.chunk_bytes
        for index, position in enumerate(positions):
            key, depth = keys[position], position // count
            if key not in self._held and not self._writes.stored_since(key, self._used_at):
                parent = keys[position - count] if depth else NO_PARENT
                chunk = Chunk(key, parent, depth, size, ticket.tenant, model_tag(ticket.namespace), ticket.staged.epoch)
                offset = self._writes.begin(chunk, self._used_at, is_owed=len(plan.positions) < owed)
                if offset is None:
                    plan.deferred.extend(positions[index:])
                    break
                plan.positions.append(position)
                plan.offsets.append(offset)
            self._unstored.discard(position)
        self._unstored.update(position for position in plan.deferred if keys[position] not in self._held)
        self._writes.expect(len(self._unstored) - expected, self._used_at)
        return plan

    def _held_positions(self, staged: Staged) -> set[int]:
        """A chunk that lies below the arena and was not fetched gets computed, and that copy is worth keeping."""
        in_hbm = (staged.split.first if staged.split else staged.first) * self._groups.count
        held = {p for p, tier in enumerate(staged.tiers) if tier is Tier.DRAM or (tier is not None and p < in_hbm)}
        return held.union(staged.positions)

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
