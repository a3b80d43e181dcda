"""What one request stores in the cache."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from kvgrid_cache.client.params import CacheParams, Shape
from kvgrid_cache.client.slot_stock import SlotStock
from kvgrid_cache.client.write_slots import WriteSlotPool
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.keys import NO_PARENT, model_tag
from kvgrid_cache.types.protocol import Offset, Staged

_PACED_ABOVE = 0.75
"""A request with more new chunks than this share of its room in the arena stores them at the pace of the drives."""

# Each offer walks through all of a request's backlog, so a paced request waits between two offers.
_MIN_RETRY_S = 0.02
_RETRY_S_PER_CHUNK = 50e-6


class StorePlan(NamedTuple):
    """Which chunks the workers are to copy into the arena, and to which offsets."""

    positions: list[int]
    offsets: list[Offset]
    deferred: list[int]
    """Positions to offer again, because the slots ran out."""


class RequestStores:
    """Gives write slots to the chunks of one request that the cache lacks. Callers hold the session's lock."""

    def __init__(
        self,
        params: CacheParams,
        engine_keys: Callable[[], list[bytes]],
        shape: Shape,
        write_slots: WriteSlotPool,
        restored: Collection[int],
    ) -> None:
        """`restored` has the positions that the request is expected to load."""
        self._params = params
        self._keys = engine_keys
        self._shape = shape
        self._groups = shape.groups
        self._write_slots = write_slots
        self.stock = write_slots.stock
        self._held_keys: set[bytes] = set()
        """The chunks that need not be stored."""
        self._unstored: set[int] = set()
        """The positions that this request is expected to store."""
        self._expected = 0
        """How many chunks the stock has been told to expect."""
        self._owed = 0
        """The same, once the request is computing."""
        self._is_computing = False
        self._used_at = 0
        self._offered_at = 0.0
        self.deferred = 0
        """How many chunks found no slot when they were last offered."""
        if staged := params.staged:
            held = self._held_positions(staged)
            self._held_keys = {params.keys[position] for position in held}
            if params.stores:
                self._unstored = set(self._groups.needed(0, self._groups.depths_in(staged.tiers))) - held
                self._unstored.difference_update(restored)
            self._used_at = staged.used_at
        if not self._overflows_arena():  # such a request takes no slots while it waits for its turn
            self._expect(len(self._unstored))

    @property
    def is_paced(self) -> bool:
        return self.stock is self._write_slots.paced_stock

    @property
    def needs_more_offers(self) -> bool:
        """Whether one more offer may be too few, and a tier below the arena would keep what further ones bring."""
        staged = self._params.staged
        return self.is_paced or (self.deferred > 0 and staged is not None and staged.persists)

    @property
    def is_worth_an_offer(self) -> bool:
        if not (self.is_paced and self.deferred):
            return True
        retry_s = max(_MIN_RETRY_S, self.deferred * _RETRY_S_PER_CHUNK)
        return len(self.stock) > 0 and time.monotonic() - self._offered_at > retry_s

    def begin_computing(self, restored: dict[int, bytes], missing: dict[int, bytes]) -> None:
        """Takes, by position, the keys of the chunks that the cache has given and has failed to give."""
        self._held_keys.update(restored.values())
        self._held_keys.difference_update(missing.values())
        self._unstored.difference_update(restored)
        if self._params.stores:
            self._unstored.update(missing)
        if not self.is_paced and self._overflows_arena():
            self._expect(0)
            self._set_deferred(0)
            self.stock = self._write_slots.paced_stock
        self._is_computing = True
        self._expect(len(self._unstored))

    def begin_store(self, positions: Sequence[int]) -> StorePlan:
        """For chunks that the engine offers again if they are deferred."""
        urgent = self.deferred
        self._set_deferred(0)
        # Paced requests take turns. With slots set aside for each other's backlog, none could begin.
        plan = self._take_slots(positions, self.stock, urgent=len(positions) if self.is_paced else urgent)
        keys = self._keys()
        self._set_deferred(sum(keys[position] not in self._held_keys for position in plan.deferred))
        self._offered_at = time.monotonic()
        return plan

    def begin_last_store(self, positions: Sequence[int]) -> StorePlan:
        """For a recurrent state, which is offered once, and without which the rest of its prefix is of no use."""
        plan = self._take_slots(positions, self._write_slots.stock, urgent=len(positions))
        self._write_slots.dropped += len(plan.deferred)
        return plan._replace(deferred=[])

    def close(self) -> None:
        self._write_slots.dropped += self.deferred
        self._set_deferred(0)
        self._expect(0)

    def _overflows_arena(self) -> bool:
        staged = self._params.staged
        return staged is not None and staged.persists and len(self._unstored) > _PACED_ABOVE * staged.room

    def _expect(self, chunks: int) -> None:
        self.stock.expect(chunks - self._expected, self._used_at)
        self._expected = chunks
        if self._is_computing:
            self.stock.owe(self._params.tenant, chunks - self._owed)
            self._owed = chunks

    def _set_deferred(self, chunks: int) -> None:
        self.stock.defer(self._params.tenant, chunks - self.deferred)
        self.deferred = chunks

    def _take_slots(self, positions: Sequence[int], stock: SlotStock, urgent: int) -> StorePlan:
        """The first `urgent` chunks may also take the slots that are set aside for deferred chunks."""
        plan = StorePlan(positions=[], offsets=[], deferred=[])
        keys = self._keys()
        staged = self._params.staged
        if not self._params.stores:
            return plan
        if staged is None:  # with no clear epoch, the shard could not tell whether these are still wanted
            self._write_slots.dropped += len(positions)
            return plan
        leave = stock.owed_to_others(self._params.tenant)
        for index, position in enumerate(positions):
            key = keys[position]
            if key not in self._held_keys and not self._write_slots.stored_since(key, self._used_at):
                chunk = self._chunk_at(position, keys, staged.epoch)
                is_urgent = len(plan.positions) < urgent
                offset = self._write_slots.begin(chunk, self._used_at, stock, is_urgent, leave)
                if offset is None:
                    plan.deferred.extend(positions[index:])
                    break
                plan.positions.append(position)
                plan.offsets.append(offset)
            self._unstored.discard(position)
        self._unstored.update(position for position in plan.deferred if keys[position] not in self._held_keys)
        self._expect(len(self._unstored))
        return plan

    def _chunk_at(self, position: int, keys: Sequence[bytes], epoch: int) -> Chunk:
        parent = self._groups.parent_of(position)
        return Chunk(
            key=keys[position],
            parent=NO_PARENT if parent is None else keys[parent],
            depth=self._groups.depth_of(position),
            size=self._shape.chunk_bytes,
            tenant=self._params.tenant,
            model=model_tag(self._params.namespace),
            epoch=epoch,
        )

    def _held_positions(self, staged: Staged) -> set[int]:
        """The chunks that are in the arena, or that are both in HBM and in a lower tier.

        Any other chunk in a lower tier is either restored, or computed. The computed copy goes to the arena.
        """
        hbm_depth = staged.split.first if staged.split else staged.first
        hbm_chunks = self._groups.chunks_in(hbm_depth)
        held = set()
        for position, tier in enumerate(staged.tiers):
            if tier is Tier.DRAM or (tier is not None and position < hbm_chunks):
                held.add(position)
        return held
