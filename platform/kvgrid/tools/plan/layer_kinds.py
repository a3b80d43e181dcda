"""Reads from a model's config which of its layers have full attention, a window, a recurrent state or none."""

from enum import Enum, auto

from kvgrid.tools.plan.model_config import ModelConfig
from kvgrid_cache.types.errors import SetupError


class Kind(Enum):
    """What a layer keeps of a sequence."""

    FULL = auto()
    WINDOW = auto()
    RECURRENT = auto()
    STATELESS = auto()


_KIND_BY_NAME = {
    "full_attention": Kind.FULL,
    "attention": Kind.FULL,
    "indexed_attention": Kind.FULL,
    "deepseek_sparse_attention": Kind.FULL,
    "hybrid": Kind.FULL,
    "chunked_attention": Kind.FULL,  # vLLM stores every chunk of these layers
    "sliding_attention": Kind.WINDOW,
    "recurrent": Kind.RECURRENT,
    "mamba": Kind.RECURRENT,
    "linear_attention": Kind.RECURRENT,
    "conv": Kind.RECURRENT,
    "mlp": Kind.STATELESS,
    "moe": Kind.STATELESS,
}
_LAYER_LISTS = {
    "layer_types": _KIND_BY_NAME,
    "layers_block_type": _KIND_BY_NAME,
    "hybrid_layer_pattern": {"0": Kind.FULL, "1": Kind.WINDOW},
    "attn_type_list": {"0": Kind.RECURRENT, "1": Kind.FULL},
    "hybrid_override_pattern": {"*": Kind.FULL, "M": Kind.RECURRENT, "-": Kind.STATELESS, "E": Kind.STATELESS},
}
"""The keys that have an item or a letter for each layer, and what those mean."""
_KIND_BY_PATTERN_LETTER = {"G": Kind.FULL, "L": Kind.WINDOW}
_FULL_ATTENTION_PERIODS = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "cohere2": 4}
"""By model type: one layer in so many has full attention. These models' configs may leave the number out."""


def layer_kinds(config: ModelConfig) -> list[Kind]:
    """The kinds of the layers, without the last ones if those share the KV of earlier layers."""
    kinds = _listed_kinds(config) or _kinds_by_rule(config)
    sharing_layers = config.count("num_kv_shared_layers", default=0)
    return kinds[: max(0, len(kinds) - sharing_layers)]


def window_tokens(config: ModelConfig) -> int:
    """0 if the model has no window."""
    if config.get("use_sliding_window") is False:
        return 0
    return config.count("sliding_window", "sliding_window_size", default=0)


def _listed_kinds(config: ModelConfig) -> list[Kind] | None:
    """A config that lists its layers need not count them."""
    for key, kind_by_item in _LAYER_LISTS.items():
        items = config.get(key)
        if isinstance(items, list | str):
            return [_look_up(str(item), kind_by_item) for item in items]
    return None


def _look_up(item: str, kind_by_item: dict[str, Kind]) -> Kind:
    if item not in kind_by_item:
        raise SetupError(f"The model has layers of the kind {item!r}, which kvgrid plan cannot size.")
    return kind_by_item[item]


def _kinds_by_rule(config: ModelConfig) -> list[Kind]:
    """Tries each rule by which a config may describe its layers, the most explicit first."""
    layer_count = config.layer_count()
    layers = range(layer_count)

    nested_indexes = config.section("linear_attn_config").get("full_attn_layers")
    attention_indexes = config.get("attn_layer_indices", "full_attn_idxs", default=nested_indexes)
    if isinstance(attention_indexes, list):
        return [Kind.FULL] * len(attention_indexes) + [Kind.RECURRENT] * (layer_count - len(attention_indexes))

    attention_period = config.count("full_attention_interval", "attn_layer_period", default=0)
    if attention_period:
        offset = config.get("attn_layer_offset", default=attention_period - 1)
        return [Kind.FULL if layer % attention_period == offset else Kind.RECURRENT for layer in layers]

    known_period = _FULL_ATTENTION_PERIODS.get(str(config.get("model_type")))
    pattern = config.get("sliding_window_pattern", default=known_period)
    if isinstance(pattern, int) and pattern > 0:
        return [Kind.WINDOW if (layer + 1) % pattern else Kind.FULL for layer in layers]
    if isinstance(pattern, list | str) and pattern:
        return [_look_up(str(pattern[layer % len(pattern)]), _KIND_BY_PATTERN_LETTER) for layer in layers]

    first_window_layer = config.count("max_window_layers", default=0) if window_tokens(config) else layer_count
    return [Kind.WINDOW if layer >= first_window_layer else Kind.FULL for layer in layers]
