"""What one request loads from the cache and stores in it. Callers hold the session's lock."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kvgrid_cache.client.leases import Lease, LeaseTable
from kvgrid_cache.client.params import CacheParams, Places
from kvgrid_cache.client.write_slots import WriteSlotPool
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


class RequestState:
    """The scheduler's state for one request, from its arrival until `close`. Chunks are named by position."""

    def __init__(
        self,
        params: CacheParams,
        engine_keys: Callable[[], list[bytes]],
        leases: LeaseTable,
        write_slots: WriteSlotPool,
    ) -> None:
        """`engine_keys` gives the keys of the request's full chunks so far, from the engine's own hashes."""
        self._params, self.keys, self._groups = params, engine_keys, leases.shape.groups
        self._leases, self._write_slots = leases, write_slots
        self._lease = leases.adopt(params)
        self._own_lease: Lease | None = None
        self._own_lease_first = 0
        """The depth at which `_own_lease` begins."""
        self._loading: Lease | None = None
        self._preempted = False
        self._deferred = 0
        staged = params.staged
        held = self._held_positions(staged) if staged else set()
        self._held = {params.keys[position] for position in held}
        to_store = self._groups.needed(0, self._groups.depths_in(staged.tiers)) if staged and params.stores else ()
        self._unstored = set(to_store) - held
        self._used_at = staged.used_at if staged else 0
        write_slots.expect(len(self._unstored), self._used_at)

    @property
    def shared_depth(self) -> int:
        """How far earlier prompts went along with this one. Later ones may part from it there too."""
        staged = self._params.staged
        return self._groups.unbroken(staged.tiers) if staged and self._groups.full_attention_group is not None else 0

    def lookup(self, position: int, limit: int | None = None) -> Answer:
        """`limit` is the greatest depth that the engine can use now."""
        key, lease, depth = self.keys()[position], self._own_lease or self._lease, self._groups.depth_of(position)
        if lease is not None and lease.pending:
            return Answer.WAIT
        if lease is not None and self._leases.holds(lease, key):
            return Answer.HIT
        # The frontend leased nothing that the engine then had, but the engine may have evicted it since.
        staged = self._params.staged
        evicted = staged is not None and depth < staged.first and staged.tiers[position] is not None
        if (self._preempted or evicted) and self._may_restage(position):
            first = 0 if self._groups.full_attention_group is None else depth  # windows are looked up from their end
            self._end_own_lease()
            self._own_lease = self._leases.restage(list(self.keys()), first, limit, self._params)
            self._own_lease_first = first
            return Answer.WAIT
        return Answer.MISS

    def _may_restage(self, position: int) -> bool:
        """Once, and again whenever the engine has evicted more of the prefix while the request waited for blocks."""
        if self._own_lease is None:
            return True
        depth = self._groups.depth_of(position)
        group = self._groups.group_of(position)
        return group == self._groups.full_attention_group and depth < self._own_lease_first

    def begin_load(self, positions: Sequence[int]) -> Places:
        """For chunks that `lookup` called hits. If their lease has gone since, the places name no arena and fail."""
        lease, keys = self._own_lease or self._lease, self.keys()
        if lease is None or not all(self._leases.holds(lease, keys[position]) for position in positions):
            return Places(0, [])
        self._loading = lease
        self._leases.begin_load(lease)
        return Places(lease.arena, [lease.offsets[keys[position]] for position in positions])

    def end_load(self) -> None:
        if self._loading is not None:
            self._leases.end_load(self._loading)
            self._loading = None

    def begin_store(self, positions: Sequence[int]) -> StorePlan:
        """For chunks that the engine offers again if they are deferred."""
        self._write_slots.owed -= self._deferred
        plan, keys = self._take_slots(positions, owed=self._deferred), self.keys()
        self._deferred = sum(keys[position] not in self._held for position in plan.deferred)
        self._write_slots.owed += self._deferred
        return plan

    def begin_last_store(self, positions: Sequence[int]) -> StorePlan:
        """For a recurrent state, which is offered once, and without which the rest of its prefix is of no use."""
        plan = self._take_slots(positions, owed=len(positions))
        self._write_slots.dropped += len(plan.deferred)
        return plan._replace(deferred=[])

    def _take_slots(self, positions: Sequence[int], owed: int) -> StorePlan:
        plan, keys, params = StorePlan([], [], []), self.keys(), self._params
        if not params.stores:
            return plan
        if params.staged is None:  # with no clear epoch, the shard could not tell whether these are still wanted
            self._write_slots.dropped += len(positions)
            return plan
        expected, size = len(self._unstored), self._leases.shape.chunk_bytes
        for index, position in enumerate(positions):
            key, depth = keys[position], self._groups.depth_of(position)
            if key not in self._held and not self._write_slots.stored_since(key, self._used_at):
                parent_position = self._groups.parent_of(position)
                parent = NO_PARENT if parent_position is None else keys[parent_position]
                chunk = Chunk(key, parent, depth, size, params.tenant, model_tag(params.namespace), params.staged.epoch)
                offset = self._write_slots.begin(chunk, self._used_at, is_owed=len(plan.positions) < owed)
                if offset is None:
                    plan.deferred.extend(positions[index:])
                    break
                plan.positions.append(position)
                plan.offsets.append(offset)
            self._unstored.discard(position)
        self._unstored.update(position for position in plan.deferred if keys[position] not in self._held)
        self._write_slots.expect(len(self._unstored) - expected, self._used_at)
        return plan

    def _held_positions(self, staged: Staged) -> set[int]:
        """A chunk that lies below the arena and was not fetched gets computed, and that copy is worth keeping."""
        in_hbm = self._groups.chunks_in(staged.split.first if staged.split else staged.first)
        held = {p for p, tier in enumerate(staged.tiers) if tier is Tier.DRAM or (tier is not None and p < in_hbm)}
        return held.union(staged.positions)

    def running(self) -> None:
        """The request is computing, and has no more use for what was staged."""
        self._lease = None
        self._end_own_lease()

    def _end_own_lease(self) -> None:
        if self._own_lease is not None:
            self._leases.end(self._own_lease.number, self._own_lease.arena)
            self._own_lease = None

    def preempted(self) -> None:
        self._preempted = True

    def close(self) -> None:
        self.running()
        self._write_slots.dropped += self._deferred
        self._write_slots.owed -= self._deferred
        self._write_slots.expect(-len(self._unstored), self._used_at)
