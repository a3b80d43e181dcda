"""Starts one replica's engine and vLLM's own HTTP application in front of it."""

import asyncio
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from vllm import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.usage.usage_lib import UsageContext

from kvgrid.config.settings import CacheSettings, ModelSettings
from kvgrid.engine.adapters import copy_adapters
from kvgrid.engine.arguments import parse_arguments
from kvgrid.engine.bypass import cache_identity, engine_bypass, layout_bypass
from kvgrid.engine.cached_llm import CachedLLM
from kvgrid.engine.connector.options import ConnectorOptions, SlotLayout
from kvgrid.engine.connector.transfer_config import ArenaTransferConfig, allow_expandable_segments
from kvgrid.engine.stat_logger import StatLogger
from kvgrid.messages import Geometry
from kvgrid.weights import digest_files, file_stamp, model_files
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.keys import namespace_digest

_CONNECTOR_MODULE = "kvgrid.engine.connector.spec"


class RunningEngine(NamedTuple):
    """An engine, vLLM's HTTP application in front of it, and what the cache knows of it."""

    llm: CachedLLM
    app: Any
    geometry: Geometry | None
    bypass: str | None
    """Why there is no geometry."""
    resources: AsyncExitStack

    @property
    def hbm_bytes(self) -> int | None:
        """The size of the engine's own KV cache, over all ranks. None if the engine bypasses kvgrid's tiers."""
        if self.geometry is None:
            return None
        blocks: int = self.llm.vllm_config.cache_config.num_gpu_blocks
        blocks_per_chunk = self.geometry.chunk_tokens // self.geometry.block_tokens
        return blocks * self.geometry.chunk_bytes // blocks_per_chunk


async def launch(model: ModelSettings, cache: CacheSettings, address: str, engine: int) -> RunningEngine:
    arguments = parse_arguments(model)
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    if engine_arguments.distributed_executor_backend is None and model.flags.gpus > 1:
        engine_arguments.distributed_executor_backend = "mp"  # Serve has given this replica all its GPUs
    bypass = engine_bypass(engine_arguments, engine_arguments.create_model_config(), model.caching)
    if bypass is None:
        engine_arguments.kv_transfer_config = _connector_config(engine_arguments, cache, address, engine)
        allow_expandable_segments(engine_arguments, model.engine_args)
    else:  # only keys need `sha256_cbor`, and vLLM's default is quicker
        engine_arguments.prefix_caching_hash_algo = AsyncEngineArgs.prefix_caching_hash_algo
    config = engine_arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    stamps = {path: file_stamp(path) for path in model_files(model)}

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
        if bypass is None and config.lora_config is not None:
            modules, copies = arguments.lora_modules or [], resources.enter_context(ExitStack())
            llm.adapters = await asyncio.to_thread(copy_adapters, modules, config.lora_config, copies)
        tasks = await llm.get_supported_tasks()
        app = build_app(arguments, tasks, llm.model_config)
        await init_app_state(llm, app.state, arguments, tasks)
        app.state.server = SimpleNamespace()  # vLLM tells uvicorn to exit when the engine dies; here Serve sees to it
        await resources.enter_async_context(app.router.lifespan_context(app))
        described = bypass or await _geometry(llm, model, cache, stamps)
        geometry, bypass = (None, described) if isinstance(described, str) else (described, None)
        return RunningEngine(llm, app, geometry, bypass, resources.pop_all())


def _connector_config(arguments: Any, cache: CacheSettings, address: str, engine: int) -> Any:
    step = arguments.max_num_batched_tokens or 8192
    options = ConnectorOptions(address, engine, cache.restore_deadline_s, cache.chunk_tokens, step, cache.arena_wait_s)
    return ArenaTransferConfig(
        kv_connector="ArenaConnector",
        kv_connector_module_path=_CONNECTOR_MODULE,
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={
            "spec_name": "ArenaSpec",
            "spec_module_path": _CONNECTOR_MODULE,
            "offload_prompt_only": False,
            "kvgrid": list(options),
        },
    )


async def _geometry(
    llm: CachedLLM, model: ModelSettings, cache: CacheSettings, stamps: dict[Path, str]
) -> Geometry | str:
    """The engine's geometry, or why it must bypass the cache after all."""
    layout = await llm.control.layout()
    if reason := layout_bypass(layout, model.caching):
        return reason
    slot, groups = SlotLayout(*layout["slot"]), Groups(tuple(layout["windows"]))
    least = 2 * groups.count
    if cache.dram is not None and slot.chunk_bytes * least > cache.dram:
        return f"cache.dram must hold at least {least} chunks, and one takes {slot.chunk_bytes / 2**20:.1f} MiB"
    weights: dict[str, str] = {}
    if model.flags.load_format != "dummy":
        files = model_files(model)
        if not files:
            return "the model's weight files cannot be found, so their content cannot be part of the key"
        memo_directory = Path(cache.dirs[0]).expanduser() if cache.uses_disk else None
        weights = await asyncio.to_thread(digest_files, files, memo_directory)
        if stamps and stamps != {path: file_stamp(path) for path in files}:
            return "the weight files changed while the engine was loading them"
    namespace = namespace_digest(cache_identity(llm.vllm_config, layout, weights))
    return Geometry(namespace, slot.block_tokens, slot.chunk_tokens, slot.chunk_bytes, groups)
