"""A replica's side of the cache: it stages prefixes, and keeps the index told what its engine holds."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from kvgrid.config.settings import CacheSettings, Restore
from kvgrid.engine.connector.control import ControlClient
from kvgrid.engine.prefill_meter import PrefillMeter
from kvgrid.messages import Geometry
from kvgrid_cache.client.link import ShardLink
from kvgrid_cache.index.feed import Feed, ReplicaInfo
from kvgrid_cache.index.publisher import Publisher
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Release, Stage, Staged
from kvgrid_cache.types.rates import PrefillCost


class Engine(Protocol):
    """What the cache client needs of `CachedLLM`."""

    prefill_meter: PrefillMeter
    keeps_prefixes: bool
    control: ControlClient


class CacheClient:
    def __init__(
        self,
        replica: str,
        engine: Engine,
        geometry: Geometry | None,
        settings: CacheSettings,
        link: ShardLink,
        feed: Feed,
        on_waited: Callable[[float], None],
    ) -> None:
        """`on_waited` gets the seconds that each request waited for the shard."""
        self.geometry, self.link = geometry, link
        self._engine = engine
        self._settings = settings
        self._on_waited = on_waited
        self._load_rate: float | None = None
        self.hbm: set[bytes] = set()
        self.calls = 0
        """Admissions that are open."""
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

    def request(self, keys: list[bytes], tokens: int, reads: bool, may_split: bool) -> Stage:
        """For the part of a prefix that the engine lacks. Without `reads` it leases nothing."""
        assert self.geometry is not None
        groups = self.geometry.groups
        routing_keys = groups.routing_keys(keys)
        first = next(
            (depth for depth, key in enumerate(routing_keys) if reads and key not in self.hbm), len(routing_keys)
        )
        request = self.geometry.stage(keys, tokens, first, self._settings.restore_deadline_s)
        may_split = may_split and groups.is_single and self._engine.keeps_prefixes
        return replace(request, concurrent_requests=self.calls - 1, may_split=may_split)

    async def stage(self, request: Stage) -> Staged | None:
        began = time.monotonic()
        staged = await self.link.stage(request)
        self._on_waited(time.monotonic() - began)
        return staged

    async def stage_tail(self, request: Stage, advised: Staged) -> Staged | None:
        """The second half of a split. The tiers stay those in which the chunks lay when the request arrived."""
        assert advised.split is not None
        rest = replace(request, lease=secrets.randbits(62), prefill=None, may_split=False)
        tail = await self.stage(replace(rest, first=advised.split.split_point, deadline_s=advised.split.deadline_s))
        if tail is None:
            return None
        as_arrived = {name: getattr(advised, name) for name in ("epoch", "used_at", "tiers", "matched_length", "split")}
        return replace(tail, shortfall=tail.shortfall or advised.shortfall, **as_arrived)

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
            await self._engine.control.forget_hbm()
        while self.hbm:
            self.publisher.note(Tier.HBM, self.hbm.pop(), False)

    async def close(self) -> None:
        await self.background.close()
        await self.publisher.leave()

    async def _end_lease(self, staged: Staged) -> None:
        with suppress(Exception):  # the shard takes a dead engine's leases back by itself
            await self._engine.control.end_lease(staged.lease, staged.arena)

    async def _follow_hbm(self) -> None:
        while True:
            changes, self._load_rate = await self._engine.control.poll()
            for key, held in changes:
                (self.hbm.add if held else self.hbm.discard)(key)
                self.publisher.note(Tier.HBM, key, held)
