"""What one request loads from the cache and stores in it."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kvgrid_cache.client.leases import Lease, LeaseTable
from kvgrid_cache.client.params import CacheParams, Places
from kvgrid_cache.client.write_slots import WriteSlotPool
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.keys import NO_PARENT, model_tag
from kvgrid_cache.types.protocol import Offset, Staged

_NO_ARENA = 0


class Answer(Enum):
    """The result of looking up one chunk."""

    HIT = auto()
    MISS = auto()
    WAIT = auto()
    """The shard is staging the chunk. Ask again in a later step."""


class StorePlan(NamedTuple):
    """Which chunks the workers are to copy into the arena, and to which offsets."""

    positions: list[int]
    offsets: list[Offset]
    deferred: list[int]
    """Positions to offer again, because the slots ran out."""


class RequestState:
    """The scheduler's state for one request, from its arrival until `close`. Chunks are named by position.

    The scheduler's thread calls it, with the session's lock held. This class ends the leases that it takes itself,
    after a preemption. The replica decides when to end the one that came with the request: see `LeaseTable`.
    """

    def __init__(
        self,
        params: CacheParams,
        engine_keys: Callable[[], list[bytes]],
        leases: LeaseTable,
        write_slots: WriteSlotPool,
    ) -> None:
        """`engine_keys` gives the keys of the request's full chunks so far, from the engine's own hashes."""
        self.keys = engine_keys
        self._params = params
        self._groups = leases.shape.groups
        self._leases = leases
        self._write_slots = write_slots
        self._replica_lease = leases.adopt(params)
        self._own_lease: Lease | None = None
        self._own_lease_first = 0
        """The depth at which `_own_lease` begins."""
        self._loading_from: Lease | None = None
        self._preempted = False
        self._deferred = 0
        """How many chunks found no slot when they were last offered."""
        self._held_keys: set[bytes] = set()
        """The chunks that need not be stored."""
        self._unstored: set[int] = set()
        """The positions that this request is expected to store."""
        self._used_at = 0
        if staged := params.staged:
            held = self._held_positions(staged)
            self._held_keys = {params.keys[position] for position in held}
            if params.stores:
                self._unstored = set(self._groups.needed(0, self._groups.depths_in(staged.tiers))) - held
            self._used_at = staged.used_at
        write_slots.expect(len(self._unstored), self._used_at)

    @property
    def shared_depth(self) -> int:
        """The depth up to which earlier prompts were the same as this one. Later ones may branch off there too."""
        staged = self._params.staged
        if staged is None or self._groups.full_attention_group is None:
            return 0
        return self._groups.unbroken(staged.tiers)

    def lookup(self, position: int, limit: int | None = None) -> Answer:
        """`limit` is the greatest depth that the engine can use now."""
        key = self.keys()[position]
        lease = self._own_lease or self._replica_lease
        if lease is not None and lease.pending:
            return Answer.WAIT
        if lease is not None and self._leases.holds(lease, key):
            return Answer.HIT
        if (self._preempted or self._was_evicted_from_hbm(position)) and self._may_restage(position):
            self._restage(position, limit)
            return Answer.WAIT
        return Answer.MISS

    def begin_load(self, positions: Sequence[int]) -> Places:
        """For chunks that `lookup` called hits. If their lease has gone since, the places name no arena and fail."""
        lease = self._own_lease or self._replica_lease
        keys = self.keys()
        if lease is None or not all(self._leases.holds(lease, keys[position]) for position in positions):
            return Places(_NO_ARENA, [])
        self._loading_from = lease
        self._leases.begin_load(lease)
        return Places(lease.arena, [lease.offsets[keys[position]] for position in positions])

    def end_load(self) -> None:
        if self._loading_from is not None:
            self._leases.end_load(self._loading_from)
            self._loading_from = None

    def begin_store(self, positions: Sequence[int]) -> StorePlan:
        """For chunks that the engine offers again if they are deferred."""
        self._write_slots.deferred -= self._deferred
        plan = self._take_slots(positions, urgent=self._deferred)
        keys = self.keys()
        self._deferred = sum(keys[position] not in self._held_keys for position in plan.deferred)
        self._write_slots.deferred += self._deferred
        return plan

    def begin_last_store(self, positions: Sequence[int]) -> StorePlan:
        """For a recurrent state, which is offered once, and without which the rest of its prefix is of no use."""
        plan = self._take_slots(positions, urgent=len(positions))
        self._write_slots.dropped += len(plan.deferred)
        return plan._replace(deferred=[])

    def running(self) -> None:
        """The request is computing, and loads no more. The replica's lease holds its slots until the first token."""
        self._replica_lease = None
        self._end_own_lease()

    def preempted(self) -> None:
        self._preempted = True

    def close(self) -> None:
        self.running()
        self._write_slots.dropped += self._deferred
        self._write_slots.deferred -= self._deferred
        self._write_slots.expect(-len(self._unstored), self._used_at)

    def _was_evicted_from_hbm(self, position: int) -> bool:
        """The replica leased nothing that the engine then had. So the engine asks for such a chunk only if it left."""
        staged = self._params.staged
        if staged is None or self._groups.depth_of(position) >= staged.first:
            return False
        return staged.tiers[position] is not None

    def _may_restage(self, position: int) -> bool:
        """Once, and again whenever the engine has evicted more of the prefix while the request waited for blocks."""
        if self._own_lease is None:
            return True
        if self._groups.group_of(position) != self._groups.full_attention_group:
            return False
        return self._groups.depth_of(position) < self._own_lease_first

    def _restage(self, position: int, limit: int | None) -> None:
        # With no full-attention group, the first lookup is for the end of a window, and says nothing of the start.
        first = 0 if self._groups.full_attention_group is None else self._groups.depth_of(position)
        self._end_own_lease()
        self._own_lease = self._leases.restage(list(self.keys()), first, limit, self._params)
        self._own_lease_first = first

    def _end_own_lease(self) -> None:
        if self._own_lease is not None:
            self._leases.end(self._own_lease.number, self._own_lease.arena)
            self._own_lease = None

    def _take_slots(self, positions: Sequence[int], urgent: int) -> StorePlan:
        """The first `urgent` chunks may also take the slots that are set aside for deferred chunks."""
        plan = StorePlan(positions=[], offsets=[], deferred=[])
        keys = self.keys()
        staged = self._params.staged
        if not self._params.stores:
            return plan
        if staged is None:  # with no clear epoch, the shard could not tell whether these are still wanted
            self._write_slots.dropped += len(positions)
            return plan
        unstored_before = len(self._unstored)
        for index, position in enumerate(positions):
            key = keys[position]
            if key not in self._held_keys and not self._write_slots.stored_since(key, self._used_at):
                chunk = self._chunk_at(position, keys, staged.epoch)
                offset = self._write_slots.begin(chunk, self._used_at, is_urgent=len(plan.positions) < urgent)
                if offset is None:
                    plan.deferred.extend(positions[index:])
                    break
                plan.positions.append(position)
                plan.offsets.append(offset)
            self._unstored.discard(position)
        self._unstored.update(position for position in plan.deferred if keys[position] not in self._held_keys)
        self._write_slots.expect(len(self._unstored) - unstored_before, self._used_at)
        return plan

    def _chunk_at(self, position: int, keys: Sequence[bytes], epoch: int) -> Chunk:
        parent = self._groups.parent_of(position)
        return Chunk(
            key=keys[position],
            parent=NO_PARENT if parent is None else keys[parent],
            depth=self._groups.depth_of(position),
            size=self._leases.shape.chunk_bytes,
            tenant=self._params.tenant,
            model=model_tag(self._params.namespace),
            epoch=epoch,
        )

    def _held_positions(self, staged: Staged) -> set[int]:
        """The chunks that are in the arena, or that are both in HBM and in a lower tier.

        Any other chunk in a lower tier was not fetched. The engine computes it, and that copy goes to the arena.
        """
        hbm_depth = staged.split.first if staged.split else staged.first
        hbm_chunks = self._groups.chunks_in(hbm_depth)
        held = set(staged.positions)
        for position, tier in enumerate(staged.tiers):
            if tier is Tier.DRAM or (tier is not None and position < hbm_chunks):
                held.add(position)
        return held
