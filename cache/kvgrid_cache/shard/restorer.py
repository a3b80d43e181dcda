"""The shard's side of a restore: it plans it, reads ahead, and leases one piece after another."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.eviction import rank_of
from kvgrid_cache.policy.lower_tier import Locator, Source
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.shard.prefetcher import Prefetcher, WantedChunk
from kvgrid_cache.shard.restore_planner import RestorePlanner
from kvgrid_cache.shard.staging import StagedSlots, Stager, StagingOptions
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Tier, page_aligned
from kvgrid_cache.types.protocol import Offset, Pipeline, Shortfall, Split, Stage, Staged, StagedPiece, StagePiece

BEYOND_ANY_DEPTH = 1 << 32
_WINDOW_DIVISOR = 4
"""One restore holds at most 1/4 of the arena, or of its tenant's quota. So do all waiting requests together."""
_MIN_STALL_S = 0.4


class RestoreId(NamedTuple):
    """Two parts of an engine that spans nodes use the same lease numbers, and may share a shard."""

    engine: int
    lease: int


class StageResult(NamedTuple):
    """The answer for an engine, and the slots that it names. They stay in use until `Stager.release`."""

    staged: Staged
    slots: list[Slot]


class PieceResult(NamedTuple):
    """The same for one piece of a restore."""

    staged: StagedPiece
    slots: list[Slot]


class _Stall(NamedTuple):
    """A piece has waited in vain for a source."""

    noticed_at: int
    """In nanoseconds since 1970, as a request's `used_at`."""
    bytes_read: int
    """What the source had given in all when that wait began. If it has given more, it is only slow."""


@dataclass(slots=True)
class _OpenRestore:
    """What the shard remembers of a request between its pieces."""

    request: Stage
    used_at: int
    locate: Locator

    def options(self, timeout_s: float) -> StagingOptions:
        return StagingOptions(
            self.locate,
            self.request.chunk_bytes,
            self.used_at,
            self.request.tenant,
            room_timeout_s=timeout_s,
            read_timeout_s=timeout_s,
        )


class Restorer:
    """Brings requests' prefixes into the arena. Only the shard's event loop may call it."""

    def __init__(
        self,
        dram: DramTier,
        stager: Stager,
        background: Background,
        lookup: Callable[[Stage], Awaitable[Locator]],
        on_leased: Callable[[Stage, Sequence[Slot]], None],
    ) -> None:
        self._dram = dram
        self._stager = stager
        self._lookup = lookup
        self._on_leased = on_leased
        self._prefetcher = Prefetcher(dram, stager, background)
        self._planner = RestorePlanner(dram, stager, self._prefetcher, background)
        self._open: dict[RestoreId, _OpenRestore] = {}
        self._stalls: dict[str, _Stall] = {}

    def __len__(self) -> int:
        return len(self._open)

    def tier_of(self, key: bytes, locate: Locator) -> Tier | None:
        if key in self._dram.published:
            return Tier.DRAM
        source = locate(key, ())
        return source.tier if source else None

    def room_for(self, request: Stage) -> int:
        """How many of this request's chunks fit in the arena and in its tenant's quota."""
        quota = self._dram.ledger.limits.get(request.tenant or b"", self._dram.capacity)
        return min(self._dram.capacity, quota) // page_aligned(request.chunk_bytes)

    async def begin(self, request: Stage, surveyed: Staged, locate: Locator, engine: int, engines: int) -> StageResult:
        """If the answer has a pipeline, the caller must `end` the restore. `engines` share the node."""
        if request.tenant is not None:
            self._stager.company.see(request.tenant)
        decision = self._planner.plan(request, surveyed, locate)
        if isinstance(decision, Split):
            return StageResult(replace(surveyed, shortfall=Shortfall.SPLIT, split=decision), [])
        plan, queued_plan = decision
        restore = _OpenRestore(request, surveyed.used_at, locate)
        positions = request.groups.needed(request.first, plan.end)
        keys = [request.keys[position] for position in positions]
        leased_keys = list(takewhile(self._dram.published.__contains__, keys)) if request.pipelined else keys
        slots, shortfall = await self._lease(restore, leased_keys, plan.timeout_s)
        if shortfall is None and plan.end < surveyed.matched_length:
            shortfall = Shortfall.CHEAPER_TO_RECOMPUTE
        leased_positions = list(positions[: len(slots)])
        staged = replace(surveyed, positions=leased_positions, offsets=_offsets(slots), shortfall=shortfall)
        if not request.pipelined or queued_plan.end <= request.first:
            return StageResult(staged, slots)

        restore_id = RestoreId(engine, request.lease)
        self._open[restore_id] = restore
        self._prefetch(restore_id, keys[len(slots) :], plan.timeout_s, max_chunks=staged.room // 2)
        window = max(1, staged.room // _WINDOW_DIVISOR)
        pipeline = Pipeline(plan, queued_plan, window, ahead=window // engines)
        return StageResult(replace(staged, pipeline=pipeline), slots)

    async def stage_piece(self, piece: StagePiece, engine: int = 0) -> PieceResult:
        arena = self._dram.arena.ref.id
        restore_id = RestoreId(engine, piece.restore)
        restore = self._open.get(restore_id)
        if restore is None:
            return PieceResult(StagedPiece(arena, offsets=[], tiers=[], shortfall=Shortfall.LOST), [])
        if piece.is_due:
            self._prefetcher.end(restore_id)
        keys = [restore.request.keys[position] for position in piece.positions]
        tiers = [self.tier_of(key, restore.locate) for key in keys]
        if None in tiers:  # a far tier was not asked for the chunks that nearer ones had then
            restore.locate = await self._lookup(restore.request)
            tiers = [self.tier_of(key, restore.locate) for key in keys]
        slots, shortfall = await self._lease_unless_stalled(restore, keys, piece.deadline_s)
        return PieceResult(StagedPiece(arena, _offsets(slots), tiers[: len(slots)], shortfall), slots)

    def forget(self, keys: Sequence[bytes]) -> None:
        """Stops reading ahead for these chunks, which a peer may still have."""
        forgotten = set(keys)
        for restore_id, restore in self._open.items():
            if not forgotten.isdisjoint(restore.request.keys):
                self._prefetcher.end(restore_id)

    def end(self, restore_id: RestoreId) -> None:
        self._open.pop(restore_id, None)
        self._prefetcher.end(restore_id)

    async def _lease(self, restore: _OpenRestore, keys: Sequence[bytes], timeout_s: float) -> StagedSlots:
        staged = await self._stager.stage(keys, restore.options(timeout_s))
        self._on_leased(restore.request, staged.slots)
        return staged

    async def _lease_unless_stalled(self, restore: _OpenRestore, keys: list[bytes], timeout_s: float) -> StagedSlots:
        """Loads begin one after another. Each would otherwise wait a whole deadline for a source that is dead."""
        sources = [None if key in self._dram.published else restore.locate(key, ()) for key in keys]
        for index, source in enumerate(sources):
            if source is not None and self._has_stalled(source, since=restore.used_at):
                slots, shortfall = await self._lease(restore, keys[:index], timeout_s)
                return StagedSlots(slots, shortfall or Shortfall.DEADLINE)
        bytes_before = [source.meter.totals.bytes if source else 0 for source in sources]
        staged = await self._lease(restore, keys, timeout_s)
        if staged.shortfall is Shortfall.DEADLINE and timeout_s >= _MIN_STALL_S:
            late = len(staged.slots)
            if source := sources[late]:
                self._stalls[source.name] = _Stall(time.time_ns(), bytes_before[late])
        return staged

    def _has_stalled(self, source: Source, since: int) -> bool:
        stall = self._stalls.get(source.name)
        return stall is not None and stall.noticed_at > since and stall.bytes_read == source.meter.totals.bytes

    def _prefetch(self, restore_id: RestoreId, keys: Sequence[bytes], timeout_s: float, max_chunks: int) -> None:
        restore = self._open[restore_id]
        wanted = []
        for key in keys[:max_chunks]:
            source = None if key in self._dram.published else restore.locate(key, ())
            if source is not None:
                wanted.append(WantedChunk(key, source.name))
        if wanted:
            below_the_request = rank_of(restore.used_at, BEYOND_ANY_DEPTH)
            options = restore.options(timeout_s)._replace(room_timeout_s=0, priority=below_the_request)
            self._prefetcher.add(restore_id, wanted, options)


def _offsets(slots: Sequence[Slot]) -> list[Offset]:
    return [slot.offset for slot in slots]
