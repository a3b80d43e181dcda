"""Finds the keys of a model's config that may make a guess of its KV size wrong."""

import re

from kvgrid.tools.plan.model_config import ModelConfig

_UNDERSTOOD_KEYS = frozenset(
    {
        # How many layers there are, and of which kinds.
        "num_hidden_layers",
        "n_layer",
        "n_layers",
        "num_layers",
        "layer_types",
        "layers_block_type",
        "hybrid_layer_pattern",
        "hybrid_override_pattern",
        "attn_type_list",
        "attn_layer_indices",
        "attn_layer_offset",
        "attn_layer_period",
        "full_attn_idxs",
        "full_attention_interval",
        "num_kv_shared_layers",
        "block_configs",
        "per_layer_config",
        # Windows.
        "sliding_window",
        "sliding_window_size",
        "sliding_window_pattern",
        "use_sliding_window",
        "max_window_layers",
        "attention_chunk_size",
        # The shape of a layer's KV.
        "num_attention_heads",
        "n_head",
        "n_heads",
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "num_attention_groups",
        "num_global_key_value_heads",
        "attention_k_eq_v",
        "head_dim",
        "attention_head_dim",
        "kv_channels",
        "v_head_dim",
        "global_head_dim",
        "swa_num_key_value_heads",
        "swa_head_dim",
        "swa_v_head_dim",
        "kv_lora_rank",
        "qk_rope_head_dim",
        # These do not change the KV size, whatever their names suggest.
        "use_cache",
        "cache_implementation",
        "swa_num_attention_heads",
        "qk_head_dim",
        "qk_nope_head_dim",
        "index_topk",
        "index_n_heads",
        "chunk_size",
        "chunk_size_feed_forward",
        "add_cross_attention",
        "pruned_heads",
    }
)
_SUSPECT_NAME = re.compile(
    r"(^|_)(kv|key_value|heads?|attn|attention|window|swa|sliding|layers?|cache|mla|cla|latent|compress(ion)?"
    r"|index(er)?|pattern|hybrid|chunk|loops?|ut_steps|block_types?)(_|$)"
)
"""Matches a name with a word that describes attention, or the arrangement of layers."""
_HARMLESS_NAME = re.compile(
    r"(^|_)(dropout|pdrop|bias|norm|layernorm|eps|epsilon|rope|theta|scale|scalar|multiplier|softcapping|softmax"
    r"|temperature|gate|sinks?|impl|implementation|moe|mlp|ffn|dense|experts?|lm|token|input|vision|audio|mtp|nextn"
    r"|mamba|ssm|linear)(_|$)"
)
"""Matches a name with a word for something else: arithmetic, the feed-forward layers, an encoder, a recurrent state."""


def unknown_keys(config: ModelConfig) -> list[str]:
    """Judges by the names alone, so it may name a harmless key, or miss a key with an unusual name."""
    names = set(config)
    for overrides in config.section("per_layer_config").values():
        if isinstance(overrides, dict):
            names.update(overrides)
    return sorted(name for name in names - _UNDERSTOOD_KEYS if _may_change_kv_size(name.lower()))


def _may_change_kv_size(name: str) -> bool:
    return bool(_SUSPECT_NAME.search(name)) and not _HARMLESS_NAME.search(name)
