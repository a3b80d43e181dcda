"""Starts one replica's engine and vLLM's own HTTP application in front of it."""

import asyncio
from argparse import Namespace
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from fastapi import FastAPI
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.usage.usage_lib import UsageContext

from kvgrid.config.settings import CacheSettings, ModelSettings
from kvgrid.engine.adapters import copy_adapters
from kvgrid.engine.arguments import parse_arguments, resolve_model
from kvgrid.engine.bypass import engine_bypass, layout_bypass
from kvgrid.engine.cached_llm import CachedLLM
from kvgrid.engine.checkpoints import EngineWeights
from kvgrid.engine.connector.options import ConnectorOptions, KvLayout, SlotLayout, groups_of
from kvgrid.engine.connector.transfer_config import allow_expandable_segments, transfer_config
from kvgrid.engine.identity import cache_identity
from kvgrid.engine.own_connector import adopt_own_connector
from kvgrid.engine.stat_logger import StatLogger
from kvgrid.messages import Geometry, settings_digest
from kvgrid.weights import UnknownWeights, hub_token
from kvgrid_cache.types.keys import namespace_digest

_DEFAULT_TOKENS_PER_STEP = 8192
_MIN_DRAM_DEPTHS = 2
"""The DRAM budget must hold so many chunks of each KV group."""
_ROUTING_BLOCK_TOKENS = 16
_MAX_ROUTED_CHUNKS = 65536
"""An engine with vLLM's own connector is taken to hold this many chunks, since vLLM does not say how many it holds."""


class Routing(NamedTuple):
    """Lets gateways route by prefix to an engine that bypasses kvgrid's tiers."""

    geometry: Geometry
    """Its keys name no stored chunk, and need not be the engine's."""
    capacity: int
    """About how many chunks the engine's own cache holds."""


class RunningEngine(NamedTuple):
    """An engine, vLLM's HTTP application in front of it, and what the cache knows of it."""

    llm: CachedLLM
    app: FastAPI
    geometry: Geometry | None
    bypass: str | None
    """Why there is no geometry."""
    resources: AsyncExitStack
    """The replica closes this to stop the application and the engine."""
    hbm_bytes: int | None
    """The size of the engine's own KV cache, over all workers. None if the engine bypasses kvgrid's tiers."""
    routing: Routing | None
    """Set if the engine has no geometry, but reuses prefixes by itself."""


class _MustBypass(Exception):
    """Gives the reason why an engine that has started must bypass the cache after all."""


async def launch(model: ModelSettings, cache: CacheSettings, address: str, engine: int) -> RunningEngine:
    """`address` is the socket of the node's shard, and `engine` the number by which the shard will know this engine."""
    with hub_token(model):
        return await _launch(model, cache, address, engine)


async def _launch(model: ModelSettings, cache: CacheSettings, address: str, engine: int) -> RunningEngine:
    arguments = parse_arguments(model)
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    if engine_arguments.distributed_executor_backend is None and model.flags.gpus > 1:
        engine_arguments.distributed_executor_backend = "mp"  # Serve has given this replica all its GPUs
    own_connector = adopt_own_connector(engine_arguments)
    bypass = engine_bypass(engine_arguments, resolve_model(engine_arguments), model.caching) or own_connector
    if bypass is None:
        options = ConnectorOptions(
            address=address,
            engine=engine,
            deadline_s=cache.restore_deadline_s,
            chunk_tokens=cache.chunk_tokens,
            tokens_per_step=engine_arguments.max_num_batched_tokens or _DEFAULT_TOKENS_PER_STEP,
            arena_wait_s=cache.arena_wait_s,
        )
        engine_arguments.kv_transfer_config = transfer_config(options)
        allow_expandable_segments(engine_arguments, model.engine_args)
    else:  # only keys need `sha256_cbor`, and vLLM's default is quicker
        engine_arguments.prefix_caching_hash_algo = AsyncEngineArgs.prefix_caching_hash_algo
    config = engine_arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    weights = await asyncio.to_thread(EngineWeights, config) if bypass is None else None

    async with AsyncExitStack() as resources:
        llm = CachedLLM.from_vllm_config(
            config,
            usage_context=UsageContext.OPENAI_API_SERVER,
            enable_log_requests=engine_arguments.enable_log_requests,
            disable_log_stats=engine_arguments.disable_log_stats,
            stat_loggers=None if engine_arguments.disable_log_stats else [StatLogger],
        )
        resources.callback(llm.shutdown)
        llm.caching = model.caching
        llm.has_own_connector = own_connector is not None
        if bypass is None and config.lora_config is not None:
            modules = arguments.lora_modules or []
            copies = resources.enter_context(ExitStack())
            llm.adapters = await asyncio.to_thread(copy_adapters, modules, config.lora_config, copies)
        app = await _start_app(llm, arguments, resources)
        geometry = None
        hbm_bytes = None
        if weights is not None:
            layout = await llm.control.layout()
            try:
                geometry = await _geometry(llm, layout, model, cache, weights)
                hbm_bytes = llm.vllm_config.cache_config.num_gpu_blocks * SlotLayout(*layout["slot"]).engine_block_bytes
            except (_MustBypass, UnknownWeights) as reason:
                bypass = str(reason)
        routing = None if geometry else _routing(llm.vllm_config, model, cache, llm.has_own_connector)
        return RunningEngine(llm, app, geometry, bypass, resources.pop_all(), hbm_bytes, routing)


def _routing(config: VllmConfig, model: ModelSettings, cache: CacheSettings, has_own_connector: bool) -> Routing | None:
    """None if the engine reuses no prefixes, or if the gateway's token ids could not stand for its prompts."""
    model_config = config.model_config
    if model_config.runner_type != "generate" or model_config.is_encoder_decoder or model_config.is_diffusion:
        return None
    hbm = config.cache_config
    if has_own_connector:
        capacity = _MAX_ROUTED_CHUNKS
    elif hbm.enable_prefix_caching:
        tokens_per_rank = hbm.kv_cache_size_tokens or 0
        capacity = tokens_per_rank * config.parallel_config.data_parallel_size // cache.chunk_tokens
    else:
        return None
    namespace = namespace_digest({"routing": settings_digest(model)})
    return Routing(Geometry(namespace, _ROUTING_BLOCK_TOKENS, cache.chunk_tokens, chunk_bytes=0), capacity)


async def _start_app(llm: CachedLLM, arguments: Namespace, resources: AsyncExitStack) -> FastAPI:
    tasks = await llm.get_supported_tasks()
    app: FastAPI = build_app(arguments, tasks, llm.model_config)
    await init_app_state(llm, app.state, arguments, tasks)
    app.state.server = SimpleNamespace()  # vLLM tells uvicorn to exit when the engine dies; here Serve replaces it
    await resources.enter_async_context(app.router.lifespan_context(app))
    return app


async def _geometry(
    llm: CachedLLM, layout: KvLayout, model: ModelSettings, cache: CacheSettings, weights: EngineWeights
) -> Geometry:
    if reason := layout_bypass(layout, model.caching):
        raise _MustBypass(reason)
    slot = SlotLayout(*layout["slot"])
    groups = groups_of(layout)
    min_chunks = groups.chunks_in(_MIN_DRAM_DEPTHS)
    if cache.dram is not None and slot.chunk_bytes * min_chunks > cache.dram:
        chunk_mib = slot.chunk_bytes / 2**20
        raise _MustBypass(f"cache.dram must hold at least {min_chunks} chunks, and one takes {chunk_mib:.1f} MiB")
    memo_directory = Path(cache.dirs[0]).expanduser() if cache.uses_disk else None
    digests = await asyncio.to_thread(weights.digests, memo_directory)
    return Geometry(
        namespace=namespace_digest(cache_identity(llm.vllm_config, layout, digests.target, digests.draft)),
        block_tokens=slot.block_tokens,
        chunk_tokens=slot.chunk_tokens,
        chunk_bytes=slot.chunk_bytes,
        groups=groups,
        lookahead_tokens=llm.vllm_config.num_hash_lookahead_tokens,
    )
