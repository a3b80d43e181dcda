"""Why a model or a prompt must bypass the cache.

There are three checks: of the arguments before the engine starts, of the KV layout once it runs, and of each prompt.
Each has two tables of features. kvgrid cannot cache an `impossible` feature. It can cache an `unproved` one, but no
test shows that the hits are right, so the user must ask for that with `caching: unproved`.

To add a model family:

1. Serve it with `caching: unproved`. If it still bypasses the cache, the answer's `bypass` says why.
2. If a setting changes its KV bytes and is not in the model's config.json, add that setting in identity.py.
3. Add its cache manager and cache spec to `_PROVED_KINDS`, or take its feature out of an `unproved` table.
4. Add its config to tests/large_models/configs.py, which checks that the pages of an H100 come back from disk. If the
   portable CPU can run it, also add a tiny model to tests/model_families.py, whose logprobs tests/e2e/ compares.
"""

import copy
from collections.abc import Mapping

from vllm import AsyncEngineArgs
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.inputs.engine import EngineInput

from kvgrid.engine.connector.options import KvLayout

_PROVED_KINDS = (
    # vLLM's cache managers
    "FullAttentionManager",
    "SlidingWindowManager",
    "ChunkedLocalAttentionManager",
    "MambaManager",
    # vLLM's cache specs
    "AttentionSpec",
    "MLAAttentionSpec",
    "MambaSpec",
)
_PROVED_KV_DTYPES = ("auto", "float32", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")
"""The scales of these FP8 kinds are 1, or come from the checkpoint's files, which the namespace covers.

`fp8_ds_mla` keeps each token's scales in its page.
"""
_PROVED_SPARSE_MODELS = ("DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM", "GlmMoeDsaForCausalLM")
"""Each model with sparse attention has an indexer of its own, whose state need not lie in the pages."""
_PROVED_DRAFTERS = (
    "MTPSpeculatorConfig",
    "EagleSpeculatorConfig",
    "Eagle3SpeculatorConfig",
    "StandaloneARSpeculatorConfig",
    "NgramSpeculatorConfig",
)
"""vLLM's classes, since a method's name is not enough: `mtp` also names drafters that keep their KV in other ways."""
_PROVED_LOAD_FORMATS = ("auto", "hf", "safetensors", "pt", "dummy", "runai_streamer")
_PROVED_MEDIA = ("image",)
_EXECUTORS = (None, "mp", "uni")

_Features = Mapping[str, object]
"""Maps a feature, in the words that the user sees, to a value that is true if the feature is present."""


def engine_bypass(arguments: AsyncEngineArgs, model: ModelConfig, caching: str) -> str | None:
    """Why an engine with these arguments and this model config must run without the cache, if it must."""
    if caching == "none":
        return "the model's `caching` is none"
    generates_text = model.runner_type == "generate" and not model.is_encoder_decoder and not model.is_diffusion
    is_recurrent = model.is_hybrid or model.is_attention_free
    is_sparse = getattr(model.hf_text_config, "index_topk", None)
    impossible = {
        "models that do not generate text left to right": not generates_text,
        "recurrent layers without vLLM's own prefix caching": is_recurrent and not _caches_prefixes(arguments, model),
        "context parallelism": max(arguments.decode_context_parallel_size, arguments.prefill_context_parallel_size) > 1,
        "an engine whose workers vLLM places itself": arguments.distributed_executor_backend not in _EXECUTORS,
        "data parallelism that is elastic, or placed or balanced by other means": not has_plain_ranks(arguments),
    }
    unproved = {
        f"a quantised KV cache in {arguments.kv_cache_dtype}": arguments.kv_cache_dtype not in _PROVED_KV_DTYPES,
        "this model's sparse attention": is_sparse and model.architecture not in _PROVED_SPARSE_MODELS,
        "fast prefill with shared KV": arguments.kv_sharing_fast_prefill,
        f"the load format {arguments.load_format}": arguments.load_format not in _PROVED_LOAD_FORMATS,
    }
    if arguments.speculative_config or arguments.spec_method or arguments.spec_model:
        # vLLM finds the method in the draft's checkpoint, and changes the arguments while it does.
        drafts = copy.deepcopy(arguments).create_engine_config().speculative_config
        unproved |= _unproved_drafting(drafts, is_recurrent)
    return _first_reason(impossible, unproved, caching)


def layout_bypass(layout: KvLayout, caching: str) -> str | None:
    """The same question once vLLM has laid the KV cache out, which catches what the model config did not show."""
    impossible = {"KV groups that vLLM does not offer in whole blocks, or that fit no slot": not layout["regular"]}
    unproved = {f"vLLM's {kind}": kind not in _PROVED_KINDS for kind in layout["kinds"]}
    unproved[f"a quantised KV cache in {layout['kv_dtype']}"] = layout["kv_dtype"] not in _PROVED_KV_DTYPES
    return _first_reason(impossible, unproved, caching)


def prompt_bypass(prompt: EngineInput, caching: str) -> str | None:
    """The same question for one prompt, as vLLM has rendered it."""
    impossible = {"prompt embeddings": prompt.get("type") not in ("token", "multimodal")}
    media = prompt.get("mm_hashes", {})
    unproved = {f"{kind} inputs": items for kind, items in media.items() if kind not in _PROVED_MEDIA}
    return _first_reason(impossible, unproved, caching)


def has_plain_ranks(arguments: AsyncEngineArgs) -> bool:
    """Whether the replica has all the data-parallel ranks for good, and they lie as `Topology` says."""
    ranks_per_node = max(1, arguments.data_parallel_size // arguments.nnodes)
    return arguments.data_parallel_size == 1 or not (
        arguments.data_parallel_backend != "mp"
        or arguments.data_parallel_size_local not in (None, ranks_per_node)
        or arguments.data_parallel_rank is not None
        or arguments.data_parallel_start_rank is not None
        or arguments.data_parallel_external_lb
        or arguments.data_parallel_hybrid_lb
        or arguments.enable_elastic_ep
    )


def _unproved_drafting(drafts: SpeculativeConfig, is_recurrent: bool) -> _Features:
    drafter = type(drafts.speculator_config).__name__
    kv_dtype = drafts.kv_cache_dtype or "auto"
    load_format = drafts.draft_load_config.load_format if drafts.draft_load_config else "auto"
    method = drafts.custom_method or drafts.method
    return {
        f"speculative decoding by {method} ({drafter})": drafts.custom_method or drafter not in _PROVED_DRAFTERS,
        "speculative decoding with recurrent layers": is_recurrent,
        "speculative decoding with `parallel_drafting`": drafts.parallel_drafting,
        "speculative decoding with `prefill_context_kv_only`": drafts.prefill_context_kv_only,
        f"a draft's quantised KV cache in {kv_dtype}": kv_dtype not in _PROVED_KV_DTYPES,
        f"a draft's load format {load_format}": load_format not in _PROVED_LOAD_FORMATS,
    }


def _caches_prefixes(arguments: AsyncEngineArgs, model: ModelConfig) -> bool:
    if arguments.enable_prefix_caching is None:
        return bool(model.is_prefix_caching_supported)
    return bool(arguments.enable_prefix_caching)


def _first_reason(impossible: _Features, unproved: _Features, caching: str) -> str | None:
    for feature, is_present in impossible.items():
        if is_present:
            return f"kvgrid cannot cache {feature}"
    if caching == "unproved":
        return None
    for feature, is_present in unproved.items():
        if is_present:
            return f"caching is not proved correct for {feature}; `caching: unproved` turns it on"
    return None
