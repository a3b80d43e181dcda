"""How many bytes of KV a token takes, from a model's config.json."""

from typing import NamedTuple

from kvgrid.tools.plan.model_config import ModelConfig
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}

# The names that configs give to the kinds of layers.
_WINDOW_KINDS = ("sliding_attention", "chunked_attention")
_FULL_KINDS = ("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention", "hybrid")
_RECURRENT_KINDS = ("recurrent", "mamba", "linear_attention", "conv")
_STATELESS_KINDS = ("mlp", "moe")

_KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "num_attention_groups", "multi_query_group_num")
_PER_LAYER_SHAPE_KEYS = ("block_configs", "compress_ratios", "per_layer_config")
_FULL_ATTENTION_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "llama4_text": 4}
"""By model type: one layer in so many has full attention. These models' configs may leave the number out."""


class KvShape(NamedTuple):
    """Describes the size of a model's KV, for all ranks together, as a chunk holds it."""

    attention: str
    """MHA, GQA or MLA."""
    kv_dtype: str
    hidden_size: int
    full_bytes_per_token: int
    """Of the layers with full attention."""
    window_bytes_per_token: int
    """Of the layers that keep only the last `window_tokens` of a sequence."""
    window_tokens: int | None
    bypassed: bool
    """Whether kvgrid serves this model without its tiers by default."""
    notes: list[str]
    """Sentences for the user about what the sizes leave out."""

    @property
    def bytes_per_token(self) -> int:
        return self.full_bytes_per_token + self.window_bytes_per_token


class _Attention(NamedTuple):
    """The kind of attention, and the number of KV values that one layer stores for one token."""

    name: str
    full_layer_values: int
    window_layer_values: int


def kv_shape(config_json: JsonObject, kv_dtype: str = "auto", tensor_parallel: int = 1) -> KvShape:
    """Raises SetupError if the config says too little, or has layers whose size is unknown."""
    config = ModelConfig(config_json)
    for key in _PER_LAYER_SHAPE_KEYS:
        if config.get(key):
            raise SetupError(f"The model's layers differ in shape ({key}), and kvgrid plan cannot size those.")
    hidden_size = config.count("hidden_size", "n_embd", "d_model")
    attention = _attention(config, hidden_size, tensor_parallel)
    dtype = _default_kv_dtype(config) if kv_dtype == "auto" else kv_dtype
    window_tokens = _window_tokens(config)

    kinds = _layer_kinds(config, window_tokens)
    attention_layers = sum(kind in _FULL_KINDS + _WINDOW_KINDS for kind in kinds)
    if not attention_layers:
        raise SetupError("The model has no attention layers, so its cache does not grow with tokens.")
    window_layers = sum(kind in _WINDOW_KINDS for kind in kinds) if window_tokens else 0
    full_layers = attention_layers - window_layers
    recurrent_layers = sum(kind in _RECURRENT_KINDS for kind in kinds)

    notes = []
    if "index_head_dim" in config:
        notes.append("The cache of the sparse-attention indexer is not counted.")
    if recurrent_layers:
        notes.append(f"{recurrent_layers} recurrent layers keep a fixed state per prefix, which is not counted.")
    return KvShape(
        attention=attention.name,
        kv_dtype=dtype,
        hidden_size=hidden_size,
        full_bytes_per_token=full_layers * attention.full_layer_values * _DTYPE_BYTES[dtype],
        window_bytes_per_token=window_layers * attention.window_layer_values * _DTYPE_BYTES[dtype],
        window_tokens=window_tokens if window_layers else None,
        bypassed=dtype == "fp8" or "attention_chunk_size" in config or "index_topk" in config,
        notes=notes,
    )


def _attention(config: ModelConfig, hidden_size: int, tensor_parallel: int) -> _Attention:
    """Counts all ranks together. Ranks that outnumber the KV heads hold copies, and with MLA every rank does."""
    heads = config.count("num_attention_heads", "n_head")
    kv_lora_rank = config.count("kv_lora_rank", default=0)
    if kv_lora_rank:
        values = (kv_lora_rank + config.count("qk_rope_head_dim", default=0)) * tensor_parallel
        return _Attention("MLA", full_layer_values=values, window_layer_values=values)

    is_multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if is_multi_query else config.count(*_KV_HEAD_KEYS, default=heads)
    key_dim = config.count("head_dim", "kv_channels", default=hidden_size // heads)
    value_dim = config.count("v_head_dim", default=key_dim)
    # Some models give their layers with full attention another shape.
    full_key_dim = config.count("global_head_dim", default=key_dim)
    full_kv_heads = config.count("num_global_key_value_heads", default=kv_heads)
    full_value_dim = config.count("v_head_dim", default=full_key_dim)
    return _Attention(
        name="MHA" if kv_heads == heads else "GQA",
        full_layer_values=max(full_kv_heads, tensor_parallel) * (full_key_dim + full_value_dim),
        window_layer_values=max(kv_heads, tensor_parallel) * (key_dim + value_dim),
    )


def _default_kv_dtype(config: ModelConfig) -> str:
    """What vLLM picks on a GPU. FP8 weights alone leave the KV at 16 bits, and float32 weights are cast down."""
    quantization = config.section("quantization_config")
    if isinstance(quantization.get("quantization"), dict):
        quantization = quantization["quantization"]
    if str(quantization.get("kv_cache_quant_algo")).upper() == "FP8":
        return "fp8"
    scheme = quantization.get("kv_cache_scheme")
    if isinstance(scheme, dict) and scheme.get("num_bits") == 8:
        return "fp8"
    return "float16" if config.get("dtype", "torch_dtype") == "float16" else "bfloat16"


def _window_tokens(config: ModelConfig) -> int:
    """0 if the model has no window."""
    if config.get("use_sliding_window") is False:
        return 0
    return config.count("sliding_window", "attention_chunk_size", default=0)


def _layer_kinds(config: ModelConfig, window_tokens: int) -> list[str]:
    """The kinds of the layers, without the last ones if those share the KV of earlier layers."""
    kinds = _all_layer_kinds(config, window_tokens)
    sharing_layers = config.count("num_kv_shared_layers", default=0)
    return kinds[: len(kinds) - sharing_layers]


def _all_layer_kinds(config: ModelConfig, window_tokens: int) -> list[str]:
    """Tries each way in which a config may describe its layers, the most explicit first."""
    layers = config.count("num_hidden_layers", "n_layer", "num_layers")

    listed_kinds = config.get("layer_types", "layers_block_type")
    if isinstance(listed_kinds, list):
        kinds = [str(kind) for kind in listed_kinds]
        unknown = set(kinds).difference(_FULL_KINDS, _WINDOW_KINDS, _RECURRENT_KINDS, _STATELESS_KINDS)
        if unknown:
            raise SetupError(f"The model has layers of the kind {min(unknown)!r}, which kvgrid plan cannot size.")
        return kinds

    nested_indexes = config.section("linear_attn_config").get("full_attn_layers")
    attention_indexes = config.get("attn_layer_indices", "full_attn_idxs", default=nested_indexes)
    if isinstance(attention_indexes, list):
        return ["attention"] * len(attention_indexes) + ["recurrent"] * (layers - len(attention_indexes))

    letters = config.get("hybrid_override_pattern")
    if isinstance(letters, str):
        kind_by_letter = {"*": "attention", "M": "mamba"}
        return [kind_by_letter[letter] for letter in letters if letter in kind_by_letter]

    attention_period = config.count("full_attention_interval", "attn_layer_period", default=0)
    if attention_period:
        offset = config.get("attn_layer_offset", default=attention_period - 1)
        return ["attention" if layer % attention_period == offset else "recurrent" for layer in range(layers)]

    known_period = _FULL_ATTENTION_PERIODS.get(str(config.get("model_type")))
    full_period = config.get("sliding_window_pattern", default=known_period)
    if isinstance(full_period, int) and full_period > 0:
        return ["sliding_attention" if (layer + 1) % full_period else "attention" for layer in range(layers)]

    first_window_layer = config.count("max_window_layers", default=0) if window_tokens else layers
    return ["sliding_attention" if layer >= first_window_layer else "attention" for layer in range(layers)]
