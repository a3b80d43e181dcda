"""A replica's side of the cache: it stages prefixes, and keeps the index told what its engine holds."""

import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

from msgspec.structs import replace

from kvgrid.config import CacheSettings, Restore
from kvgrid.messages import Geometry
from kvgrid.replica.prefill_meter import PrefillMeter
from kvgrid_cache.chunk import Tier
from kvgrid_cache.index.feed import Feed, ReplicaInfo
from kvgrid_cache.index.publisher import Publisher
from kvgrid_cache.link import ShardLink
from kvgrid_cache.protocol import Release, Stage, Staged
from kvgrid_cache.rates import PrefillCost
from kvgrid_cache.tasks import Background


class EngineControl(Protocol):
    prefill_meter: PrefillMeter
    keeps_prefixes: bool
    control: Callable[..., Awaitable[Any]]


class CacheClient:
    def __init__(
        self,
        replica: str,
        engine: EngineControl,
        geometry: Geometry | None,
        settings: CacheSettings,
        link: ShardLink,
        feed: Feed,
    ) -> None:
        self.geometry, self.link = geometry, link
        self._engine, self._settings = engine, settings
        self._load_rate: float | None = None
        self.hbm: set[bytes] = set()
        self.calls = 0
        """Admissions that are open."""
        self.waited_s = 0.0
        self.shortfalls: Counter[str] = Counter()
        self.publisher = Publisher(
            feed, replica, lambda: ReplicaInfo(engine.prefill_meter.cost, self._load_rate), lambda: {Tier.HBM: self.hbm}
        )
        self.background = Background()
        self.background.spawn(self.publisher.run())
        if geometry is not None:
            self.background.spawn(self._follow_hbm())

    def cost_to_beat(self, restore: Restore | None) -> PrefillCost | None:
        """None if every hit is to be taken."""
        return self._engine.prefill_meter.cost if (restore or self._settings.restore) == "auto" else None

    async def stage(self, keys: list[bytes], cost_to_beat: PrefillCost | None, reads: bool = True) -> Staged | None:
        """Leases the part of a prefix that the engine lacks, or says to split. Without `reads` it leases nothing."""
        first = next((depth for depth, key in enumerate(keys) if key not in self.hbm), len(keys))
        request = self._request(keys, first if reads else len(keys), self._settings.restore_deadline_s)
        options = {"prefill": cost_to_beat, "bystanders": self.calls - 1, "may_split": self._engine.keeps_prefixes}
        return await self._ask(replace(request, **options))

    async def stage_tail(self, keys: list[bytes], advised: Staged) -> Staged | None:
        """The second half of a split. The tiers stay those in which the chunks lay when the request arrived."""
        assert advised.split is not None
        tail = await self._ask(self._request(keys, advised.split.meeting, advised.split.deadline_s))
        if tail is None:
            return None
        return replace(
            advised,
            lease=tail.lease,
            arena=tail.arena,
            first=tail.first,
            offsets=tail.offsets,
            shortfall=tail.shortfall or advised.shortfall,
        )

    def release(self, staged: Staged | None, reached_engine: bool) -> None:
        """A lease that the engine may know of is ended through the engine, which could still be copying from it."""
        if staged is None or not staged.offsets:
            return
        if reached_engine:
            self.background.spawn(self._end_lease(staged))
        else:
            self.link.send(staged.arena, Release(staged.lease))

    async def forget_hbm(self) -> None:
        if self.geometry is not None:
            await self._engine.control("forget_hbm")
        while self.hbm:
            self.publisher.note(Tier.HBM, self.hbm.pop(), False)

    async def close(self) -> None:
        await self.background.close()
        await self.publisher.leave()

    def _request(self, keys: list[bytes], first: int, deadline_s: float) -> Stage:
        assert self.geometry is not None
        return Stage(
            secrets.randbits(62), keys, first, self.geometry.chunk_bytes, self.geometry.chunk_tokens, deadline_s
        )

    async def _ask(self, request: Stage) -> Staged | None:
        began = time.monotonic()
        staged = await self.link.stage(request)
        self.waited_s += time.monotonic() - began
        if staged is None or staged.shortfall:
            self.shortfalls[staged.shortfall.value if staged and staged.shortfall else "shard_unavailable"] += 1
        return staged

    async def _end_lease(self, staged: Staged) -> None:
        with suppress(Exception):  # the shard takes a dead engine's leases back by itself
            await self._engine.control("end_lease", staged.lease, staged.arena)

    async def _follow_hbm(self) -> None:
        while True:
            changes, self._load_rate = await self._engine.control("poll")
            for key, held in changes:
                (self.hbm.add if held else self.hbm.discard)(key)
                self.publisher.note(Tier.HBM, key, held)
