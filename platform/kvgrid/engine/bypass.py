"""Which engines and requests may use the cache, and the identity under which an engine's chunks are kept."""

import json
from collections.abc import Mapping
from typing import Any

from vllm.platforms import current_platform

from kvgrid.engine.connector.options import KvLayout
from kvgrid.engine.environment import SUPPORTED_VLLM

_KNOWN_LOAD_FORMATS = ("auto", "hf", "safetensors", "pt", "dummy")
_PROVED_KINDS = (
    *("FullAttentionManager", "SlidingWindowManager", "MambaManager"),
    *("AttentionSpec", "MLAAttentionSpec", "MambaSpec"),
)
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "language_model_only")
_LENGTH_BLIND_ROPE = (None, "default", "linear", "llama3")
_LOCATIONS = ("_name_or_path", "_commit_hash", "transformers_version")


def engine_bypass(arguments: Any, model: Any, caching: str) -> str | None:
    """Why an engine with these arguments and this model config must run without the cache, if it must."""
    if caching == "none":
        return "the model's `caching` is none"
    spread = (
        arguments.pipeline_parallel_size,
        arguments.data_parallel_size,
        arguments.decode_context_parallel_size,
        arguments.prefill_context_parallel_size,
        arguments.nnodes,
    )
    keeps_prefixes = arguments.enable_prefix_caching
    impossible = {
        "models that do not generate text left to right": (
            model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion
        ),
        "recurrent layers without vLLM's own prefix caching": (model.is_hybrid or model.is_attention_free)
        and not (model.is_prefix_caching_supported if keeps_prefixes is None else keeps_prefixes),
        "parallelism other than tensor parallelism on one node": (
            max(spread) > 1 or arguments.distributed_executor_backend not in (None, "mp", "uni")
        ),
    }
    unproved = {
        "speculative decoding": any((arguments.speculative_config, arguments.spec_method, arguments.spec_model)),
        "a quantised KV cache": arguments.kv_cache_dtype not in ("auto", "float16", "bfloat16"),
        "chunked attention": getattr(model.hf_text_config, "attention_chunk_size", None),
        "sparse attention": getattr(model.hf_text_config, "index_topk", None),
        "fast prefill with shared KV": arguments.kv_sharing_fast_prefill,
        f"the load format {arguments.load_format}": arguments.load_format not in _KNOWN_LOAD_FORMATS,
    }
    return _first_reason(impossible, unproved, caching)


def layout_bypass(layout: KvLayout, caching: str) -> str | None:
    """The same question once vLLM has laid the KV cache out, which catches what the model config did not show."""
    impossible = {"KV groups that differ in block size, or that are matched within a block": not layout["regular"]}
    unproved = {f"vLLM's {kind}": kind not in _PROVED_KINDS for kind in layout["kinds"]}
    unproved["a quantised KV cache"] = layout["kv_dtype"] not in ("float32", "float16", "bfloat16")
    return _first_reason(impossible, unproved, caching)


def prompt_bypass(prompt: dict[str, Any], caching: str) -> str | None:
    impossible = {"prompt embeddings": prompt.get("type") not in ("token", "multimodal")}
    unproved = {f"{kind} inputs": kind != "image" and items for kind, items in prompt.get("mm_hashes", {}).items()}
    return _first_reason(impossible, unproved, caching)


def _first_reason(impossible: Mapping[str, object], unproved: Mapping[str, object], caching: str) -> str | None:
    reasons = [f"kvgrid cannot cache {feature}" for feature, present in impossible.items() if present]
    reasons += [
        f"caching is not proved correct for {feature}; `caching: unproved` turns it on"
        for feature, present in unproved.items()
        if present and caching != "unproved"
    ]
    return next(iter(reasons), None)


def cache_identity(config: Any, layout: KvLayout, weights: dict[str, str]) -> dict[str, object]:
    """Everything but the tokens that decides a chunk's bytes. Only a draft model enters it by its name."""
    model, cache, drafts = config.model_config, config.cache_config, config.speculative_config
    resolved = {key: value for key, value in model.hf_config.to_dict().items() if key not in _LOCATIONS}
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    identity = {
        "weights": weights,
        "model": resolved,
        "dtype": model.dtype,
        "quantization": [model.quantization, getattr(model, "quantization_config", None)],
        "implementation": [model.model_impl, model.disable_sliding_window],
        # Some RoPE kinds pick their frequencies by the longest sequence that the engine accepts.
        "max_model_len": None if rope.get("rope_type") in _LENGTH_BLIND_ROPE else model.max_model_len,
        "dummy_seed": model.seed if config.load_config.load_format == "dummy" else None,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "device": current_platform.device_type,
        "vllm": SUPPORTED_VLLM,
        "layout": layout,
        "state": [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype, cache.kv_cache_dtype_skip_layers],
        "shared_kv": cache.kv_sharing_fast_prefill,
        "media": [getattr(model.multimodal_config, setting, None) for setting in _MEDIA_SETTINGS],
        "drafts": drafts and [drafts.method, drafts.model, drafts.num_speculative_tokens],
    }
    plain: dict[str, object] = json.loads(json.dumps(identity, default=str))
    return plain
