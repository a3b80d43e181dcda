"""Starts vLLM's engine core around a model on the meta device, and describes its KV cache.

Import this module only after `h100.pretend()`.
"""

from typing import NamedTuple

from vllm import AsyncEngineArgs
from vllm.config import ModelConfig
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheGroup

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.arguments import parse_arguments, resolve_model, use_own_workers
from kvgrid.engine.bypass import engine_bypass, layout_bypass
from kvgrid.engine.connector.options import CONTROL_METHOD, ConnectorOptions, KvLayout, SlotLayout
from kvgrid.engine.connector.transfer_config import transfer_config
from kvgrid.engine.without_gpu.executor import MetaExecutor
from kvgrid.engine.without_gpu.report import Attention, GroupKind, GroupReport, KvReport
from kvgrid_cache.types.errors import SetupError


class MetaEngine(NamedTuple):
    """vLLM's engine core, with its real scheduler and kvgrid's connector. A process can hold one at a time."""

    core: EngineCore
    layout: KvLayout
    bypass: str | None
    """Why a replica would bypass the cache. This engine has the connector even so."""


def start_engine(
    model: ModelSettings, options: ConnectorOptions, executor: type[MetaExecutor] = MetaExecutor
) -> MetaEngine:
    """Needs only the model's config: a model that also takes images is built without its vision tower."""
    arguments = AsyncEngineArgs.from_cli_args(parse_arguments(model))
    _refuse_other_parallelism(arguments)
    use_own_workers(arguments, model)
    arguments.skip_tokenizer_init = True
    arguments.language_model_only = True
    bypass = engine_bypass(arguments, resolve_model(arguments), model.caching)
    arguments.kv_transfer_config = transfer_config(options)
    config = arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    config.cache_config.enable_extensible_kv_cache = False  # it maps GPU memory, and changes no page
    core = EngineCore(config, executor, collect_stats=False)
    layout: KvLayout = getattr(core, CONTROL_METHOD)("layout", [])
    return MetaEngine(core, layout, bypass or layout_bypass(layout, model.caching))


def describe(engine: MetaEngine) -> KvReport:
    slot = SlotLayout(*engine.layout["slot"])
    kv_cache_config = engine.core.scheduler.kv_cache_config
    model = engine.core.vllm_config.model_config
    subgroups = engine.core.scheduler.get_kv_connector().scheduler.manager.subgroups
    workers_dtype = engine.core.model_executor.workers[0].cache_config.cache_dtype  # a model's class may set it
    groups = []
    bytes_per_token: dict[GroupKind, float] = {"full": 0.0, "window": 0.0, "recurrent": 0.0}
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        on_ranks = [worker.kv_cache_config.kv_cache_groups[number] for worker in engine.core.model_executor.workers]
        is_stored = number in kv_cache_config.prefix_cacheable_group_ids
        depth_bytes = slot.chunk_bytes * subgroups.slot_count(number) if is_stored else 0
        report = GroupReport(
            kind=_kind(group),
            manager=group.manager_cls.__name__,
            specs=sorted({type(spec).__name__ for spec in group.distinct_specs}),
            layers=len({layer for on_rank in on_ranks for layer in on_rank.layer_names}),
            block_tokens=group.block_size,
            window_tokens=_window_tokens(group),
            engine_block_bytes=sum(on_rank.page_size_bytes for on_rank in on_ranks),
            chunk_tokens=slot.chunk_tokens if is_stored else None,
            chunk_bytes=depth_bytes if is_stored else None,
        )
        groups.append(report)
        bytes_per_token[report["kind"]] += depth_bytes / slot.chunk_tokens
    return KvReport(
        bypass=engine.bypass,
        attention=_attention(model),
        hidden_size=model.get_hidden_size(),
        kv_dtype=engine.layout["kv_dtype"] if workers_dtype == "auto" else workers_dtype,
        chunk_tokens=slot.chunk_tokens,
        groups=groups,
        bytes_per_token=bytes_per_token,
        layout=engine.layout,
    )


def _refuse_other_parallelism(arguments: AsyncEngineArgs) -> None:
    sizes = {
        "--data-parallel-size": arguments.data_parallel_size,
        "--decode-context-parallel-size": arguments.decode_context_parallel_size,
        "--prefill-context-parallel-size": arguments.prefill_context_parallel_size,
        "--nnodes": arguments.nnodes,
    }
    for flag, size in sizes.items():
        if size > 1:
            raise SetupError(f"A model cannot be built without a GPU under {flag} {size}.")


def _attention(model: ModelConfig) -> Attention:
    if model.use_mla:
        return "MLA"
    has_all_heads = model.get_total_num_kv_heads() == model.model_arch_config.total_num_attention_heads
    return "MHA" if has_all_heads else "GQA"


def _kind(group: KVCacheGroup) -> GroupKind:
    if is_mamba_group(group):
        return "recurrent"
    return "window" if _window_tokens(group) else "full"


def _window_tokens(group: KVCacheGroup) -> int | None:
    params = group.manager_config.params
    return getattr(params, "sliding_window", None) or getattr(params, "attention_chunk_size", None)
