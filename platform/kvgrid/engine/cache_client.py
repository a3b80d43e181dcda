"""A replica's side of the cache: it stages prefixes, and tells the index what its engine holds."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from kvgrid.config.settings import CacheSettings, Restore
from kvgrid.engine.connector.control import ControlClient
from kvgrid.engine.prefill_meter import PrefillMeter
from kvgrid.engine.recent_prefixes import RecentPrefixes
from kvgrid.messages import Geometry
from kvgrid_cache.client.spanned_link import Link
from kvgrid_cache.index.feed import Feed, ReplicaInfo
from kvgrid_cache.index.publisher import Publisher
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Plan, Release, Stage, Staged
from kvgrid_cache.types.rates import PrefillCost

_LEASE_ID_BITS = 62


class Engine(Protocol):
    """What the cache client needs of an `EngineRank`. It uses these on the replica's event loop."""

    prefill_meter: PrefillMeter
    keeps_prefixes: bool
    """Whether vLLM's own prefix caching is on."""
    control: ControlClient


class CacheClient:
    """Connects one data-parallel rank of a replica to its node's shard and to the index.

    The replica makes one for each rank, and closes it. The rank's admissions share it, on the replica's event loop.
    Whoever gets a `Staged` from it must pass that to `release`.
    """

    def __init__(
        self,
        replica: str,
        engine: Engine,
        geometry: Geometry | None,
        settings: CacheSettings,
        link: Link,
        feed: Feed,
        on_waited: Callable[[float], None],
        assumed_chunks: int = 0,
    ) -> None:
        """`on_waited` gets each prompt's wait for the shard, in seconds.

        `geometry` is None if the engine bypasses the cache. It is then taken to hold its last `assumed_chunks` chunks.
        """
        self.geometry = geometry
        self.link = link
        self.hbm: set[bytes] = set()
        """The keys of the chunks in the engine's own cache."""
        self.open_calls = 0
        """Admissions that have not been closed."""
        self._engine = engine
        self._settings = settings
        self._on_waited = on_waited
        self._answered_in_s: dict[int, float] = {}
        """By open restore. Its load may have to wait again."""
        self._load_rate: float | None = None
        self._recent = RecentPrefixes(assumed_chunks)
        self.publisher = Publisher(feed, replica, self._replica_info, lambda: {Tier.HBM: self.hbm})
        self.background = Background()
        self.background.spawn(self.publisher.run())
        if geometry is not None:
            self.background.spawn(self._follow_hbm())

    def cost_to_beat(self, restore: Restore | None) -> PrefillCost | None:
        """What recomputing costs, which a restore must beat. None if every hit is to be taken."""
        mode = restore or self._settings.restore
        return self._engine.prefill_meter.cost if mode == "auto" else None

    def request(self, keys: list[bytes], tokens: int, *, may_hit: bool, may_split: bool) -> Stage:
        """Builds the request for the part of a prefix that the engine lacks. Without `may_hit` it leases nothing."""
        assert self.geometry is not None
        groups = self.geometry.groups
        routing_keys = groups.routing_keys(keys)
        first = self._depth_in_hbm(routing_keys) if may_hit else len(routing_keys)
        request = self.geometry.stage_request(keys, tokens, first, self._settings.restore_deadline_s)
        may_split = may_split and groups.is_single and self._engine.keeps_prefixes
        return replace(request, concurrent_requests=self.open_calls - 1, may_split=may_split)

    async def stage(self, request: Stage) -> Staged | None:
        """None, and no lease, if the shard is gone or stalled."""
        began = time.monotonic()
        staged = await self.link.stage(request)
        waited_s = time.monotonic() - began
        if staged is not None and staged.pipeline is not None:
            self._answered_in_s[staged.lease] = waited_s
        else:
            self._on_waited(waited_s)
        return staged

    async def stage_tail(self, request: Stage, advice: Staged) -> Staged | None:
        """Has the shard read a split's tail. The result describes the cache as it was when the request arrived."""
        assert advice.split is not None
        tail_request = replace(
            request,
            lease=secrets.randbits(_LEASE_ID_BITS),
            first=advice.split.split_point,
            deadline_s=advice.split.deadline_s,
            prefill=None,
            may_split=False,
        )
        tail = await self.stage(tail_request)
        if tail is None:
            return None
        pipeline = tail.pipeline
        if pipeline is not None:  # the engine's own wait begins when the front has been computed
            plan = Plan(pipeline.plan.end, min(pipeline.plan.timeout_s, request.deadline_s))
            pipeline = replace(pipeline, plan=plan, queued_plan=plan)
        return replace(
            tail,
            pipeline=pipeline,
            shortfall=tail.shortfall or advice.shortfall,
            epoch=advice.epoch,
            used_at=advice.used_at,
            tiers=advice.tiers,
            matched_length=advice.matched_length,
            split=advice.split,
        )

    def release(self, staged: Staged | None, reached_engine: bool, load_waited_s: float = 0.0) -> None:
        """A restore that the engine may know of is ended through the engine, which could still be copying from it."""
        if staged is None or not staged.needs_release:
            return
        if staged.lease in self._answered_in_s:
            self._on_waited(self._answered_in_s.pop(staged.lease) + load_waited_s)
        if reached_engine:
            self.background.spawn(self._end_lease(staged))
        else:
            self.link.send(staged.arena, Release(staged.lease))

    def assume_held(self, keys: Sequence[bytes]) -> None:
        """Tells the index of a prompt that an engine with no geometry has prefilled."""
        self._publish_hbm(self._recent.add(keys))

    async def forget_hbm(self) -> None:
        """Call it after vLLM has reset its prefix cache."""
        if self.geometry is not None:
            await self._engine.control.forget_hbm()
        self._recent.clear()
        while self.hbm:
            self.publisher.note(Tier.HBM, self.hbm.pop(), False)

    async def close(self) -> None:
        await self.background.close()
        await self.publisher.leave()

    def _replica_info(self) -> ReplicaInfo:
        return ReplicaInfo(self._engine.prefill_meter.cost, self._load_rate)

    def _depth_in_hbm(self, routing_keys: Sequence[bytes]) -> int:
        for depth, key in enumerate(routing_keys):
            if key not in self.hbm:
                return depth
        return len(routing_keys)

    async def _end_lease(self, staged: Staged) -> None:
        with suppress(Exception):  # the shard takes a dead engine's leases back by itself
            await self._engine.control.end_lease(staged.lease, staged.arena)

    async def _follow_hbm(self) -> None:
        while True:
            update = await self._engine.control.poll()
            self._load_rate = update.load_rate
            self._publish_hbm(update.changes)

    def _publish_hbm(self, changes: Iterable[tuple[bytes, bool]]) -> None:
        for key, is_held in changes:
            if is_held:
                self.hbm.add(key)
            else:
                self.hbm.discard(key)
            self.publisher.note(Tier.HBM, key, is_held)
