import pytest

from kvgrid.tools.plan.kv_shape import kv_shape
from kvgrid_cache.types.errors import SetupError

GQA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32}
MLA = {"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128, "num_hidden_layers": 61}
MLA |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}
GEMMA = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
LAYER = 2 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("config", "options", "full", "windowed"),
    [
        (GQA, {}, 128 << 10, 0),
        (GQA | {"num_key_value_heads": None}, {}, 512 << 10, 0),
        (GQA | {"head_dim": 64}, {}, 64 << 10, 0),
        (GQA, {"kv_dtype": "fp8"}, 64 << 10, 0),
        (GQA | {"quantization_config": {"quant_method": "fp8"}}, {}, 128 << 10, 0),
        (GQA | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, {}, 64 << 10, 0),
        (GQA, {"tensor_parallel": 8}, 128 << 10, 0),
        (GQA, {"tensor_parallel": 16}, 256 << 10, 0),
        (MLA, {}, 61 * 576 * 2, 0),
        (MLA, {"kv_dtype": "fp8", "tensor_parallel": 8}, 61 * 576 * 8, 0),
        (GQA | {"sliding_window": 4096}, {}, 0, 32 * LAYER),
        (GQA | {"sliding_window": 4096, "use_sliding_window": False}, {}, 32 * LAYER, 0),
        (
            GQA | {"sliding_window": 4096, "use_sliding_window": True, "max_window_layers": 28},
            {},
            28 * LAYER,
            4 * LAYER,
        ),
        (
            GQA | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 16},
            {},
            16 * LAYER,
            16 * LAYER,
        ),
        ({"text_config": GEMMA}, {}, 5 * 4096, 29 * 4096),
        (GQA | {"full_attention_interval": 4}, {}, 8 * LAYER, 0),
        (GQA | {"attn_layer_indices": [9, 18, 27]}, {}, 3 * LAYER, 0),
        (MLA | {"linear_attn_config": {"full_attn_layers": [4, 8]}}, {}, 2 * 576 * 2, 0),
        (GQA | {"num_key_value_heads": None, "multi_query_group_num": 2}, {}, 32 << 10, 0),
        (GQA | {"quantization_config": {"quantization": {"kv_cache_quant_algo": "FP8"}}}, {}, 64 << 10, 0),
        (GEMMA | {"global_head_dim": 512, "num_global_key_value_heads": 1}, {}, 5 * 2048, 29 * 4096),
        ({"n_embd": 768, "n_head": 12, "n_layer": 12}, {"kv_dtype": "float32"}, 12 * 2 * 768 * 4, 0),
    ],
)
def test_bytes_per_token(config, options, full, windowed):
    shape = kv_shape(config, **options)
    assert (shape.full_bytes_per_token, shape.window_bytes_per_token) == (full, windowed)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "has no hidden_size"),
        (GQA | {"num_attention_heads": 0}, "num_attention_heads = 0"),
        (GQA | {"num_hidden_layers": "32"}, "not a positive whole number"),
        (GQA | {"layer_types": ["mamba"] * 32}, "no attention layers"),
        (GQA | {"layer_types": ["novel"] * 32}, "layers of the kind 'novel'"),
        (GQA | {"block_configs": [{}]}, "differ in shape"),
    ],
)
def test_a_config_that_says_too_little_is_refused(config, message):
    with pytest.raises(SetupError, match=message):
        kv_shape(config)
