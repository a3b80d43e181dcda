"""Keeps one shard on every node for as long as the application exists.

It is a detached actor and not a Serve deployment, so that shards and their DRAM outlive a redeploy.
"""

import asyncio
import itertools
import logging
import os
import time
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvgrid.cluster.deployed import Deployed, shard_config, shards_on_machine, tenant_quotas
from kvgrid.cluster.ray_compat import head_node_resources, serve_controller_exists
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.feed import Feed
from kvgrid_cache.named_actor import NAMESPACE, NamedActor, shard_name, supervisor_name
from kvgrid_cache.shard.actor import CacheShard
from kvgrid_cache.shard.node import SizingHints
from kvgrid_cache.tasks import Background, Signal
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.errors import SetupError

_ROUND_S = 1.0
_ROUNDS_PER_SERVE_STATUS = 10
"""It takes Serve tens of milliseconds of CPU."""
_STOP_TIMEOUT_S = 15.0
_START_TRIES = 5
_RETRY_SETUP_S = 10.0
_STARTING = "starting"
logger = logging.getLogger(__name__)


async def ensure_supervisor(deployed: Deployed) -> NamedActor:
    """Starts the application's supervisor if there is none, and tells it this deployment's settings."""
    name = supervisor_name(deployed.index.app)
    options = {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True, "max_restarts": -1}
    actor = ray.remote(num_cpus=0, resources=head_node_resources(), **options)(ShardSupervisor)
    supervisor = NamedActor(name)
    for tries_left in reversed(range(_START_TRIES)):
        await asyncio.to_thread(actor.remote, deployed.index.app)
        try:
            await supervisor.call("configure", deployed, timeout_s=120)
            break
        except ConnectionError:  # it was just leaving: for newer code, or with a deleted application of this name
            if not tries_left:
                raise
        await asyncio.sleep(_ROUND_S)
    return supervisor


def _application_exists(app: str) -> bool:
    try:
        status = serve.status().applications.get(app)
    except Exception:  # the controller is restarting, or was shut down
        return serve_controller_exists()
    return status is not None


class ShardSupervisor:
    def __init__(self, app: str) -> None:
        self._app = app
        self._code_version = version("kvgrid")
        self._deployed: Deployed | None = None
        self._embedded = EmbeddedFeed()
        self._feed: Feed = self._embedded
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._states: dict[str, str | None] = {}
        """Per node: what is wrong with its shard, or None."""
        self._arena_bytes: dict[str, int] = {}
        """Per node: the size of the last arena that its shard had."""
        self._changed = Signal()
        self._round = asyncio.Lock()
        self._background = Background()
        self._background.spawn(self._watch())

    async def configure(self, deployed: Deployed) -> Epochs:
        """The newest deployment wins. Returns the clears so far."""
        if self._deployed is None or deployed.generation > self._deployed.generation:
            if version("kvgrid") != self._code_version:
                os._exit(0)  # Ray restarts the actor, from the code that is now installed
            self._deployed = deployed
            self._feed = deployed.index.open() if deployed.index.redis_url else self._embedded
            async with self._round:
                for node in list(self._keepers):
                    self._keepers.pop(node).cancel()
                await self._match_nodes(deployed)
        return await self._embedded.merge_epochs({})

    async def wait_for_shards(self, node: str | None = None) -> dict[str, str | None]:
        """Waits until `node`'s shard, or else any shard, runs or all have failed. Returns each node's problem."""
        async with self._round:
            pass
        while True:
            states = {name: state for name, state in self._states.items() if node in (None, name)}
            if None in states.values() or _STARTING not in states.values():
                return states
            await self._changed.wait()

    async def shards(self) -> dict[str, str | None]:
        return self._states

    async def begin_clear(self, scopes: list[str]) -> Epochs:
        """Opens a new epoch for `scopes`. Shards that are away apply it when they return."""
        epoch = max(time.time_ns() // 1000, max((await self._merge_epochs({})).values(), default=0) + 1)
        return await self._merge_epochs(dict.fromkeys(scopes, epoch))

    async def feed(self, method: str, *arguments: object) -> Any:
        return await getattr(self._embedded, method)(*arguments)

    async def _merge_epochs(self, epochs: Epochs) -> Epochs:
        known = await self._embedded.merge_epochs(epochs)
        with suppress(ConnectionError):
            known = await self._embedded.merge_epochs(await self._feed.merge_epochs(known))
        return known

    async def _watch(self) -> None:
        for round_ in itertools.count(1):
            await asyncio.sleep(_ROUND_S)
            try:
                if not round_ % _ROUNDS_PER_SERVE_STATUS and not await asyncio.to_thread(
                    _application_exists, self._app
                ):
                    await self._end()
                async with self._round:
                    if self._deployed is not None:
                        await self._match_nodes(self._deployed)
            except Exception:
                logger.exception("Could not check the cluster, and will try again")

    async def _match_nodes(self, deployed: Deployed) -> None:
        selector = deployed.settings.cache.node_selector
        alive = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
        nodes = {node["NodeID"]: node for node in alive if selector.items() <= node["Labels"].items()}
        for node in self._states.keys() - nodes.keys():
            del self._states[node]
            self._arena_bytes.pop(node, None)
            self._background.spawn(self._retire(node))
        for node in nodes.keys() - self._keepers.keys():
            if deployed.index.redis_url is None and len(nodes) > 1:
                self._states[node] = (
                    f"The cache would span {len(nodes)} nodes, which needs Redis. "
                    "Set redis_url (--redis-url), or choose one node with cache.node_selector."
                )
            else:
                self._states[node] = _STARTING
                sharers = shards_on_machine(nodes[node], nodes.values())
                self._keepers[node] = self._background.spawn(self._keep(deployed, node, nodes[node], sharers))
        self._changed.fire()

    async def _keep(self, deployed: Deployed, node: str, ray_node: dict[str, Any], sharers: int) -> None:
        """Starts a node's shard, starts it again when it dies, and keeps it abreast of clears."""
        shard = NamedActor(shard_name(self._app, node))
        placement = NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"name": shard.name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
        actor = ray.remote(num_cpus=0, scheduling_strategy=placement, **options)(CacheShard)
        tries_left = _START_TRIES
        while True:
            problem, misconfigured = self._states.get(node), False
            try:
                config = shard_config(deployed, ray_node)
                if problem is not None:
                    await asyncio.to_thread(actor.remote)
                    if not await self._note_arena(node):
                        await self._stop(node)
                        continue
                epochs = await (self._merge_epochs({}) if problem else self._embedded.merge_epochs({}))
                order = config, deployed.index, self._code_version, epochs, tenant_quotas(deployed.settings)
                hints = SizingHints(sharers, self._arena_bytes.get(node, 0))
                theirs = await shard.call("ensure", *order, hints, timeout_s=None)
                if theirs is None:
                    await self._stop(node)
                    continue
                if problem is not None:
                    await self._note_arena(node)
                if theirs != epochs:
                    await self._merge_epochs(theirs)
                problem = None
            except Exception as error:
                if str(error) != problem:
                    logger.warning("The shard of node %s is down: %s", node, error)
                misconfigured = isinstance(error, SetupError)
                tries_left -= 1  # the name may still belong to a shard that is just leaving
                if problem != _STARTING or misconfigured or not tries_left:
                    problem = str(error)
            self._states[node] = problem
            self._changed.fire()
            if misconfigured:
                await self._stop(node)  # so that Ray's dashboard does not show it alive
            await asyncio.sleep(_RETRY_SETUP_S if misconfigured else _ROUND_S)

    async def _note_arena(self, node: str) -> bool:
        """Remembers the size of a running shard's arena. False if the shard is of a release that cannot tell."""
        try:
            arena_bytes = await NamedActor(shard_name(self._app, node)).call("arena_bytes", timeout_s=None)
        except AttributeError:  # such a shard could not read this release's config either
            return False
        if arena_bytes:
            self._arena_bytes[node] = arena_bytes
        return True

    async def _retire(self, node: str) -> None:
        if keeper := self._keepers.pop(node, None):
            keeper.cancel()
        await self._stop(node)

    async def _stop(self, node: str) -> None:
        name = shard_name(self._app, node)
        with suppress(ConnectionError):
            await NamedActor(name).call("stop", timeout_s=_STOP_TIMEOUT_S)
        with suppress(ValueError):
            ray.kill(await asyncio.to_thread(ray.get_actor, name, NAMESPACE))

    async def _end(self) -> None:
        named = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        prefix = shard_name(self._app, "")
        nodes = {actor["name"].removeprefix(prefix) for actor in named if actor["name"].startswith(prefix)}
        await asyncio.gather(*(self._retire(node) for node in nodes | self._keepers.keys()))
        ray.kill(ray.get_runtime_context().current_actor)
