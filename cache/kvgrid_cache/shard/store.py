"""One node's cache: the arena above the drives. Only the shard's event loop may call it."""

import asyncio
import time
from contextlib import suppress
from itertools import takewhile

from msgspec.structs import replace

from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.eviction import rank_of
from kvgrid_cache.policy.ghosts import Ghosts
from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.policy.restore_plan import RestorePlan, plan_restore
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.pool.local_placement import Placement
from kvgrid_cache.shard.staging import Stager
from kvgrid_cache.shard.write_behind import WriteBehind
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Chunk, Tier, page_aligned
from kvgrid_cache.types.epochs import Epochs, cleared_by
from kvgrid_cache.types.protocol import Grant, Shortfall, Split, Stage, Staged

_GRANT_WAIT_S = 0.25
_SHORTEST_WAIT_S = 0.5
_PROBE_INTERVAL_S = 2.0
_SPLIT_COSTS_S, _SPLIT_COSTS_TOKENS = 0.01, 64
"""A split is one more request: a trip to the engine, and a step in which the weights are read."""


class Store:
    def __init__(self, dram: DramTier, disk: DiskTier, placement: Placement, ghosts: Ghosts) -> None:
        self.dram, self.disk, self._placement = dram, disk, placement
        self._ghosts, self._background = ghosts, Background()
        self.stager = Stager(dram, placement.locate, self._background)
        self.writes = WriteBehind(dram, placement.persist, self._background)
        self.epochs: Epochs = {}
        self._is_cleared = cleared_by(self.epochs, Tier.DRAM)
        self._dram_only: set[bytes] = set()
        self._last_use = 0
        for saved in [drive.manifest.epochs for drive in disk.drives]:  # read first, as advancing overwrites them
            self.advance_epochs(saved)
        for drive in disk.drives:
            drive.set_epochs(self.epochs)

    @property
    def epoch(self) -> int:
        return max(self.epochs.values(), default=0)

    async def stage(self, request: Stage) -> tuple[Staged, list[Slot]]:
        """The slots stay in use until `stager.release`."""
        staged = self.survey(request)
        self._use(request, staged)
        end = self._fitting(request, staged.matched_length)
        wanted = request.groups.needed(request.first, end)
        keys = [request.keys[position] for position in wanted]
        start, count, timeout_s = self._plan(request, keys, end, staged.used_at)
        if start:
            split = Split(request.first, request.first + start, timeout_s)
            return replace(staged, shortfall=Shortfall.SPLIT, split=split), []
        slots, shortfall = await self.stager.stage(
            keys[:count], request.chunk_bytes, staged.used_at, timeout_s, timeout_s, tenant=request.tenant
        )
        if shortfall is None and count < len(keys):
            shortfall = Shortfall.CHEAPER_TO_RECOMPUTE
        elif shortfall is None and end < staged.matched_length:
            shortfall = Shortfall.ARENA_FULL
        offsets = [slot.offset for slot in slots]
        return replace(staged, positions=list(wanted[: len(slots)]), offsets=offsets, shortfall=shortfall), slots

    def survey(self, request: Stage) -> Staged:
        """Says where a prefix lies, and neither stamps nor stages it."""
        groups, tiers = request.groups, [self._tier_of(key) for key in request.keys]
        limit = groups.depths_in(tiers) if request.limit is None else request.limit
        matched_length = groups.matched_length(tiers, request.first, limit)
        absent = groups.routing_keys(request.keys)[groups.unbroken(tiers, request.first) :]
        evicted = sum(1 for _ in takewhile(self._ghosts.__contains__, absent))
        used_at = self._last_use = max(time.time_ns(), self._last_use + 1)
        return Staged(
            request.lease, self.dram.arena.ref.id, self.epoch, used_at, tiers, request.first, matched_length, evicted
        )

    async def grant(self, request: Grant) -> list[Slot]:
        """Slots for an engine to fill. Waits briefly if there are none, so the engine need not poll."""
        if not (slots := self._allocate(request)):
            await self.dram.room.wait(_GRANT_WAIT_S)
            slots = self._allocate(request)
        return slots

    def commit(self, slot: Slot, chunk: Chunk, used_at: int) -> None:
        """Takes back a granted slot that now holds `chunk`."""
        # A request that arrived before a clear must not put back what the clear removed.
        if not self._is_cleared(chunk):
            padding = self.dram.buffer(slot)[chunk.size :]  # it goes to disk too, and may hold another tenant's bytes
            padding[:] = bytes(len(padding))
            if chunk.key not in self.dram.published and not self.dram.fit_quota(chunk.tenant, slot.extent.slot_bytes):
                self.writes.dropped += 1
            elif self.dram.publish(slot, chunk, used_at) and self._needs_write(chunk):
                self.writes.add(slot)
        self.dram.release(slot)

    async def flush(self) -> None:
        await self.writes.drain()
        with suppress(OSError):  # a failing drive has already counted its writes as dropped
            await self.disk.sync()

    def set_quotas(self, quotas: dict[bytes, Quota]) -> None:
        self._dram_only = {tenant for tenant, quota in quotas.items() if quota.disk == 0}
        self.dram.set_quotas({tenant: quota.dram for tenant, quota in quotas.items() if quota.dram is not None})
        self.disk.set_quotas({tenant: quota.disk for tenant, quota in quotas.items() if quota.disk is not None})

    async def forget(self, keys: list[bytes]) -> int:
        """Removes chunks from this node, and says how many it held."""
        await self.writes.drain()
        held = sum(key in self.dram.published or key in self.disk for key in keys)
        self.stager.disown_loads()
        for slot in filter(None, map(self.dram.published.get, keys)):
            self.dram.discard(slot)
        await asyncio.gather(*(drive.forget(keys) for drive in self.disk.drives))
        return held

    def advance_epochs(self, epochs: Epochs) -> None:
        """Applies the clears that are news here. `Drive.settle` makes them last."""
        newer = {scope: epoch for scope, epoch in epochs.items() if epoch > self.epochs.get(scope, 0)}
        if not newer:
            return
        self.epochs = self.epochs | newer
        self.stager.disown_loads()
        self._is_cleared = cleared_by(self.epochs, Tier.DRAM)
        is_newly_cleared = cleared_by(newer, Tier.DRAM)  # a chunk read back from disk predates earlier clears of DRAM
        self.dram.discard_all(lambda chunk: Tier.DRAM in newer or is_newly_cleared(chunk))
        for drive in self.disk.drives:
            drive.set_epochs(self.epochs)

    async def close(self) -> None:
        await self._background.close()
        await asyncio.to_thread(self.disk.close)
        self.dram.arena.close()

    def _needs_write(self, chunk: Chunk) -> bool:
        return chunk.tenant not in self._dram_only and self._placement.needs_write(chunk.key)

    def _tier_of(self, key: bytes) -> Tier | None:
        if key in self.dram.published:
            return Tier.DRAM
        source = self._placement.locate(key)
        return source.tier if source else None

    def _use(self, request: Stage, staged: Staged) -> None:
        """Stamps the prefix. Of its windows and states only the newest is of use, so the earlier ones may age."""
        groups = request.groups
        newest = (
            set(groups.needed(0, groups.matched_length(staged.tiers, 0, staged.matched_length)))
            if groups.has_windows
            else ()
        )
        for position, key in enumerate(request.keys):
            if staged.tiers[position] and (groups.window_of(position) is None or position in newest):
                self._placement.touch(key, staged.used_at)
                slot = self.dram.touch(key, staged.used_at)
                if slot and slot.chunk and self._needs_write(slot.chunk):  # its write was dropped, or since lost
                    slot.chunk = replace(slot.chunk, epoch=self.epoch)
                    self.writes.add(slot)

    def _fitting(self, request: Stage, matched_length: int) -> int:
        """A restore that is of use only as a whole must end where it still fits in the arena."""
        if request.groups.is_single:
            return matched_length
        room = min(self.dram.capacity * 7 // 8, self.dram.ledger.limits.get(request.tenant or b"", self.dram.capacity))
        span = request.groups.depths_within(room // page_aligned(request.chunk_bytes))
        if span is None or matched_length <= request.first + span:
            return matched_length
        return request.groups.matched_length(
            [self._tier_of(key) for key in request.keys], request.first, request.first + span
        )

    def _plan(self, request: Stage, keys: list[bytes], end: int, used_at: int) -> RestorePlan:
        """Which of `keys`, which lead to depth `end`, to restore, and how long to wait for them."""
        prefill, first = request.prefill, request.first
        if prefill is None or all(key in self.dram.published for key in keys):
            return RestorePlan(0, len(keys), request.deadline_s)

        def compute_s(count: int) -> float:
            depth = first + count if request.groups.is_single else end if count == len(keys) else first
            return prefill.seconds(first * request.chunk_tokens, depth * request.chunk_tokens)

        sources = [None if key in self.dram.published else self._placement.locate(key) for key in keys]
        meters = {source.name: source.meter for source in sources if source}
        # A chunk that is already on its way is part of its source's backlog, and must not be counted twice.
        sizes = [0 if self.stager.is_loading(key) else request.chunk_bytes for key in keys]
        origins = [(source.name, size) if source else None for source, size in zip(sources, sizes, strict=True)]
        split_costs_s = _SPLIT_COSTS_S + prefill.seconds(0, _SPLIT_COSTS_TOKENS) if request.may_split else None
        start, count, patience_s = plan_restore(
            origins, meters, compute_s, request.concurrent_requests, split_costs_s, request.deadline_s
        )
        located = list(zip(keys, sources, strict=True))
        rest = located[:start] + located[count:]
        passed_over = {source.name: key for key, source in reversed(rest) if source}
        for name, key in passed_over.items():
            meter = meters[name]
            if not meter.backlog_bytes and time.monotonic() - meter.updated_at > _PROBE_INTERVAL_S:
                self._background.spawn(self._probe(key, request, used_at))
        # While the engine computes the front, nobody is waiting yet.
        return RestorePlan(start, count, min(compute_s(start) + request.deadline_s, max(_SHORTEST_WAIT_S, patience_s)))

    async def _probe(self, key: bytes, request: Stage, used_at: int) -> None:
        """Reads one chunk that nobody waits for, or a source that was once slow would never be measured again."""
        slots, _ = await self.stager.stage(
            [key], request.chunk_bytes, used_at, 0, request.deadline_s, tenant=request.tenant
        )
        self.stager.release(slots)

    def _allocate(self, request: Grant) -> list[Slot]:
        slots: list[Slot] = []
        size, older = page_aligned(request.chunk_bytes), rank_of(request.used_at, 1 << 32)
        while len(slots) < request.count:
            slot = self.dram.allocate(size, None if len(slots) < request.needed else older)
            if slot is None:
                break
            slots.append(slot)
        return slots
