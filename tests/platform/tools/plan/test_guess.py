import pytest

from kvgrid.tools.plan.guess import guess_kv_shape
from kvgrid_cache.types.errors import SetupError

GQA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32}
MLA = {"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128, "num_hidden_layers": 61}
MLA |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}
GEMMA = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
LAYER = 2 * 8 * 128 * 2
UNCOUNTED = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
OWN_WINDOW_SHAPE = UNCOUNTED | {"head_dim": 96, "v_head_dim": 64, "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0]}
OWN_WINDOW_SHAPE |= {"swa_num_key_value_heads": 4, "swa_head_dim": 96, "swa_v_head_dim": 64}
BLOCKS = [
    {"attention": {"no_op": False, "n_heads_in_group": 2}},
    {"attention": {"no_op": True, "n_heads_in_group": None}},
    {"attention": {"no_op": False, "replace_with_linear": True, "n_heads_in_group": None}},
    {"attention": {"no_op": False, "n_heads_in_group": 8}},
]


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
        (MLA, {"kv_dtype": "fp8", "tensor_parallel": 8}, 61 * 576, 0),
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
        # Layers with a window are marked in many ways, and may have a shape of their own.
        (OWN_WINDOW_SHAPE | {"sliding_window": 128}, {}, 1280, 5120),
        (OWN_WINDOW_SHAPE | {"sliding_window_size": 128, "swa_head_dim": 32, "swa_v_head_dim": 16}, {}, 1280, 1536),
        (OWN_WINDOW_SHAPE | {"sliding_window": 128}, {"tensor_parallel": 4}, 2560, 5120),
        (GQA | {"sliding_window": 128, "sliding_window_pattern": "LLLG"}, {}, 8 * LAYER, 24 * LAYER),
        (GQA | {"sliding_window": 128, "model_type": "gpt_oss"}, {}, 16 * LAYER, 16 * LAYER),
        (GEMMA | {"per_layer_config": {"05": {"head_dim": 512}, "11": {"head_dim": 512}}}, {}, 7 * 4096, 29 * 4096),
        (GEMMA | {"num_global_key_value_heads": 1, "attention_k_eq_v": False}, {}, 5 * 4096, 29 * 4096),
        (GQA | {"attention_chunk_size": 8192, "layer_types": ["chunked_attention"] * 32}, {}, 32 * LAYER, 0),
        # A config that lists its layers need not count them.
        (UNCOUNTED | {"layers_block_type": ["mamba", "moe", "attention", "moe"]}, {}, 512, 0),
        (UNCOUNTED | {"hybrid_override_pattern": "M-*EM*"}, {}, 2 * 512, 0),
        (UNCOUNTED | {"attn_type_list": [0, 0, 1]}, {}, 512, 0),
        (UNCOUNTED | {"block_configs": BLOCKS}, {}, (4 + 1) * 256, 0),
        (UNCOUNTED | {"block_configs": BLOCKS}, {"tensor_parallel": 2}, (4 + 2) * 256, 0),
        # The checkpoint may quantise the KV.
        (GQA | {"compression_config": {"kv_cache_scheme": {"num_bits": 8}}}, {}, 64 << 10, 0),
        (GQA | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, {}, 36 << 10, 0),
        (GQA | {"quantization_config": {"kv_cache_quant_algo": "FP8"}}, {"kv_dtype": "bfloat16"}, 128 << 10, 0),
    ],
)
def test_bytes_per_token(config, options, full, windowed):
    shape = guess_kv_shape(config, "", **options)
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
        (GQA | {"block_configs": BLOCKS}, "differ in shape"),
        (GQA | {"compress_ratios": [4, 128]}, "differ in shape"),
        (GQA | {"hybrid_layer_pattern": [0, 2]}, "layers of the kind '2'"),
        (UNCOUNTED, "has no num_hidden_layers"),
    ],
)
def test_a_config_that_says_too_little_is_refused(config, message):
    with pytest.raises(SetupError, match=message):
        guess_kv_shape(config, "")


def test_it_names_the_keys_that_it_does_not_know_and_that_may_change_the_size():
    suspect = {"cla_share_factor": 2, "kv_source_layers": [0], "local_layer_ids": [1], "total_ut_steps": 4}
    harmless = {
        "attention_bias": False,
        "layer_norm_eps": 1e-5,
        "moe_layer_freq": 1,
        "use_cache": True,
        "vocab_size": 9,
    }
    per_layer = {"per_layer_config": {"3": {"head_dim": 64, "window_length": 4}}}
    config = {"text_config": GQA | suspect | harmless | per_layer | {"attn_config": None}}
    assert guess_kv_shape(config, "Why.").guess == ("Why.", [*suspect, "window_length"])


@pytest.mark.parametrize("config", [GQA, MLA, GEMMA, OWN_WINDOW_SHAPE])
def test_it_does_not_name_the_keys_that_it_reads(config):
    assert guess_kv_shape(config, "").guess.unknown_keys == []


@pytest.mark.parametrize(
    ("members", "feature"),
    [
        ({"quantization_config": {"kv_cache_quant_algo": "FP8"}}, None),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "a quantised KV cache in nvfp4"),
        ({"index_topk": 2048, "architectures": ["DeepseekV32ForCausalLM"]}, None),
        ({"index_topk": 2048, "architectures": ["NovelForCausalLM"]}, "this model's sparse attention"),
    ],
)
def test_it_says_which_models_bypass_the_cache(members, feature):
    bypass = guess_kv_shape(MLA | members, "").bypass
    assert feature in bypass if feature else bypass is None
