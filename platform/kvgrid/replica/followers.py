"""A replica's actors on the other nodes of its placement group. They end with the replica, and it ends with them."""

import asyncio
import multiprocessing
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.environment import detach_resource_tracker, prepare_process
from kvgrid.engine.follower import NodeOrder
from kvgrid.engine.headless import HeadlessProcess
from kvgrid.weights import UnknownWeights, fetch_model
from kvgrid_cache.client.bridge import ShardBridge
from kvgrid_cache.types.handshake import Endpoint
from kvgrid_cache.types.protocol import socket_address

_KILL_EVERY_S = 1.0


class _Place(NamedTuple):
    """Where a follower runs."""

    node: str
    shard_socket: str
    bridge: Endpoint


class EngineFollower:
    """The actor that runs one node's part of an engine, and the bridge to that node's shard."""

    async def prepare(self, app: str, model: ModelSettings, on_gpu: bool, threads: int | None) -> _Place:
        host = ray.util.get_node_ip_address()
        node = ray.get_runtime_context().get_node_id()
        prepare_process(on_gpu, threads, host=host)
        detach_resource_tracker()
        await asyncio.to_thread(fetch_model, model, weights=False)
        self._process = HeadlessProcess(model)
        shard_socket = socket_address(app, node)
        self._bridge = ShardBridge(shard_socket)
        return _Place(node, shard_socket, await self._bridge.start(host))

    async def start(self, order: NodeOrder) -> None:
        await self._process.start(order)

    async def model_digest(self, memo_directory: Path | None) -> str | UnknownWeights:
        return await self._process.model_digest(memo_directory)

    async def ended(self) -> str:
        return await self._process.ended()


@dataclass(frozen=True)
class FollowerHandle:
    """An `EngineFollower` as a `Follower`."""

    actor: Any
    node: str
    shard_socket: str
    bridge: Endpoint

    async def start(self, order: NodeOrder) -> None:
        await self.actor.start.remote(order)

    async def model_digest(self, memo_directory: Path | None) -> str | UnknownWeights:
        digest: str | UnknownWeights = await self.actor.model_digest.remote(memo_directory)
        return digest


class Followers:
    """Starts the followers, and stops the replica's own engine processes when one of them ends.

    vLLM would wait for a lost node for as long as its collectives' timeout, which is many minutes.
    """

    def __init__(self) -> None:
        self.handles: list[FollowerHandle] = []
        """For the nodes from 1 on."""
        self.failure: str | None = None
        self._closed = False

    async def start(self, app: str, model: ModelSettings, on_gpu: bool, threads: int | None) -> None:
        topology = model.flags.topology
        actors = []
        for bundle in range(1, topology.nodes):
            strategy = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), bundle)
            gpus = topology.workers_per_node if on_gpu else 0
            actors.append(ray.remote(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy)(EngineFollower).remote())
        places = await asyncio.gather(*(actor.prepare.remote(app, model, on_gpu, threads) for actor in actors))
        self.handles = [FollowerHandle(actor, *place) for actor, place in zip(actors, places, strict=True)]
        for handle in self.handles:
            ended = handle.actor.ended.remote().future()
            # A thread, because vLLM blocks the event loop while it starts.
            threading.Thread(target=self._watch, args=(handle.bridge.host, ended), daemon=True).start()

    def stop_watching(self) -> None:
        """Call it before the engine is shut down. Serve removes the placement group, and so ends the followers."""
        self._closed = True

    def _watch(self, host: str, ended: Future[str]) -> None:
        reason = "its actor or its node has gone" if ended.exception() else ended.result()
        self.failure = self.failure or f"the engine's part on {host} failed: {reason}"
        while not self._closed:  # vLLM may not have started its processes yet
            for process in multiprocessing.active_children():
                process.kill()
            time.sleep(_KILL_EVERY_S)
