"""How many bytes of KV a token takes, from a model's config.json."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from kvgrid.weights import is_local_path
from kvgrid_cache.types.errors import SetupError

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}
_WINDOW_KINDS = ("sliding_attention", "chunked_attention")
_FULL_KINDS = ("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention", "hybrid")
_RECURRENT_KINDS = ("recurrent", "mamba", "linear_attention", "conv")
_STATELESS_KINDS = ("mlp", "moe")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "num_attention_groups", "multi_query_group_num")
_SHAPES_BY_LAYER = ("block_configs", "compress_ratios", "per_layer_config")
_WINDOW_PATTERNS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "llama4_text": 4}
"""Every so many layers, one has full attention. These models' configs may leave that unsaid."""
_GEMMA3_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
"""The published Gemma 3 configs leave out what equals these."""


class KvShape(NamedTuple):
    attention: str
    kv_dtype: str
    hidden_size: int
    full_bytes_per_token: int
    window_bytes_per_token: int
    """Of the layers that keep only the last `window_tokens` of a sequence."""
    window_tokens: int | None
    bypassed: bool
    """kvgrid serves such a model without its tiers, unless told otherwise."""
    notes: list[str]

    @property
    def bytes_per_token(self) -> int:
        return self.full_bytes_per_token + self.window_bytes_per_token


def read_model_config(model: str) -> dict[str, Any]:
    """`model` is a config.json, a folder with one, or a Hugging Face name."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (it does not raise)
    if not path.exists():
        if is_local_path(model) or model.endswith(".json"):
            raise SetupError(f"The model {model} does not exist.")
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(model, "config.json"))
        except Exception as error:
            raise SetupError(
                f"{model} is not a file or folder here, and Hugging Face did not supply it ({type(error).__name__})."
            ) from None
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return config


class _Config:
    def __init__(self, whole: dict[str, Any]) -> None:
        inner: dict[str, Any] = next(
            (whole[key] for key in ("text_config", "llm_config") if isinstance(whole.get(key), dict)), {}
        )
        self.keys = {key: value for key, value in (whole | inner).items() if value is not None}
        if self.keys.get("model_type") == "gemma3_text":
            self.keys = _GEMMA3_DEFAULTS | self.keys

    def count(self, *names: str, default: int | None = None) -> int:
        name = next((name for name in names if name in self.keys), names[0])
        value = self.keys.get(name, default)
        if value is None:
            raise SetupError(f"The model's config has no {name}.")
        if type(value) is not int or value < (0 if default == 0 else 1):
            raise SetupError(f"The model's config has {name} = {value!r}, which is not a positive whole number.")
        return value


def kv_shape(whole: dict[str, Any], kv_dtype: str = "auto", tensor_parallel: int = 1) -> KvShape:
    """Counts all ranks together, as a chunk does. Ranks that outnumber the KV heads hold copies."""
    config, notes = _Config(whole), []
    if unknown := next((key for key in _SHAPES_BY_LAYER if config.keys.get(key)), None):
        raise SetupError(f"The model's layers differ in shape ({unknown}), and kvgrid plan cannot size those.")
    hidden, heads = config.count("hidden_size", "n_embd", "d_model"), config.count("num_attention_heads", "n_head")
    if rank := config.count("kv_lora_rank", default=0):
        attention, values = "MLA", (rank + config.count("qk_rope_head_dim", default=0)) * tensor_parallel
        full_values = values
    else:
        multi_query = config.keys.get("multi_query") and not config.keys.get("new_decoder_architecture")
        kv_heads = 1 if multi_query else config.count(*_KV_HEADS, default=heads)
        head = config.count("head_dim", "kv_channels", default=hidden // heads)
        attention = "MHA" if kv_heads == heads else "GQA"
        values = max(kv_heads, tensor_parallel) * (head + config.count("v_head_dim", default=head))
        full_head = config.count("global_head_dim", default=head)
        full_heads = max(config.count("num_global_key_value_heads", default=kv_heads), tensor_parallel)
        full_values = full_heads * (full_head + config.count("v_head_dim", default=full_head))
    if "index_head_dim" in config.keys:
        notes.append("The cache of the sparse-attention indexer is not counted.")
    dtype = _dtype(config) if kv_dtype == "auto" else kv_dtype
    window = (
        0
        if config.keys.get("use_sliding_window") is False
        else config.count("sliding_window", "attention_chunk_size", default=0)
    )
    kinds = _layer_kinds(config, window)
    windowed = sum(kind in _WINDOW_KINDS for kind in kinds) if window else 0
    full = sum(kind in _FULL_KINDS + _WINDOW_KINDS for kind in kinds) - windowed
    if not full + windowed:
        raise SetupError("The model has no attention layers, so its cache does not grow with tokens.")
    if others := sum(kind in _RECURRENT_KINDS for kind in kinds):
        notes.append(f"{others} recurrent layers keep a fixed state per prefix, which is not counted.")
    bypassed = dtype == "fp8" or "attention_chunk_size" in config.keys or "index_topk" in config.keys
    sizes = full * full_values * _DTYPE_BYTES[dtype], windowed * values * _DTYPE_BYTES[dtype]
    return KvShape(attention, dtype, hidden, *sizes, window if windowed else None, bypassed, notes)


def _dtype(config: _Config) -> str:
    """What vLLM picks on a GPU. FP8 weights alone leave the KV at 16 bits, and float32 weights are cast down."""
    quantised = config.keys.get("quantization_config")
    quantised = quantised if isinstance(quantised, dict) else {}
    quantised = quantised["quantization"] if isinstance(quantised.get("quantization"), dict) else quantised
    scheme = quantised.get("kv_cache_scheme")
    if str(quantised.get("kv_cache_quant_algo")).upper() == "FP8" or (
        isinstance(scheme, dict) and scheme.get("num_bits") == 8
    ):
        return "fp8"
    return "float16" if config.keys.get("dtype", config.keys.get("torch_dtype")) == "float16" else "bfloat16"


def _layer_kinds(config: _Config, window: int) -> list[str]:
    """Of the layers that keep a state of their own."""
    keys, layers = config.keys, config.count("num_hidden_layers", "n_layer", "num_layers")
    pattern = keys.get("sliding_window_pattern", _WINDOW_PATTERNS.get(str(keys.get("model_type"))))
    linear = keys["linear_attn_config"] if isinstance(keys.get("linear_attn_config"), dict) else {}
    attending = keys.get("attn_layer_indices", keys.get("full_attn_idxs", linear.get("full_attn_layers")))
    if isinstance(listed := keys.get("layer_types", keys.get("layers_block_type")), list):
        kinds = [str(kind) for kind in listed]
        if unknown := set(kinds).difference(_FULL_KINDS, _WINDOW_KINDS, _RECURRENT_KINDS, _STATELESS_KINDS):
            raise SetupError(f"The model has layers of the kind {min(unknown)!r}, which kvgrid plan cannot size.")
    elif isinstance(attending, list):
        kinds = ["attention"] * len(attending) + ["recurrent"] * (layers - len(attending))
    elif isinstance(letters := keys.get("hybrid_override_pattern"), str):
        kinds = ["attention" if letter == "*" else "mamba" for letter in letters if letter in "*M"]
    elif period := config.count("full_attention_interval", "attn_layer_period", default=0):
        offset = keys.get("attn_layer_offset", period - 1)
        kinds = ["attention" if layer % period == offset else "recurrent" for layer in range(layers)]
    elif isinstance(pattern, int) and pattern > 0:
        kinds = ["sliding_attention" if (layer + 1) % pattern else "attention" for layer in range(layers)]
    else:
        first = config.count("max_window_layers", default=0) if window else layers
        kinds = ["sliding_attention" if layer >= first else "attention" for layer in range(layers)]
    return kinds[: len(kinds) - config.count("num_kv_shared_layers", default=0)]
