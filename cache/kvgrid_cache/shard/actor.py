"""The shard as a Ray actor. Engines reach it over their socket, and everyone else through `ShardApi`."""

import asyncio
import gc
import os
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import ray

from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.pool.messages import FetchReply, FetchRequest
from kvgrid_cache.shard.api import ShardApi, shard_actor
from kvgrid_cache.shard.metrics import ShardMetrics
from kvgrid_cache.shard.node import Shard, ShardConfig, SizingHints
from kvgrid_cache.shard.orders import Order, PinOrder, Version
from kvgrid_cache.shard.pins import Pin
from kvgrid_cache.shard.report import ShardReport
from kvgrid_cache.shard.results import FlushResult, ForgetResult, PinResult, SurveyResult
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Chunk
from kvgrid_cache.types.epochs import Epochs, newer_epochs
from kvgrid_cache.types.protocol import Stage
from kvgrid_cache.types.status import ShardStatus, SpreadCounts

_LAST_WRITES_TIMEOUT_S = 10.0
_METRICS_INTERVAL_S = 2.0
_OBJECTS_PER_COLLECTION = 100_000
"""At Python's 700, the chunks in flight look long-lived, and set off scans of every chunk held."""


class _Identity(NamedTuple):
    """What a shard was started as. If any of it changes, the supervisor replaces the shard."""

    config: ShardConfig
    index_address: IndexAddress
    code_version: str


async def _export_metrics(shard: Shard) -> None:
    metrics = ShardMetrics(shard.config.app, shard.config.node, shard.id)
    while True:
        metrics.record(shard.status())
        await asyncio.sleep(_METRICS_INTERVAL_S)


class CacheShard:
    """The actor that starts and stops one node's `Shard`, and passes calls on to it. `ShardApi` describes each."""

    def __init__(self) -> None:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        self._running: Shard | None = None
        self._started_as: _Identity | None = None
        self._starting = asyncio.Lock()
        self._cleared_while_starting: Epochs = {}
        self._background = Background()

    def __repr__(self) -> str:
        return f"CacheShard({self._running.id})" if self._running else "CacheShard"

    @property
    def _shard(self) -> Shard:
        if self._running is None:
            raise ConnectionError("the shard has not started")
        return self._running

    async def ensure(
        self,
        config: ShardConfig,
        index: IndexAddress,
        code_version: str,
        epochs: Epochs,
        quotas: dict[bytes, Quota],
        hints: SizingHints | None = None,
    ) -> Epochs | None:
        identity = _Identity(config, index, code_version)
        async with self._starting:
            if self._running is None:
                connect = partial(shard_actor, config.app)
                shard = await asyncio.to_thread(Shard, config, index.open(), connect, hints)
                gc.freeze()  # or each full collection, which Ray asks for at times, would scan all that was imported
                self._running = shard
                self._started_as = identity
                try:
                    shard.store.advance_epochs(self._cleared_while_starting)
                    await shard.serve(epochs)
                except BaseException:
                    self._running = None
                    await shard.close()
                    raise
                self._background.spawn(_export_metrics(shard))
                if config.pool is not None:
                    self._background.spawn(shard.pool.greet_peers())
        if self._started_as != identity:
            return None
        self._shard.store.set_quotas(quotas)
        with suppress(OSError):
            await self._shard.catch_up(epochs)
        return self._shard.store.epochs

    async def arena_bytes(self) -> int:
        return self._running.store.dram.arena.ref.size if self._running else 0

    async def check_in(self, is_leaving: bool, may_leave: frozenset[str]) -> ShardReport:
        return self._shard.check_in(is_leaving, may_leave)

    async def order_versions(self) -> dict[str, Version]:
        return self._shard.order_versions()

    async def exchange_orders(self, orders: dict[str, Order], versions: dict[str, Version]) -> dict[str, Order]:
        return await self._shard.exchange_orders(orders, versions)

    async def stop(self) -> None:
        await self._background.close()
        if self._running is None:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITES_TIMEOUT_S):
                await self._running.store.flush()
        shard = self._running
        self._running = None
        await shard.close()

    async def status(self) -> ShardStatus:
        return {**self._shard.status(), "pid": os.getpid(), "address": ray.util.get_node_ip_address()}

    async def catch_up(self, epochs: Epochs) -> FeedMark | None:
        if self._running is None:  # starting takes long, and the epochs that it began with may be old by then
            self._cleared_while_starting |= newer_epochs(epochs, self._cleared_while_starting)
        return await self._shard.catch_up(epochs)

    async def flush(self) -> FlushResult:
        return await self._shard.flush()

    async def survey(self, request: Stage) -> SurveyResult:
        return SurveyResult(self._shard.config.node, await self._shard.store.survey(request))

    async def forget(self, keys: list[bytes]) -> ForgetResult:
        return await self._shard.forget(keys)

    async def take_pin(self, name: str, order: PinOrder) -> list[bool]:
        return await self._shard.take_pin(name, order)

    async def set_pin(self, name: str, pin: Pin | None) -> PinResult:
        return await self._shard.set_pin(name, pin)

    async def wait_for(self, marks: list[FeedMark], timeout_s: float) -> None:
        if self._shard.config.pool is not None:
            async with asyncio.timeout(timeout_s):
                await self._shard.pool.wait_for(marks)

    async def set_draining(self, draining: bool) -> FeedMark | None:
        return await self._shard.set_draining(draining)

    async def spread(self) -> SpreadCounts:
        return await self._shard.spread()

    async def begin_fetch(self, request: FetchRequest) -> FetchReply | None:
        return await self._shard.fetch_server.begin(request)

    async def finish_fetches(self, finished: list[int]) -> None:
        self._shard.fetch_server.finish(finished)

    async def adopt(self, origin: str, chunks: list[tuple[Chunk, int]], epochs: Epochs) -> list[bool]:
        return await self._shard.mover.adopt(origin, chunks, epochs)

    async def touch(self, used_at: dict[bytes, int]) -> None:
        for key, when in used_at.items():
            self._shard.store.disk.touch(key, when)
            self._shard.store.dram.touch(key, when)


if TYPE_CHECKING:
    _implements_api: type[ShardApi] = CacheShard
