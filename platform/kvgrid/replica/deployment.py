"""The replica as Serve sees it. vLLM is imported when one starts, so that building the application stays light."""

import asyncio
import logging
import os
import secrets
import time
from typing import TYPE_CHECKING, cast

import ray
from ray import serve
from ray.exceptions import RayError

from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.heap import settle_heap
from kvgrid.cluster.loop_budget import LoopBudget
from kvgrid.cluster.ray_compat import (
    RUNNING_REQUESTS_METRIC,
    keep_serve_log_open,
    keep_serve_port_local,
    report_load_after_changes,
)
from kvgrid.cluster.supervisor import ensure_supervisor
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid.engine.admission import Admission, current_admission
from kvgrid.engine.environment import cpu_threads, detach_resource_tracker, prepare_process
from kvgrid.engine.fair.turns import Turns
from kvgrid.engine.patches.samples import watch_samples
from kvgrid.engine.rank import current_rank
from kvgrid.messages import Call, TokenisedPrompt, settings_digest, share_of
from kvgrid.relay.server import Answer, RelayServer
from kvgrid.replica.api import Flushed, Identity, Marks, ReplicaApi, ReplicaMetadata
from kvgrid.replica.asgi_bridge import AsgiBridge
from kvgrid.replica.followers import Followers
from kvgrid.replica.metrics import ReplicaMetrics
from kvgrid.replica.ranks import Ranks
from kvgrid.replica.request_slots import RequestSlots
from kvgrid.replica.status import CachingReplicaStatus, ReplicaStatus
from kvgrid.replica.usage import KvgridMember
from kvgrid.replica.usage_meter import UsageMeter, current_meter, note_sample
from kvgrid.weights import fetch_model
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject
from kvgrid_cache.types.protocol import socket_address

_ENGINE_ID_BITS = 62
_ENGINE_PING_S = 5.0
_ENGINE_STALL_S = 300.0
"""vLLM notices a dead engine but not a hung one. The limit is long, as one step on a CPU can take minutes."""
logger = logging.getLogger("ray.serve")


def _thread_count(model: ModelSettings, on_gpu: bool) -> int | None:
    """None leaves the choice to vLLM."""
    if model.threads:
        return model.threads
    return None if on_gpu else cpu_threads(model.replicas * model.flags.topology.workers_per_node)


class Replica:
    """Runs one vLLM engine, and answers the requests that gateways relay to it. All of it runs on one event loop."""

    async def __init__(self, settings: Settings, generation: int, position: int, on_gpu: bool) -> None:  # type: ignore[misc]
        """Serve awaits the constructor. `position` is the model's index in `settings.models`."""
        model = settings.models[position]
        deployed = Deployed.here(settings, generation)
        self._id = serve.get_replica_context().replica_id.unique_id
        self._node = ray.get_runtime_context().get_node_id()
        self._model = model.names[0]
        self._settings_digest = settings_digest(model)
        self._on_gpu = on_gpu
        self._requests_served = 0

        host = ray.util.get_node_ip_address()
        threads = _thread_count(model, on_gpu)
        prepare_process(on_gpu, threads, host=host if model.flags.topology.nodes > 1 else None)
        detach_resource_tracker()
        keep_serve_port_local()
        keep_serve_log_open()
        report_load_after_changes()
        await asyncio.to_thread(fetch_model, model, weights=False)
        supervisor = await ensure_supervisor(deployed, may_start=not model.runtime_env)
        self._followers = Followers()
        await self._followers.start(deployed.index.app, model, on_gpu, threads)
        self._nodes = [self._node, *(follower.node for follower in self._followers.handles)]
        for node in self._nodes:
            await supervisor.within(None).wait_for_shards(node)  # if a shard has failed, every request misses

        from kvgrid.engine.added_routes import add_routes
        from kvgrid.engine.launcher import launch
        from kvgrid.engine.patches.long_prompts import refuse_long_texts_early
        from kvgrid.engine.patches.token_ids import accept_token_ids
        from kvgrid.engine.patches.validation import fail_fast_in_routes

        shard_address = socket_address(deployed.index.app, self._node)
        engine_id = secrets.randbits(_ENGINE_ID_BITS)
        try:
            self._engine = await launch(model, settings.cache, shard_address, engine_id, self._followers.handles)
        except (ValueError, OSError, RuntimeError, RayError) as error:
            raise SetupError(f"vLLM cannot start {model.model}: {self._followers.failure or error}") from error
        if self._engine.bypass:
            logger.warning("%s bypasses the cache: %s", self._model, self._engine.bypass)
        self._engine_heard_at = time.monotonic()

        self._metrics = ReplicaMetrics(deployed.index.app, self._model, self._id)
        self._ranks = Ranks(self._id, self._engine, self._nodes, settings.cache, deployed.index, self._metrics.waited)
        self._background = Background()
        self._background.spawn(self._ping_engine())

        accept_token_ids(self._engine.app.state)
        watch_samples(self._engine.llm.output_processor, note_sample)
        add_routes(self._engine.app)
        fail_fast_in_routes(self._engine.app)
        refuse_long_texts_early(self._engine.llm.renderer)
        settle_heap()
        self._loop_budget = LoopBudget()
        self._turns = Turns()
        self._slots = RequestSlots()
        self._server = RelayServer(self._slots.guard(self._answer))
        self._endpoint = await self._server.start(host)

    # Serve calls these.

    async def reconfigure(self, limits: JsonObject) -> None:
        """`limits` is the deployment's `user_config`. Serve calls it after the constructor, and at each change."""
        self._slots.configure(limits["max_ongoing_requests"])

    def record_replica_metadata(self) -> ReplicaMetadata:
        served_adapters = self._engine.app.state.openai_serving_models.lora_requests
        adapters: dict[str, str | None] = dict.fromkeys(served_adapters)
        for name, adapter in self._engine.llm.adapters.items():
            adapters[name] = adapter.digest
        return ReplicaMetadata(
            geometry=self._engine.geometry,
            routing_geometry=self._engine.routing.geometry if self._engine.routing else None,
            adapters=adapters,
            endpoint=self._endpoint,
            settings_digest=self._settings_digest,
            rank_nodes=[rank.node for rank in self._ranks.all if rank.number is not None],
        )

    async def record_autoscaling_stats(self) -> dict[str, int]:
        """Requests do not pass through Serve, so the replica tells Serve's autoscaler how many are running."""
        return {RUNNING_REQUESTS_METRIC: self._server.running}

    async def check_health(self) -> None:
        if self._followers.failure:
            raise RuntimeError(self._followers.failure)
        await self._engine.llm.check_health()
        if time.monotonic() - self._engine_heard_at > _ENGINE_STALL_S:
            raise RuntimeError(f"the engine has not answered for {_ENGINE_STALL_S:g} s")

    async def __del__(self) -> None:
        """Serve awaits it when the replica stops, also if the constructor failed part of the way."""
        if hasattr(self, "_endpoint"):
            await self._server.drain()  # Serve bounds this wait by graceful_shutdown_timeout_s
        if hasattr(self, "_followers"):
            self._followers.stop_watching()
        if hasattr(self, "_ranks"):
            await self._background.close()
            await self._ranks.close()
            await self._engine.resources.aclose()

    # Gateways call these. `ReplicaApi` describes them.

    async def ping(self, prefer: object = None) -> None:
        await self.check_health()

    async def identify(self, call: Call, prefer: object = None) -> Identity:
        return Identity(self._id, self.record_replica_metadata())

    async def status(self, prefer: object = None) -> ReplicaStatus:
        prefill_cost = next(filter(None, (rank.engine.prefill_meter.cost for rank in self._ranks.all)), None)
        status: ReplicaStatus = {
            "id": self._id,
            "node": self._node,
            "nodes": self._nodes,
            "ranks": len(self._ranks.all),
            "address": ray.util.get_node_ip_address(),
            "model": self._model,
            "pid": os.getpid(),
            "on_gpu": self._on_gpu,
            "hbm_bytes": self._engine.hbm_bytes,
            "problems": self._ranks.problems(),
            "bypass": self._engine.bypass,
            "requests_served": self._requests_served,
            "requests_running": self._engine.llm.get_num_unfinished_requests(),
            "prefill_tokens_per_s": 1 / prefill_cost.seconds_per_token if prefill_cost else None,
            **self._metrics.status(),
        }
        geometry = self._engine.geometry
        if geometry is None:
            return status
        caching_status: CachingReplicaStatus = {
            **status,
            "namespace": geometry.namespace.hex(),
            "chunk_tokens": geometry.chunk_tokens,
            "chunk_bytes": geometry.chunk_bytes,
            "hbm_chunks": sum(len(rank.cache.hbm) for rank in self._ranks.all),
            **await self._ranks.status(),
        }
        return caching_status

    async def flush(self, prefer: object = None) -> Flushed:
        dropped = 0
        if self._engine.geometry is not None:
            await self._ranks.flush()
            engine_status = await self._ranks.status()
            dropped = engine_status["dropped_stores"]
        return Flushed(dropped, await self._ranks.sync())

    async def clear_hbm(self, prefer: object = None) -> Marks:
        await self._ranks.clear_hbm()
        return await self._ranks.sync()

    async def evict(self, block_hashes: list[bytes], prefer: object = None) -> Marks:
        if self._engine.geometry is not None:
            await self._ranks.evict(block_hashes)
        return await self._ranks.sync()

    async def _answer(self, call: Call, answer: Answer) -> None:
        """Answers one request as vLLM would. The relay's server runs it as a task of its own."""
        await self._turns.wait(share_of(call).tenant)
        await self._loop_budget.wait()
        rank = self._ranks.choose(call)
        current_rank.set(rank.number)
        admission = Admission(rank.cache, call, self._engine.bypass, answer.first_token)
        current_admission.set(admission)
        meter = UsageMeter(admission, rank.engine.prefill_meter)
        current_meter.set(meter)
        answer.read_usage = meter.usage

        def report() -> KvgridMember:
            member = cast(KvgridMember, {"replica": self._id, "node": rank.node, **meter.report()})
            if rank.number is not None:
                member["rank"] = rank.number
            return member

        try:
            if call.tokenised is not None:
                self._use_keys(call.tokenised, admission)
            bridge = AsgiBridge(call, answer, report, engine_failed=lambda: self._engine.llm.errored)
            bridge.on_beam_usage = meter.take_beam_usage
            await bridge.run(self._engine.app)
        finally:
            if admission.prompts or meter.samples:
                self._requests_served += 1
            admission.close()
            await self._engine.llm.dismiss(admission.prompts)
            for counts in meter.token_counts():
                self._metrics.count(counts, rank.engine.prefill_meter.cost)

    def _use_keys(self, tokenised: TokenisedPrompt, admission: Admission) -> None:
        """In a rolling update the gateway may have derived them for another replica. They are then of no use."""
        geometry = self._engine.geometry
        routing = self._engine.routing
        if geometry and tokenised.namespace == geometry.namespace:
            admission.prefetch(tokenised.keys, tokenised.tokens, may_split=tokenised.adapter is None)
        elif routing and tokenised.namespace == routing.geometry.namespace:
            admission.publish_when_prefilled(tokenised.keys)

    async def _ping_engine(self) -> None:
        while True:
            await self._engine.llm.is_sleeping()  # any call that the engine's own loop must answer will do
            self._engine_heard_at = time.monotonic()
            await asyncio.sleep(_ENGINE_PING_S)


if TYPE_CHECKING:
    _implements_api: type[ReplicaApi] = Replica
