"""Keeps one node's shard running. The supervisor has one keeper for each node."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.epoch_log import EpochLog
from kvgrid.cluster.order_log import OrderLog
from kvgrid.cluster.ray_cluster import RayCluster, RayNode
from kvgrid.cluster.shard_settings import shard_config, tenant_quotas
from kvgrid.cluster.shard_state import STARTING, Phase, ShardState
from kvgrid_cache.shard.node import SizingHints
from kvgrid_cache.types.errors import SetupError

_CHECK_INTERVAL_S = 1.0
_RETRY_SETUP_S = 10.0
_START_TRIES = 5
"""The first tries may fail unreported, because the actor's name may still belong to a shard that is just leaving."""
_STOP_TIMEOUT_S = 15.0
logger = logging.getLogger("kvgrid.cluster.supervisor")


async def stop_shard(cluster: RayCluster, node: str) -> None:
    """Lets a shard save what it can, and then kills it. Does nothing if the node has no shard."""
    with suppress(ConnectionError):
        await cluster.shard(node).within(_STOP_TIMEOUT_S).stop()
    await cluster.kill_shard(node)


class ShardKeeper:
    """Starts a node's shard, starts it again when it dies, and tells it of clears, pins and drains."""

    def __init__(
        self,
        cluster: RayCluster,
        epochs: EpochLog,
        orders: OrderLog,
        deployed: Callable[[], Deployed],
        code_version: str,
        node: RayNode,
        shards_on_machine: int,
        state: ShardState,
        on_checked: Callable[[], None],
    ) -> None:
        """The keeper updates `state` after each check, and then calls `on_checked`, on the supervisor's event loop."""
        self._cluster = cluster
        self._epochs = epochs
        self._orders = orders
        self._deployed = deployed
        self._code_version = code_version
        self._node = node
        self._node_id = node["NodeID"]
        self._shards_on_machine = shards_on_machine
        self._state = state
        self._on_checked = on_checked
        self._shard = cluster.shard(self._node_id)
        self._create_actor = cluster.shard_creator(self._node_id)
        self._tries_left = _START_TRIES

    async def run(self) -> None:
        """Runs until it is cancelled, which leaves the shard running."""
        while True:
            if self._state.phase is Phase.RELEASED:
                await self._stay_away()
            misconfigured = False
            try:
                if not (await self._ensure_shard() and await self._check_in()):
                    await stop_shard(self._cluster, self._node_id)
                    continue
                self._state.problem = None
            except Exception as error:
                misconfigured = isinstance(error, SetupError)
                self._note_failure(str(error), misconfigured)
            self._on_checked()
            if misconfigured:
                await stop_shard(self._cluster, self._node_id)  # so that Ray's dashboard does not show it alive
                await asyncio.sleep(_RETRY_SETUP_S)
            else:
                await asyncio.sleep(_CHECK_INTERVAL_S)

    async def _stay_away(self) -> None:
        """Leaves the node without a shard until it is needed again."""
        await stop_shard(self._cluster, self._node_id)
        while self._state.phase is Phase.RELEASED:
            await asyncio.sleep(_CHECK_INTERVAL_S)
        self._state.problem = STARTING
        self._shard = self._cluster.shard(self._node_id)  # the old one holds the handle of the dead actor
        self._tries_left = _START_TRIES

    async def _ensure_shard(self) -> bool:
        """Returns False if the shard runs with other settings or other code, and must be replaced."""
        deployed = self._deployed()
        config = shard_config(deployed, self._node)
        was_down = self._state.problem is not None
        if was_down:
            await self._create_actor()
            if not await self._note_arena_size():
                return False
            epochs = await self._epochs.merge({})
        else:
            epochs = await self._epochs.known()
        shard_epochs = await self._shard.within(None).ensure(
            config,
            deployed.index,
            self._code_version,
            epochs,
            tenant_quotas(deployed.settings),
            SizingHints(self._shards_on_machine, self._state.last_arena_bytes),
        )
        if shard_epochs is None:
            return False
        if was_down:
            await self._note_arena_size()
        if shard_epochs != epochs:
            await self._epochs.merge(shard_epochs)
        return True

    async def _check_in(self) -> bool:
        """Tells the shard whether to drain, and exchanges orders with it. False if its release knows neither."""
        shard = self._shard.within(None)
        try:
            report = await shard.check_in(self._state.phase is not Phase.STAYS, self._state.may_leave)
        except AttributeError:
            return False
        self._state.report = report
        await self._orders.reconcile(shard, report.orders_digest)
        return True

    async def _note_arena_size(self) -> bool:
        """Remembers the size of a running shard's arena. Returns False if the shard's release cannot tell it."""
        try:
            # The actor is looked up anew, because `_shard` may still hold the handle of one that has died.
            arena_bytes = await self._cluster.shard(self._node_id).within(None).arena_bytes()
        except AttributeError:  # such a shard could not read this release's config either
            return False
        if arena_bytes:
            self._state.last_arena_bytes = arena_bytes
        return True

    def _note_failure(self, problem: str, misconfigured: bool) -> None:
        if problem != self._state.problem:
            logger.warning("The shard of node %s is down: %s", self._node_id, problem)
        self._tries_left -= 1
        may_yet_start = self._state.problem == STARTING and self._tries_left and not misconfigured
        if not may_yet_start:
            self._state.problem = problem
