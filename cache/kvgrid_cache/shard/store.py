"""One node's cache: the arena above the lower tiers."""

import asyncio
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from itertools import takewhile

from msgspec.structs import replace

from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.eviction import rank_of
from kvgrid_cache.policy.ghosts import Ghosts
from kvgrid_cache.policy.lower_tier import Locator, LowerTier
from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.shard.every_rank_chunks import EveryRankChunks
from kvgrid_cache.shard.lower_tiers import LowerTiers
from kvgrid_cache.shard.restorer import BEYOND_ANY_DEPTH, Restorer, StageResult
from kvgrid_cache.shard.staging import Stager
from kvgrid_cache.shard.write_behind import WriteBehind
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Chunk, Tier, page_aligned
from kvgrid_cache.types.epochs import Epochs, cleared_by, newer_epochs
from kvgrid_cache.types.keys import NO_PARENT, twin_key
from kvgrid_cache.types.protocol import Grant, Stage, Staged

_GRANT_WAIT_S = 0.25
_PACED_SHARE = 3 / 8
"""Paced slots keep the unwritten chunks within this share of the arena. `WriteBehind` sheds those beyond half."""
_UNKNOWN_KEY = NO_PARENT
"""No tier holds it."""


class Store:
    """Stages, stores and clears one node's chunks. Only the shard's event loop may call it."""

    def __init__(self, dram: DramTier, disk: DiskTier, lower_tiers: Sequence[LowerTier], ghosts: Ghosts) -> None:
        """`lower_tiers` is nearest first, and the first of them is or includes `disk`."""
        self.dram = dram
        self.disk = disk
        self.lower_tiers = LowerTiers(dram, lower_tiers)
        self._every_rank_chunks = EveryRankChunks(dram)
        self._ghosts = ghosts
        self._background = Background()
        self.stager = Stager(dram, self._background)
        self.writes = WriteBehind(dram, self.lower_tiers.persist, self._background)
        self.restorer = Restorer(dram, self.stager, self._background, self._lookup, self._write_copies_from_twins)
        self._paced_grants: set[Slot] = set()
        self.epochs: Epochs = {}
        self._is_cleared = cleared_by(self.epochs, Tier.DRAM)
        self.dram_only_tenants: set[bytes] = set()
        self._last_used_at = 0
        saved_epochs = [drive.manifest.epochs for drive in disk.drives]  # read first, as advancing overwrites them
        for epochs in saved_epochs:
            self.advance_epochs(epochs)
        self.lower_tiers.set_epochs(self.epochs)

    @property
    def epoch(self) -> int:
        """The newest clear of any scope."""
        return max(self.epochs.values(), default=0)

    async def stage(self, request: Stage, engine: int = 0, engines: int = 1) -> StageResult:
        """Marks a prefix as used, and begins to restore as much of it as is better restored than recomputed."""
        epoch = self.epoch  # before the lookup, so that a clear during it also voids what this request stores
        locate = await self._lookup(request)
        surveyed = self._survey(request, epoch, locate)
        self._mark_used(request, surveyed)
        return await self.restorer.begin(request, surveyed, locate, engine, engines)

    async def survey(self, request: Stage) -> Staged:
        """Says where a prefix lies. It neither stages the prefix nor marks it as used."""
        locate = await self._lookup(request)
        return self._survey(request, self.epoch, locate)

    async def grant(self, request: Grant) -> list[Slot]:
        """Slots for an engine to fill. Waits briefly if there are none, so that the engine need not poll."""
        slots = self._allocate(request)
        if not slots:
            await self.dram.room.wait(_GRANT_WAIT_S)
            slots = self._allocate(request)
        if request.paced:
            self._paced_grants.update(slots)
        return slots

    def commit(self, slot: Slot, chunk: Chunk, used_at: int) -> None:
        """Publishes the chunk that an engine has put in a granted slot, queues its write, and releases the slot."""
        # A request that arrived before a clear must not put back what the clear removed.
        if not self._is_cleared(chunk):
            padding = self.dram.buffer(slot)[chunk.size :]  # it goes to disk too, and may hold another tenant's bytes
            padding[:] = bytes(len(padding))
            self.stager.corrupt.pop(chunk.key, None)
            is_new = chunk.key not in self.dram.published
            if is_new and not self.dram.fit_quota(chunk.tenant, slot.extent.slot_bytes):
                self._write_without_publishing(slot, chunk, used_at)
            elif self.dram.publish(slot, chunk, used_at) and self._needs_write(chunk):
                self.writes.add(slot)
        self.take_back(slot)

    def take_back(self, slot: Slot) -> None:
        """Releases a granted slot."""
        self._paced_grants.discard(slot)
        self.dram.release(slot)

    async def flush(self) -> None:
        await self.writes.drain()
        with suppress(OSError):  # a failing drive has already counted its writes as dropped
            await self.disk.sync()

    def set_quotas(self, quotas: dict[bytes, Quota]) -> None:
        self.dram_only_tenants = {tenant for tenant, quota in quotas.items() if quota.disk == 0}
        self.dram.set_quotas({tenant: quota.dram for tenant, quota in quotas.items() if quota.dram is not None})
        self.disk.set_quotas({tenant: quota.disk for tenant, quota in quotas.items() if quota.disk is not None})

    async def forget(self, keys: list[bytes]) -> int:
        """Removes chunks and their twins from this node, and says how many it held."""
        keys = [*keys, *map(twin_key, keys)]
        self.restorer.forget(keys)
        await self.writes.drain()
        held = sum(key in self.dram.published or key in self.disk for key in keys)
        self.stager.detach_loads()
        for key in keys:
            if slot := self.dram.published.get(key):
                self.dram.discard(slot)
        await self.lower_tiers.forget(keys)
        return held

    def advance_epochs(self, epochs: Epochs) -> None:
        """Applies the clears that this node has not seen. `Drive.save_clears` makes them survive a restart."""
        newer = newer_epochs(epochs, self.epochs)
        if not newer:
            return
        self.epochs = self.epochs | newer
        self.stager.detach_loads()
        self._is_cleared = cleared_by(self.epochs, Tier.DRAM)
        # Only the new clears apply to the arena: a chunk read back from disk is older than earlier clears of DRAM.
        is_newly_cleared = cleared_by(newer, Tier.DRAM)
        self.dram.discard_all(lambda chunk: Tier.DRAM in newer or is_newly_cleared(chunk))
        self.lower_tiers.set_epochs(self.epochs)

    async def close(self) -> None:
        await self._background.close()
        await asyncio.to_thread(self.lower_tiers.close)
        self.dram.arena.close()

    async def _lookup(self, request: Stage) -> Locator:
        ranks = request.groups.shared_by
        if ranks == 1:
            return await self.lower_tiers.lookup(request.keys, request)
        locate = await self.lower_tiers.lookup([*request.keys, *map(twin_key, request.keys)], request)
        return self._every_rank_chunks.extend(locate, ranks)

    def _write_copies_from_twins(self, request: Stage, slots: Sequence[Slot]) -> None:
        """The next read is then of one copy, and the twin ages out."""
        if request.groups.shared_by == 1:
            return
        for slot in slots:
            if slot.chunk and self.dram.is_published(slot) and self._needs_write(slot.chunk):
                self.writes.add(slot)

    def _write_without_publishing(self, slot: Slot, chunk: Chunk, used_at: int) -> None:
        """For a chunk beyond its tenant's quota. Only a paced slot may wait for the drives, as those are few."""
        if slot not in self._paced_grants or not self._needs_write(chunk):
            self.writes.dropped += 1
            return
        slot.chunk = chunk
        slot.used_at = used_at
        self.writes.add(slot)

    def _needs_write(self, chunk: Chunk) -> bool:
        return chunk.tenant not in self.dram_only_tenants and self.lower_tiers.needs_write(chunk.key)

    def _survey(self, request: Stage, epoch: int, locate: Locator) -> Staged:
        groups = request.groups
        tiers = [self.restorer.tier_of(key, locate) for key in request.keys]
        limit = groups.depths_in(tiers) if request.limit is None else request.limit
        first_gap = groups.unbroken(tiers, request.first)
        absent_keys = groups.routing_keys(request.keys)[first_gap:]
        evicted_keys = list(takewhile(self._ghosts.__contains__, absent_keys))
        self._last_used_at = max(time.time_ns(), self._last_used_at + 1)
        return Staged(
            lease=request.lease,
            arena=self.dram.arena.ref.id,
            epoch=epoch,
            used_at=self._last_used_at,
            tiers=tiers,
            first=request.first,
            matched_length=groups.matched_length(tiers, request.first, limit),
            evicted=len(evicted_keys),
            persists=request.tenant not in self.dram_only_tenants and self.lower_tiers.needs_write(_UNKNOWN_KEY),
            room=self.restorer.room_for(request),
        )

    def _mark_used(self, request: Stage, staged: Staged) -> None:
        """Stamps the prefix. Of its windows and states only the newest is of use, so the earlier ones may age."""
        groups = request.groups
        useful: Container[int] = ()
        if groups.has_windows:
            newest_end = groups.matched_length(staged.tiers, 0, staged.matched_length)
            useful = set(groups.needed(0, newest_end))
        for position, key in enumerate(request.keys):
            if not staged.tiers[position]:
                continue
            if groups.window_of(position) is not None and position not in useful:
                continue
            self.lower_tiers.touch(key, staged.used_at)
            if groups.shared_by > 1 and self.lower_tiers.needs_write(key):
                self.lower_tiers.touch(twin_key(key), staged.used_at)
            slot = self.dram.touch(key, staged.used_at)
            if slot and slot.chunk and self._needs_write(slot.chunk):  # its write was dropped, or its copy was lost
                slot.chunk = replace(slot.chunk, epoch=self.epoch)
                self.writes.add(slot)

    def _allocate(self, request: Grant) -> list[Slot]:
        slot_bytes = page_aligned(request.chunk_bytes)
        below_the_request = rank_of(request.used_at, BEYOND_ANY_DEPTH)
        count = min(request.count, self._paced_slots(slot_bytes)) if request.paced else request.count
        slots: list[Slot] = []
        while len(slots) < count:
            priority = None if len(slots) < request.needed else below_the_request
            slot = self.dram.allocate(slot_bytes, priority)
            if slot is None:
                break
            slots.append(slot)
        return slots

    def _paced_slots(self, slot_bytes: int) -> int:
        """How many more paced slots engines may fill."""
        max_backlog = max(1, int(self.dram.capacity * _PACED_SHARE) // slot_bytes)
        return max_backlog - self.dram.unwritten - len(self._paced_grants)
