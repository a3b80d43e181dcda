"""Where the proofs of tests/large_models/ end. That folder checks that each of its models is cached."""

import json

import pytest

from kvgrid.config.settings import ModelSettings
from tests.models import LLAMA_CONFIG

pytestmark = pytest.mark.e2e

LAYOUT = {"regular": True, "kinds": ["AttentionSpec", "FullAttentionManager"], "kv_dtype": "float32"}


@pytest.fixture
def verdict(portable_cpu, tiny_llama):
    from vllm import AsyncEngineArgs

    from kvgrid.engine.arguments import parse_arguments, resolve_model
    from kvgrid.engine.bypass import engine_bypass

    def judge(folder=tiny_llama, caching="proved", **flags):
        arguments = AsyncEngineArgs.from_cli_args(parse_arguments(ModelSettings(model=str(folder), engine_args=flags)))
        drafting = json.dumps(arguments.speculative_config)
        reason = engine_bypass(arguments, resolve_model(arguments), caching)
        assert json.dumps(arguments.speculative_config) == drafting  # the engine is yet to start with them
        return reason

    return judge


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, None),
        ({"kv_cache_dtype": "int8_per_token_head"}, "a draft's quantised KV cache in int8_per_token_head"),
        ({"draft_load_config": {"load_format": "tensorizer"}}, "a draft's load format tensorizer"),
    ],
)
def test_a_draft_model_is_found_without_a_method_and_its_own_settings_count(verdict, tiny_llama, options, reason):
    found = verdict(speculative_config={"model": str(tiny_llama), "num_speculative_tokens": 2} | options)
    assert reason in found if reason else found is None


@pytest.mark.long  # vLLM starts a process to inspect each new class of model
@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_a_drafter_beside_recurrent_layers_is_unproved(verdict, tmp_path, method):
    """vLLM then keeps more states, to undo rejected tokens, and no test restores those."""
    hybrid = {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "num_nextn_predict_layers": 1,
    }
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_CONFIG | hybrid))
    assert verdict(tmp_path) is None
    drafting = {"speculative_config": {"method": method, "num_speculative_tokens": 1}}
    assert "not proved correct for speculative decoding with recurrent layers" in verdict(tmp_path, **drafting)
    assert verdict(tmp_path, caching="unproved", **drafting) is None


def test_only_the_proved_models_sparse_attention_is_cached(verdict, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_CONFIG | {"index_topk": 64}))
    assert "this model's sparse attention" in verdict(tmp_path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"kv_dtype": "fp8_e4m3"}, None),
        ({"kv_dtype": "nvfp4"}, "a quantised KV cache in nvfp4"),
        ({"kv_dtype": "fp8_per_token_head"}, "a quantised KV cache in fp8_per_token_head"),
        ({"kinds": ["DFlashSlidingWindowManager"]}, "vLLM's DFlashSlidingWindowManager"),
    ],
)
def test_the_layout_shows_what_a_checkpoint_turned_on(portable_cpu, changes, reason):
    from kvgrid.engine.bypass import layout_bypass

    found = layout_bypass(LAYOUT | changes, "proved")
    assert reason in found if reason else found is None
    assert layout_bypass(LAYOUT | changes, "unproved") is None
