"""The replica as Serve sees it. vLLM is imported when one starts, so that building the application stays light."""

import asyncio
import logging
import os
import secrets
import time
from contextlib import suppress
from typing import Any

import ray
from ray import serve

from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.ray_compat import RUNNING_REQUESTS_METRIC, keep_serve_port_local
from kvgrid.cluster.supervisor import ensure_supervisor
from kvgrid.config.settings import Settings
from kvgrid.engine.admission import Admission, current_admission
from kvgrid.engine.cache_client import CacheClient
from kvgrid.engine.environment import cpu_threads, detach_resource_tracker, prepare_process
from kvgrid.messages import Call, settings_digest
from kvgrid.relay.server import Answer, RelayServer
from kvgrid.replica.asgi_bridge import AsgiBridge
from kvgrid.replica.metrics import ReplicaMetrics
from kvgrid.weights import fetch_model
from kvgrid_cache.client.link import ShardLink
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.protocol import socket_address

_RESET_TRIES = 50
_ENGINE_PING_S, _ENGINE_STALL_S = 5.0, 300.0
"""vLLM notices a dead engine but not a hung one. One step of a long prompt on a CPU can take minutes."""
logger = logging.getLogger("ray.serve")


class Replica:
    async def __init__(self, settings: Settings, generation: int, position: int, on_gpu: bool) -> None:  # type: ignore[misc]
        model, deployed = settings.models[position], Deployed.here(settings, generation)
        self._id = serve.get_replica_context().replica_id.unique_id
        self._node = ray.get_runtime_context().get_node_id()
        self._model, self._settings_digest = model.names[0], settings_digest(model)
        self._on_gpu = on_gpu
        self._served = 0
        prepare_process(on_gpu, model.threads or (None if on_gpu else cpu_threads(model.replicas * model.flags.gpus)))
        detach_resource_tracker()
        keep_serve_port_local()
        await asyncio.to_thread(fetch_model, model, weights=False)
        supervisor = await ensure_supervisor(deployed)
        await supervisor.call("wait_for_shards", self._node, timeout_s=None)  # with no shard it serves, and misses

        from kvgrid.engine.launcher import launch
        from kvgrid.engine.token_ids import accept_token_ids

        address, engine = socket_address(deployed.index.app, self._node), secrets.randbits(62)
        try:
            self._engine = await launch(model, settings.cache, address, engine)
        except (ValueError, OSError, RuntimeError) as error:
            raise SetupError(f"vLLM cannot start {model.model}: {error}") from error
        if self._engine.bypass:
            logger.warning("%s bypasses the cache: %s", self._model, self._engine.bypass)
        link, feed = ShardLink(address, engine), deployed.index.open()
        self._metrics, self._engine_heard_at = (
            ReplicaMetrics(deployed.index.app, self._model, self._id),
            time.monotonic(),
        )
        llm, geometry = self._engine.llm, self._engine.geometry
        self._cache = CacheClient(self._id, llm, geometry, settings.cache, link, feed, self._metrics.waited)
        self._cache.background.spawn(link.run())
        self._cache.background.spawn(self._ping_engine())
        accept_token_ids(self._engine.app.state)
        self._server = RelayServer(self._answer)
        self._endpoint = await self._server.start(ray.util.get_node_ip_address())

    def record_replica_metadata(self) -> dict[str, Any]:
        models = self._engine.app.state.openai_serving_models
        digests = {name: adapter.digest for name, adapter in self._engine.llm.adapters.items()}
        adapters = dict.fromkeys(models.lora_requests) | digests
        return {
            "geometry": self._engine.geometry,
            "adapters": adapters,
            "endpoint": self._endpoint,
            "settings_digest": self._settings_digest,
        }

    async def record_autoscaling_stats(self) -> dict[str, int]:
        """Requests do not pass through Serve, so its autoscaler is told their number, under its own name for it."""
        return {RUNNING_REQUESTS_METRIC: self._server.running}

    async def check_health(self) -> None:
        await self._engine.llm.check_health()
        if time.monotonic() - self._engine_heard_at > _ENGINE_STALL_S:
            raise RuntimeError(f"the engine has not answered for {_ENGINE_STALL_S:g} s")

    async def ping(self, prefer: object = None) -> None:
        await self.check_health()

    async def identify(self, call: Call, prefer: object = None) -> tuple[str, dict[str, Any]]:
        """Tells a gateway which replica Serve chose, and its metadata. The arguments are for Serve's router."""
        return self._id, self.record_replica_metadata()

    async def status(self, prefer: object = None) -> dict[str, Any]:
        geometry, cost = self._engine.geometry, self._engine.llm.prefill_meter.cost
        problems = [] if geometry is None or self._cache.link.usable else ["its node's shard does not answer"]
        if self._cache.publisher.error:
            problems.append(f"index: {self._cache.publisher.error}")
        status = {
            "id": self._id,
            "node": self._node,
            "address": ray.util.get_node_ip_address(),
            "model": self._model,
            "pid": os.getpid(),
            "on_gpu": self._on_gpu,
            "hbm_bytes": self._engine.hbm_bytes,
            "problems": problems,
            "bypass": self._engine.bypass,
            "requests_served": self._served,
            "requests_running": self._engine.llm.get_num_unfinished_requests(),
            "prefill_tokens_per_s": cost and 1 / cost.seconds_per_token,
            **self._metrics.status(),
        }
        if geometry is None:
            return status
        return status | {
            "namespace": geometry.namespace.hex(),
            "chunk_tokens": geometry.chunk_tokens,
            "chunk_bytes": geometry.chunk_bytes,
            "hbm_chunks": len(self._cache.hbm),
            **await self._engine.llm.control("status"),
        }

    async def flush(self, prefer: object = None) -> tuple[int, FeedMark | None]:
        """Returns the stores dropped since this replica started, once the shard has all the others."""
        dropped = 0
        if self._engine.geometry is not None:
            await self._engine.llm.control("flush")
            dropped = (await self._engine.llm.control("status"))["dropped_stores"]
        return dropped, await self._cache.publisher.sync()

    async def clear_hbm(self, prefer: object = None) -> FeedMark | None:
        """Running requests are preempted, and carry on."""
        for _ in range(_RESET_TRIES):
            with suppress(Exception):  # vLLM refuses while a load is in flight
                if await self._engine.llm.reset_prefix_cache(reset_running_requests=True):
                    await self._cache.forget_hbm()
                    return await self._cache.publisher.sync()
            await asyncio.sleep(0.1)
        raise RuntimeError("the engine kept loading, and would not reset its cache")

    async def evict(self, block_hashes: list[bytes], prefer: object = None) -> FeedMark | None:
        if self._engine.geometry is not None:
            await self._engine.llm.control("evict", block_hashes)
            await self._engine.llm.control("flush")  # by then the changes to HBM have come in
        return await self._cache.publisher.sync()

    async def __del__(self) -> None:
        if hasattr(self, "_endpoint"):
            await self._server.drain()  # Serve bounds this wait by graceful_shutdown_timeout_s
        if hasattr(self, "_cache"):
            await self._cache.close()
            await self._engine.resources.aclose()

    async def _answer(self, call: Call, answer: Answer) -> None:
        """Answers one call as vLLM would."""
        admission = Admission(self._cache, call, self._engine.bypass, answer.first_token)
        current_admission.set(admission)

        def report() -> dict[str, Any]:
            return {"replica": self._id, "node": self._node, **admission.report()}

        try:
            tokenised = call.tokenised
            geometry = self._engine.geometry
            if tokenised and geometry and tokenised.namespace == geometry.namespace:
                admission.prefetch(tokenised.keys, tokenised.tokens, may_split=tokenised.adapter is None)
            await AsgiBridge(call, answer, report, lambda: self._engine.llm.errored).run(self._engine.app)
        finally:
            self._served += bool(admission.prompts)
            admission.close()
            await self._engine.llm.dismiss(admission.prompts)
            for account in admission.accounts():
                self._metrics.count(account, self._engine.llm.prefill_meter.cost)

    async def _ping_engine(self) -> None:
        while True:
            await self._engine.llm.is_sleeping()
            self._engine_heard_at = time.monotonic()
            await asyncio.sleep(_ENGINE_PING_S)
