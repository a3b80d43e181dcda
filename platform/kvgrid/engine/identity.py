"""Everything but the tokens that decides a chunk's bytes. The namespace is the digest of this identity.

A setting that is missing here lets one engine load another's wrong bytes. But the digest covers every member, and its
name too, so any change empties the cache of each model that it applies to. Add a new member only for the models that
need it. tests/released/ holds the namespaces that must not change.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping

from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

from kvgrid.engine.connector.options import KvLayout, hashed_layout
from kvgrid.engine.environment import SUPPORTED_VLLM
from kvgrid_cache.types.json import JsonObject

CHOSEN_FILES = "/load_format"
"""Among the weights' digests, it names the files that an unusual `load_format` chose. No file can have this name."""
_SUMMARY_DIGITS = 8
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "language_model_only")
_ROPE_WITH_FIXED_FREQUENCIES = (None, "default", "linear", "llama3")
_IGNORED_CONFIG_KEYS = ("_name_or_path", "_commit_hash", "transformers_version")
"""These say where a model's config came from, which differs between nodes."""
_CREDENTIAL_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*|.*_(TOKEN|KEY|SECRET|PASSWORD)")
_TEMPERATURE_TUNING = "attn_temperature_tuning"
_MAX_UNTUNED_LENGTH = 32768
_AUTO_FIT = -1
"""This `max_model_len` loads the model for its greatest length, and shortens that once the KV cache's size is known."""


def cache_identity(
    config: VllmConfig,
    layout: KvLayout,
    weights: dict[str, str],
    draft_weights: dict[str, str] | None = None,
    runtime_env: JsonObject | None = None,
) -> dict[str, object]:
    """`weights` has the digests of the model's weight files, and `draft_weights` those of a draft model's own.

    `runtime_env` is the model's own, which can bring a plugin that computes other KV from the same weights.
    """
    model = config.model_config
    cache = config.cache_config
    identity = {
        "weights": weights,
        "model": model_members(model),
        "dtype": model.dtype,
        "quantization": [model.quantization, getattr(model, "quantization_config", None)],
        "implementation": [model.model_impl, model.disable_sliding_window],
        "max_model_len": model.max_model_len if _rope_depends_on_length(model) else None,
        "dummy_seed": model.seed if config.load_config.load_format == "dummy" else None,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "device": current_platform.device_type,
        "vllm": SUPPORTED_VLLM,
        "layout": hashed_layout(layout),
        "state": [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype, cache.kv_cache_dtype_skip_layers],
        "shared_kv": cache.kv_sharing_fast_prefill,
        "media": [getattr(model.multimodal_config, setting, None) for setting in _MEDIA_SETTINGS],
        "drafts": _drafter_identity(config, draft_weights or {}),
    }
    if model.hf_text_config.model_type == "llama4_text":
        identity[_TEMPERATURE_TUNING] = _tunes_temperature(model)
    if environment := _without_credentials(runtime_env or {}):
        identity["runtime_env"] = environment
    as_json: dict[str, object] = json.loads(json.dumps(identity, default=str))  # a dtype, say, becomes its name
    return as_json


def summarise(identity: Mapping[str, object]) -> tuple[tuple[str, str], ...]:
    """A name and a short digest for each file and setting, from which an operator can be told why namespaces differ."""
    summary = []
    for name, value in _named_members(identity):
        digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
        summary.append((name, digest[:_SUMMARY_DIGITS]))
    return tuple(summary)


def _named_members(identity: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for member, value in identity.items():
        if not isinstance(value, dict):
            yield member, value
            continue
        for key, inner in value.items():
            if member != "weights":
                yield f"{member}.{key}", inner
            elif key == CHOSEN_FILES:
                yield "load_format", inner
            else:
                yield f"the file {key}", inner


def model_members(model: ModelConfig) -> dict[str, object]:
    """The model's own config, as vLLM has resolved it, without what differs between nodes."""
    return {key: value for key, value in model.hf_config.to_dict().items() if key not in _IGNORED_CONFIG_KEYS}


def draft_model(config: VllmConfig) -> ModelConfig | None:
    """The model that drafts tokens. None without speculative decoding, and for methods such as n-gram that run none."""
    drafts = config.speculative_config
    if drafts is None or not isinstance(drafts.speculator_config, DraftModelSpeculatorConfig):
        return None
    return drafts.draft_model_config


def _drafter_identity(config: VllmConfig, weights: dict[str, str]) -> object:
    """A draft model's KV lies in the same chunks as the target's."""
    drafts = config.speculative_config
    if drafts is None:
        return None
    model = draft_model(config)
    if model is None:
        return [drafts.method, drafts.model, drafts.num_speculative_tokens]  # `model` only repeats the method
    load_format = (drafts.draft_load_config or config.load_config).load_format
    return {
        "method": [drafts.method, drafts.custom_method, drafts.parallel_drafting, drafts.prefill_context_kv_only],
        "tokens": drafts.num_speculative_tokens,
        "weights": weights,
        "model": _without_origin(model.hf_config.to_dict()),
        "dtype": model.dtype,
        "quantization": [model.quantization, getattr(model, "quantization_config", None)],
        "max_model_len": model.max_model_len if _rope_depends_on_length(model) else None,
        "dummy_seed": model.seed if load_format == "dummy" else None,
        "tensor_parallel_size": drafts.draft_tensor_parallel_size,
        "kv": [drafts.kv_cache_dtype, drafts.attention_backend],
    }


def _without_credentials(runtime_env: JsonObject) -> JsonObject:
    """A new token must not empty the cache."""
    all_variables = runtime_env.get("env_vars", {})
    variables = {name: value for name, value in all_variables.items() if not _CREDENTIAL_VARIABLE.fullmatch(name)}
    return {key: value for key, value in (runtime_env | {"env_vars": variables}).items() if value}


def _tunes_temperature(model: ModelConfig) -> bool:
    """Llama 4 can scale its queries by position. Its worker decides that anew, whatever the model's config says."""
    length = model.max_model_len
    if model.original_max_model_len == _AUTO_FIT:
        length = model.get_and_verify_max_len(_AUTO_FIT)
    generation = model.try_get_generation_config() | model.override_generation_config
    return bool(generation.get(_TEMPERATURE_TUNING, length > _MAX_UNTUNED_LENGTH))


def _without_origin(value: object) -> object:
    """The config of an EAGLE head holds the checkpoint's own config, so these keys can occur at any depth."""
    if not isinstance(value, dict):
        return value
    return {key: _without_origin(member) for key, member in value.items() if key not in _IGNORED_CONFIG_KEYS}


def _rope_depends_on_length(model: ModelConfig) -> bool:
    """Some RoPE kinds pick their frequencies by the longest sequence that the engine accepts."""
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    return rope.get("rope_type") not in _ROPE_WITH_FIXED_FREQUENCIES
