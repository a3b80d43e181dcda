"""Starts one replica's engine and vLLM's own HTTP application in front of it."""

import asyncio
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from fastapi import FastAPI
from vllm import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.usage.usage_lib import UsageContext

from kvgrid.config.settings import CacheSettings, ModelSettings
from kvgrid.config.topology import Topology
from kvgrid.engine.adapters import copy_adapters
from kvgrid.engine.arguments import parse_arguments, resolve_model, use_own_workers
from kvgrid.engine.bypass import engine_bypass, has_plain_ranks, layout_bypass
from kvgrid.engine.cached_llm import CachedLLM
from kvgrid.engine.checkpoints import EngineWeights
from kvgrid.engine.connector.node_parts import shard_parts
from kvgrid.engine.connector.options import ConnectorOptions, KvLayout, SlotLayout, groups_of
from kvgrid.engine.connector.transfer_config import set_connector
from kvgrid.engine.fair.loop_load import announce_loop_thread
from kvgrid.engine.follower import Follower
from kvgrid.engine.identity import cache_identity, summarise
from kvgrid.engine.own_connector import adopt_own_connector
from kvgrid.engine.patches.fair_scheduler import scheduler_class
from kvgrid.engine.spanning import check_topology, model_digests, start_followers, with_bridges
from kvgrid.engine.stat_logger import StatLogger
from kvgrid.messages import Geometry, settings_digest
from kvgrid.weights import UnknownWeights, hub_token
from kvgrid_cache.client.bridge import ShardAddress
from kvgrid_cache.client.spanned_link import Part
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
    """About how many chunks the own cache of each of its `places` holds."""


class RankPlace(NamedTuple):
    """Where one data-parallel rank runs, and how the replica reaches its shards."""

    node: int
    """The node of its scheduler, as `Topology` numbers them."""
    engine: int
    """The number by which shards know this rank."""
    parts: list[Part]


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
    places: list[RankPlace]
    """One for each data-parallel rank. There is only one if vLLM chooses the rank for each request."""


class _MustBypass(Exception):
    """Gives the reason why an engine that has started must bypass the cache after all."""


async def launch(
    model: ModelSettings, cache: CacheSettings, address: str, engine: int, followers: Sequence[Follower] = ()
) -> RunningEngine:
    """`address` is the socket of the node's shard, and `engine` the number by which the shard will know this engine.

    `followers` are the engine's other nodes.
    """
    announce_loop_thread()
    with hub_token(model):
        return await _launch(model, cache, address, engine, followers)


async def _launch(
    model: ModelSettings, cache: CacheSettings, address: str, engine: int, followers: Sequence[Follower]
) -> RunningEngine:
    topology = model.flags.topology
    arguments = parse_arguments(model)
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    use_own_workers(engine_arguments, model)
    own_connector = adopt_own_connector(engine_arguments)
    model_config = resolve_model(engine_arguments)
    check_topology(topology, model_config)
    bypass = engine_bypass(engine_arguments, model_config, model.caching) or own_connector
    plain_ranks = has_plain_ranks(engine_arguments)
    options = None
    if bypass is None:
        options = ConnectorOptions(
            address=address,
            engine=engine,
            deadline_s=cache.restore_deadline_s,
            chunk_tokens=cache.chunk_tokens,
            tokens_per_step=engine_arguments.max_num_batched_tokens or _DEFAULT_TOKENS_PER_STEP,
            arena_wait_s=cache.arena_wait_s,
        )
    set_connector(engine_arguments, options and with_bridges(options, 0, topology, followers), model.engine_args)
    if followers:
        await start_followers(engine_arguments, options, topology, followers)
    config = engine_arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    config.scheduler_config.scheduler_cls = scheduler_class(config, model)
    weights = await asyncio.to_thread(EngineWeights, config) if bypass is None else None

    async with AsyncExitStack() as resources:
        llm = CachedLLM.from_vllm_config(
            config,
            usage_context=UsageContext.OPENAI_API_SERVER,
            enable_log_requests=engine_arguments.enable_log_requests,
            aggregate_engine_logging=engine_arguments.aggregate_engine_logging,
            disable_log_stats=engine_arguments.disable_log_stats,
            stat_loggers=None if engine_arguments.disable_log_stats else [StatLogger],
        )
        resources.callback(llm.shutdown)
        llm.caching = model.caching
        llm.has_own_connector = own_connector is not None
        if bypass is None and config.lora_config is not None and not followers:  # other nodes cannot read the copies
            modules = arguments.lora_modules or []
            copies = resources.enter_context(ExitStack())
            llm.adapters = await asyncio.to_thread(copy_adapters, modules, config.lora_config, copies)
        app = await _start_app(llm, arguments, resources)
        geometry = None
        hbm_bytes = None
        part_sizes: list[int] = []
        if weights is not None:
            try:
                layout = await _layout(llm)
                geometry = await _geometry(llm, layout, model, cache, weights, followers)
                part_sizes = layout.get("parts", [])
                hbm_bytes = llm.vllm_config.cache_config.num_gpu_blocks * SlotLayout(*layout["slot"]).engine_block_bytes
            except (_MustBypass, UnknownWeights) as reason:
                bypass = str(reason)
        routing = None if geometry else _routing(llm, model, cache, plain_ranks)
        ranks = topology.ranks if plain_ranks and (geometry or routing) else 1
        shards: list[ShardAddress] = [address, *(follower.bridge for follower in followers)]
        places = [_place(rank, topology, shards, engine, geometry, part_sizes) for rank in range(ranks)]
        return RunningEngine(llm, app, geometry, bypass, resources.pop_all(), hbm_bytes, routing, places)


def _place(
    rank: int, topology: Topology, shards: list[ShardAddress], engine: int, geometry: Geometry | None, sizes: list[int]
) -> RankPlace:
    nodes = topology.nodes_of(rank)
    if geometry is None:
        parts = [Part(shards[nodes[0]], size=0)]
    else:
        parts = shard_parts([shards[node] for node in nodes], geometry.chunk_bytes, sizes)
    return RankPlace(nodes[0], engine + rank, parts)


async def _layout(llm: CachedLLM) -> KvLayout:
    first, *others = await asyncio.gather(*(rank.control.layout() for rank in llm.ranks))
    if any(layout != first for layout in others):
        raise _MustBypass("the data-parallel ranks have laid out their KV caches differently")
    return first


def _routing(llm: CachedLLM, model: ModelSettings, cache: CacheSettings, by_rank: bool) -> Routing | None:
    """None if the engine reuses no prefixes, or if the gateway's token ids could not stand for its prompts."""
    config = llm.vllm_config
    model_config = config.model_config
    if model_config.runner_type != "generate" or model_config.is_encoder_decoder or model_config.is_diffusion:
        return None
    hbm = config.cache_config
    if llm.has_own_connector:
        capacity = _MAX_ROUTED_CHUNKS
    elif hbm.enable_prefix_caching:
        tokens_per_rank = hbm.kv_cache_size_tokens or 0
        ranks = 1 if by_rank else config.parallel_config.data_parallel_size
        capacity = tokens_per_rank * ranks // cache.chunk_tokens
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
    llm: CachedLLM,
    layout: KvLayout,
    model: ModelSettings,
    cache: CacheSettings,
    weights: EngineWeights,
    followers: Sequence[Follower] = (),
) -> Geometry:
    if reason := layout_bypass(layout, model.caching):
        raise _MustBypass(reason)
    slot = SlotLayout(*layout["slot"])
    groups = groups_of(layout)
    min_chunks = groups.chunks_in(_MIN_DRAM_DEPTHS)
    slot_sizes = layout.get("parts", [slot.chunk_bytes])
    if cache.dram is not None and max(slot_sizes) * min_chunks > cache.dram:
        chunk_mib = max(slot_sizes) / 2**20
        raise _MustBypass(f"cache.dram must hold at least {min_chunks} chunks, and one takes {chunk_mib:.1f} MiB")
    memo_directory = Path(cache.dirs[0]).expanduser() if cache.uses_disk else None
    digests, on_other_nodes = await asyncio.gather(
        asyncio.to_thread(weights.digests, memo_directory), model_digests(followers, memo_directory)
    )
    if followers and on_other_nodes != {weights.model_digest(digests)}:
        raise _MustBypass("the engine's nodes have loaded different weights or configs")
    identity = cache_identity(llm.vllm_config, layout, digests.target, digests.draft, model.runtime_env)
    return Geometry(
        namespace=namespace_digest(identity),
        block_tokens=slot.block_tokens,
        chunk_tokens=slot.chunk_tokens,
        chunk_bytes=slot.chunk_bytes,
        groups=groups,
        lookahead_tokens=llm.vllm_config.num_hash_lookahead_tokens,
        parts=len(slot_sizes),
        identity=summarise(identity),
    )
