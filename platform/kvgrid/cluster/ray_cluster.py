"""All that the supervisor asks of Ray, in one class that tests replace with a fake."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypedDict

import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvgrid.cluster.autoscaler import Autoscaler, ManagedNode
from kvgrid.cluster.ray_compat import serve_controller_exists
from kvgrid_cache.named_actor import NAMESPACE, Remote, shard_name
from kvgrid_cache.shard.actor import CacheShard
from kvgrid_cache.shard.api import ShardApi, shard_actor


class RayNode(TypedDict):
    """The members that kvgrid reads of an entry of `ray.nodes()`."""

    NodeID: str
    Alive: bool
    Labels: dict[str, str]
    Resources: dict[str, float]
    NodeManagerHostname: str
    NodeManagerAddress: str


class RayCluster:
    """The cluster's nodes and one application's shard actors. Ray's calls that block run on other threads."""

    def __init__(self, app: str) -> None:
        self._app = app
        self._autoscaler = Autoscaler()

    async def alive_nodes(self) -> list[RayNode]:
        return [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]

    async def managed_nodes(self) -> dict[str, ManagedNode]:
        """The nodes that Ray's autoscaler has started. There are none if the cluster has no autoscaler."""
        return await asyncio.to_thread(self._autoscaler.managed_nodes)

    async def application_exists(self) -> bool:
        """True also while Serve's controller is restarting, and cannot say."""
        return await asyncio.to_thread(self._ask_serve_for_application)

    def shard(self, node: str) -> Remote[ShardApi]:
        return shard_actor(self._app, node)

    def shard_creator(self, node: str) -> Callable[[], Awaitable[object]]:
        """Returns a function that creates the node's shard actor, unless an actor of that name exists."""
        actor_class = ray.remote(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            name=shard_name(self._app, node),
            namespace=NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
        )(CacheShard)
        return lambda: asyncio.to_thread(actor_class.remote)

    async def kill_shard(self, node: str) -> None:
        with suppress(ValueError):  # there is no such actor
            ray.kill(await asyncio.to_thread(ray.get_actor, shard_name(self._app, node), NAMESPACE))

    async def nodes_with_shards(self) -> set[str]:
        """The nodes that have a shard actor, also if an earlier supervisor created it."""
        actors = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        prefix = shard_name(self._app, "")
        return {actor["name"].removeprefix(prefix) for actor in actors if actor["name"].startswith(prefix)}

    def kill_supervisor(self) -> None:
        """Ends the calling actor, so that Ray does not restart it."""
        ray.kill(ray.get_runtime_context().current_actor)

    def _ask_serve_for_application(self) -> bool:
        try:
            return self._app in serve.status().applications
        except Exception:  # the controller is restarting, or was shut down
            return serve_controller_exists()
