"""Which engines and requests may use the cache, and the identity under which an engine's chunks are kept."""

import json
from typing import Any

from vllm.platforms import current_platform

from kvgrid.engine.environment import SUPPORTED_VLLM

_KNOWN_LOAD_FORMATS = ("auto", "hf", "safetensors", "pt", "dummy")
_LENGTH_BLIND_ROPE = (None, "default", "linear", "llama3")
_LOCATIONS = ("_name_or_path", "_commit_hash", "transformers_version")


def engine_bypass(arguments: Any, model: Any) -> str | None:
    """Why an engine with these arguments and this model config must run without the cache, if it must."""
    text = model.hf_text_config
    spread = (
        arguments.pipeline_parallel_size,
        arguments.data_parallel_size,
        arguments.decode_context_parallel_size,
        arguments.prefill_context_parallel_size,
        arguments.nnodes,
    )
    layer_types = set(getattr(text, "layer_types", None) or ())
    unproved = {
        "models that do not generate text left to right": (
            model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion
        ),
        "recurrent layers": model.is_hybrid or model.is_attention_free,
        "sliding-window or chunked attention": bool(
            layer_types - {"full_attention"}
            or (not layer_types and model.get_sliding_window())
            or getattr(text, "attention_chunk_size", None)
        ),
        "multi-head latent attention": model.use_mla,
        "multimodal models": model.is_multimodal_model,
        "speculative decoding": any((arguments.speculative_config, arguments.spec_method, arguments.spec_model)),
        "a quantised KV cache": arguments.kv_cache_dtype not in ("auto", "float16", "bfloat16"),
        "parallelism other than tensor parallelism on one node": (
            max(spread) > 1 or arguments.distributed_executor_backend not in (None, "mp", "uni")
        ),
        f"the load format {arguments.load_format}": arguments.load_format not in _KNOWN_LOAD_FORMATS,
    }
    return next((_unproved(feature) for feature, present in unproved.items() if present), None)


def layout_bypass(layout: dict[str, Any]) -> str | None:
    """The same question once vLLM has laid the KV cache out, which catches what the model config did not show."""
    if not layout["plain_attention"]:
        return _unproved("this model's kind of KV cache")
    return None if layout["kv_dtype"] in ("float32", "float16", "bfloat16") else _unproved("a quantised KV cache")


def prompt_bypass(prompt: dict[str, Any], lora: object) -> str | None:
    if lora is not None:
        return _unproved("LoRA adapters")
    return None if prompt.get("type") == "token" else _unproved("prompts other than text")


def _unproved(feature: str) -> str:
    return f"caching is not yet proved correct for {feature}"


def cache_identity(config: Any, layout: dict[str, Any], weights: dict[str, str]) -> dict[str, object]:
    """Everything but the tokens that decides a chunk's bytes. No path or name enters it, so all nodes agree."""
    model = config.model_config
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
    }
    plain: dict[str, object] = json.loads(json.dumps(identity, default=str))
    return plain
