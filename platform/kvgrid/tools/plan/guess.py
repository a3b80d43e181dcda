"""Guesses the size of a model's KV from its config, for when vLLM cannot be asked."""

from collections import Counter
from math import ceil

from kvgrid.tools.plan.kv_shape import Guess, KvShape, Window
from kvgrid.tools.plan.layer_kinds import Kind, layer_kinds, window_tokens
from kvgrid.tools.plan.model_config import ModelConfig
from kvgrid.tools.plan.unknown_keys import unknown_keys
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_BITS_PER_VALUE = {"float32": 32, "float16": 16, "bfloat16": 16, "fp8": 8, "nvfp4": 4.5}
"""NVFP4 has an 8-bit scale for every 16 values."""
_QUANTISED_DTYPES = ("fp8", "nvfp4")
_PROVED_SPARSE_MODELS = ("DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM", "GlmMoeDsaForCausalLM")
_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads")
_KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "num_attention_groups", "multi_query_group_num")


def guess_kv_shape(config_json: JsonObject, reason: str, kv_dtype: str = "auto", tensor_parallel: int = 1) -> KvShape:
    """Raises SetupError if the config says too little, or has layers whose size is unknown."""
    config = ModelConfig(config_json)
    if config.get("compress_ratios"):
        raise _uneven_layers("compress_ratios")
    hidden_size = _hidden_size(config)
    dtype = _default_kv_dtype(config) if kv_dtype == "auto" else kv_dtype
    kinds = layer_kinds(config)

    bytes_by_window: Counter[int] = Counter()  # 0 stands for full attention
    for layer, kind in enumerate(kinds):
        if kind in (Kind.FULL, Kind.WINDOW):
            layer_config = config.of_layer(layer)
            window = window_tokens(layer_config) if kind is Kind.WINDOW else 0
            values = _values_per_token(layer_config, layer, bool(window), tensor_parallel)
            bytes_by_window[window] += ceil(values * _BITS_PER_VALUE[dtype] / 8)
    if not bytes_by_window.total():
        raise SetupError("The model has no attention layers, so its cache does not grow with tokens.")

    notes = []
    if "index_head_dim" in config:
        notes.append("The cache of the sparse-attention indexer is not counted.")
    if recurrent_layers := kinds.count(Kind.RECURRENT):
        notes.append(f"{recurrent_layers} recurrent layers keep a fixed state per prefix, which is not counted.")
    return KvShape(
        attention=_attention_name(config),
        kv_dtype=dtype,
        hidden_size=hidden_size,
        full_bytes_per_token=bytes_by_window[0],
        windows=[Window(tokens, size) for tokens, size in sorted(bytes_by_window.items()) if tokens],
        states=[],
        bypass=_bypass(config, dtype),
        notes=notes,
        guess=Guess(reason, unknown_keys(config)),
    )


def _bypass(config: ModelConfig, kv_dtype: str) -> str | None:
    """Those of the reasons in engine/bypass.py that a config shows. Importing that module would import vLLM."""
    has_proved_indexer = config.get("architectures") in [[name] for name in _PROVED_SPARSE_MODELS]
    unproved = {
        f"a quantised KV cache in {kv_dtype}": kv_dtype == "nvfp4",
        "this model's sparse attention": "index_topk" in config and not has_proved_indexer,
    }
    for feature, is_present in unproved.items():
        if is_present:
            return f"caching is not proved correct for {feature}; `caching: unproved` turns it on"
    return None


def _attention_name(config: ModelConfig) -> str:
    if config.get("kv_lora_rank"):
        return "MLA"
    has_groups = config.get("block_configs") or _kv_heads(config) != config.count(*_HEAD_KEYS)
    return "GQA" if has_groups else "MHA"


def _hidden_size(config: ModelConfig) -> int:
    return config.count("hidden_size", "n_embd", "d_model")


def _kv_heads(config: ModelConfig) -> int:
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return 1
    return config.count(*_KV_HEAD_KEYS, default=config.count(*_HEAD_KEYS))


def _values_per_token(config: ModelConfig, layer: int, has_window: bool, tensor_parallel: int) -> int:
    """Of one layer, on all ranks. Ranks that outnumber the KV heads store copies. With MLA, one rank stores for all."""
    heads = config.count(*_HEAD_KEYS)
    kv_lora_rank = config.count("kv_lora_rank", default=0)
    if kv_lora_rank:
        return kv_lora_rank + config.count("qk_rope_head_dim", default=0)

    kv_heads = _block_kv_heads(config, layer) if config.get("block_configs") else _kv_heads(config)
    if not kv_heads:
        return 0
    key_dim = config.count("head_dim", "kv_channels", "attention_head_dim", default=_hidden_size(config) // heads)
    # Some models give another shape to their layers with a window, and some to those with full attention.
    if has_window:
        kv_heads = config.count("swa_num_key_value_heads", default=kv_heads)
        key_dim = config.count("swa_head_dim", default=key_dim)
        value_dim = config.count("swa_v_head_dim", "v_head_dim", default=key_dim)
    else:
        if config.get("attention_k_eq_v") is not False:
            kv_heads = config.count("num_global_key_value_heads", default=kv_heads)
        key_dim = config.count("global_head_dim", default=key_dim)
        value_dim = config.count("v_head_dim", default=key_dim)
    return max(kv_heads, tensor_parallel) * (key_dim + value_dim)


def _block_kv_heads(config: ModelConfig, layer: int) -> int:
    """From `block_configs`, in which a Nemotron model describes each layer. 0 if the layer has no attention."""
    match config.get("block_configs"):
        case list(blocks) if layer < len(blocks):
            block = blocks[layer]
        case _:
            block = None
    match block:
        case {"attention": {"no_op": True} | {"replace_with_linear": True}}:
            return 0
        case {"attention": {"n_heads_in_group": int(group_heads)}} if group_heads > 0:
            return config.count(*_HEAD_KEYS) // group_heads
    raise _uneven_layers("block_configs")


def _uneven_layers(key: str) -> SetupError:
    return SetupError(f"The model's layers differ in shape ({key}), and kvgrid plan cannot size those from a config.")


def _default_kv_dtype(config: ModelConfig) -> str:
    """What vLLM picks on a GPU. FP8 weights alone leave the KV at 16 bits, and float32 weights are cast down."""
    quantization = config.section("quantization_config", "compression_config")
    if isinstance(quantization.get("quantization"), dict):
        quantization = quantization | quantization["quantization"]
    algorithm = str(quantization.get("kv_cache_quant_algo")).lower()
    if algorithm in _QUANTISED_DTYPES:
        return algorithm
    match quantization.get("kv_cache_scheme"):
        case {"num_bits": 8}:
            return "fp8"
        case {"num_bits": 4, "type": "float"}:
            return "nvfp4"
    return "float16" if config.get("dtype", "torch_dtype") == "float16" else "bfloat16"
