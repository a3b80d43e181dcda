"""Keeps one shard on every node for as long as the application exists, or until the node is idle and may go.

The supervisor is a detached actor and not a Serve deployment, so that shards and their DRAM outlive a redeploy.
"""

import asyncio
import itertools
import logging
import os
from contextlib import suppress
from importlib.metadata import version
from typing import TYPE_CHECKING

import ray
from ray.exceptions import RayError

from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.epoch_log import EpochLog
from kvgrid.cluster.order_log import OrderLog, PlacedPin
from kvgrid.cluster.overview import Overview
from kvgrid.cluster.ray_cluster import RayCluster
from kvgrid.cluster.ray_compat import head_node_resources
from kvgrid.cluster.scale_down import ScaleDown
from kvgrid.cluster.shard_keeper import ShardKeeper, stop_shard
from kvgrid.cluster.shard_settings import shards_on_machine
from kvgrid.cluster.shard_state import STARTING, Phase, ShardState
from kvgrid.cluster.supervisor_api import ShardProblems, SupervisorApi
from kvgrid.responses.memory_records import MemoryRecords
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.named_actor import NAMESPACE, NamedActor, Remote, supervisor_name
from kvgrid_cache.shard.orders import PinOrder
from kvgrid_cache.tasks import Background, Signal
from kvgrid_cache.types.epochs import Epochs

_ROUND_S = 1.0
_ROUNDS_PER_SERVE_STATUS = 10
"""Each status costs Serve's controller tens of milliseconds of CPU."""
_ROUNDS_PER_SCALE_DOWN = 5
_START_TRIES = 5
_CONFIGURE_TIMEOUT_S = 120
logger = logging.getLogger(__name__)


async def ensure_supervisor(deployed: Deployed, may_start: bool = True) -> Remote[SupervisorApi]:
    """Starts the application's supervisor if there is none, and tells it this deployment's settings.

    The supervisor and its shards inherit the `runtime_env` of whoever starts it. So a replica that has one of its own
    passes `may_start=False`, and waits for a gateway to do that. Raises ConnectionError if Ray's head is away.
    """
    name = supervisor_name(deployed.index.app)
    actor_class = ray.remote(
        num_cpus=0,
        resources=head_node_resources(),
        scheduling_strategy="DEFAULT",  # and not the placement group of a replica that spans nodes
        name=name,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        max_restarts=-1,
    )(ShardSupervisor)
    supervisor = NamedActor(name, SupervisorApi)
    while not may_start:
        with suppress(ConnectionError):
            await supervisor.within(_CONFIGURE_TIMEOUT_S).configure(deployed)
            return supervisor
        await asyncio.sleep(_ROUND_S)
    for tries_left in reversed(range(_START_TRIES)):
        try:
            await asyncio.to_thread(actor_class.remote, deployed.index.app)
        except RayError as error:
            raise ConnectionError(f"Ray's head did not start {name}: {error}") from error
        try:
            await supervisor.within(_CONFIGURE_TIMEOUT_S).configure(deployed)
            break
        except ConnectionError:  # it was just leaving: for newer code, or with a deleted application of this name
            if not tries_left:
                raise
        await asyncio.sleep(_ROUND_S)
    return supervisor


class ShardSupervisor:
    """Follows the cluster's nodes, and gives each a `ShardKeeper`. `SupervisorApi` describes its methods.

    Keep this class in this module, and keep the name of every method, also of the private ones. Ray pickles a reference
    to each when it creates the actor, and looks them up in the installed code when it restarts the actor in an upgrade.
    """

    def __init__(self, app: str, cluster: RayCluster | None = None) -> None:
        self._cluster = cluster or RayCluster(app)
        self._code_version = version("kvgrid")
        self._deployed: Deployed | None = None
        self._embedded_feed = EmbeddedFeed()
        """The whole index, if the application has no Redis."""
        self._epochs = EpochLog(self._embedded_feed)
        self._responses = MemoryRecords()
        """The stored responses, if the application has no Redis."""
        self._orders = OrderLog()
        self._states: dict[str, ShardState] = {}
        self._has_listed_nodes = False
        self._scale_down = ScaleDown(app, self._states)
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._changed = Signal()
        self._matching_nodes = asyncio.Lock()
        self._background = Background()
        self._background.spawn(self._watch())
        self._background.spawn(self._watch_idle_nodes())
        self._background.spawn(self._epochs.keep_indexed())

    async def configure(self, deployed: Deployed) -> Epochs:
        if self._deployed is None or deployed.generation > self._deployed.generation:
            if version("kvgrid") != self._code_version:
                os._exit(0)  # Ray restarts the actor, from the code that is installed by then
            before = self._deployed
            self._deployed = deployed
            same_cache = before and (before.index, before.settings.cache) == (deployed.index, deployed.settings.cache)
            if not same_cache:
                self._epochs.index = deployed.index.open() if deployed.index.redis_url else self._embedded_feed
            for node, state in self._states.items():  # the other keepers read the new quotas as they go
                has_failed = state.problem not in (None, STARTING)
                if node in self._keepers and (has_failed or not same_cache):
                    self._keepers.pop(node).cancel()
            async with self._matching_nodes:
                await self._match_nodes(deployed)
        return await self._epochs.known()

    async def wait_for_shards(self, node: str | None = None) -> ShardProblems:
        async with self._matching_nodes:
            pass  # a `configure` that is under way has then listed the nodes
        while True:
            if node is not None:
                self._scale_down.keep(node)
            problems = {name: problem for name, problem in self._problems().items() if node in (None, name)}
            if None in problems.values() or STARTING not in problems.values():
                return problems
            await self._changed.wait()

    async def shards(self) -> ShardProblems:
        if not self._has_listed_nodes:  # or a purge would seem to have reached every shard, and have reached none
            raise ConnectionError("it has just restarted")
        return self._problems()

    def _problems(self) -> ShardProblems:
        return {node: state.problem for node, state in self._states.items() if state.phase is not Phase.RELEASED}

    async def overview(self) -> Overview:
        return Overview(nodes=self._scale_down.notes(), pin_details=self._orders.pin_details())

    async def place_pin(self, name: str, order: PinOrder) -> PlacedPin:
        return await self._orders.place_pin(name, order)

    async def place_drain(self, node: str, draining: bool) -> None:
        report = self._states[node].report if node in self._states else None
        self._orders.place_drain(report.shard if report else node, draining)
        if not draining:
            self._scale_down.keep(node)

    async def begin_clear(self, scopes: list[str]) -> Epochs:
        return await self._epochs.begin_clear(scopes)

    async def feed(self, method: str, *arguments: object) -> object:
        return await getattr(self._embedded_feed, method)(*arguments)

    async def responses(self, method: str, *arguments: object) -> object:
        return await getattr(self._responses, method)(*arguments)

    async def _watch(self) -> None:
        for round_number in itertools.count(1):
            await asyncio.sleep(_ROUND_S)
            try:
                self._orders.forget_old()
                asks_serve = round_number % _ROUNDS_PER_SERVE_STATUS == 0
                if asks_serve and not await self._cluster.application_exists():
                    await self._end()
                async with self._matching_nodes:
                    if self._deployed is not None:
                        await self._match_nodes(self._deployed)
            except Exception:
                logger.exception("Could not check the cluster, and will try again")

    async def _watch_idle_nodes(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_S * _ROUNDS_PER_SCALE_DOWN)
            if self._deployed is None or not self._deployed.index.redis_url:  # without Redis there is only one shard
                continue
            try:
                nodes = {node["NodeID"]: node for node in await self._cluster.alive_nodes()}
                managed = await self._cluster.managed_nodes() if len(nodes) > 1 else {}
                self._scale_down.update(self._deployed.settings.cache, nodes, managed)
            except Exception:
                logger.exception("Could not look for idle nodes, and will try again")

    async def _match_nodes(self, deployed: Deployed) -> None:
        """Retires the shards of nodes that have gone or no longer match the selector, and keeps one on each other."""
        selector = deployed.settings.cache.node_selector
        alive = await self._cluster.alive_nodes()
        nodes = {node["NodeID"]: node for node in alive if selector.items() <= node["Labels"].items()}
        for node_id in self._states.keys() - nodes.keys():
            del self._states[node_id]
            self._background.spawn(self._retire(node_id))
        for node_id in nodes.keys() - self._keepers.keys():
            state = self._states.setdefault(node_id, ShardState())
            if deployed.index.redis_url is None and len(nodes) > 1:
                state.problem = (
                    f"The cache would span {len(nodes)} nodes, which needs Redis. "
                    "Set redis_url (--redis-url), or choose one node with cache.node_selector."
                )
                continue
            state.problem = STARTING
            keeper = ShardKeeper(
                cluster=self._cluster,
                epochs=self._epochs,
                orders=self._orders,
                deployed=lambda: self._deployed or deployed,
                code_version=self._code_version,
                node=nodes[node_id],
                shards_on_machine=shards_on_machine(nodes[node_id], nodes.values()),
                state=state,
                on_checked=self._changed.fire,
            )
            self._keepers[node_id] = self._background.spawn(keeper.run())
        self._has_listed_nodes = True
        self._changed.fire()

    async def _retire(self, node: str) -> None:
        keeper = self._keepers.pop(node, None)
        if keeper is not None:
            keeper.cancel()
        await stop_shard(self._cluster, node)

    async def _end(self) -> None:
        """The application has been deleted, so its shards and its supervisor go too."""
        nodes = await self._cluster.nodes_with_shards() | self._keepers.keys()
        await asyncio.gather(*(self._retire(node) for node in nodes))
        self._cluster.kill_supervisor()


if TYPE_CHECKING:
    _implements_api: type[SupervisorApi] = ShardSupervisor
