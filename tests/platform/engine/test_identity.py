"""What changes a model's namespace, and what turns the cache off, judged on vLLM's own resolved config."""

import copy
import shutil
from functools import partial

import pytest

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.environment import prepare_process
from kvgrid.weights import digest_files, model_files
from kvgrid_cache.types.keys import namespace_digest
from tests.models import make_tiny_llama

pytestmark = pytest.mark.e2e
LAYOUT = {"slot": [16, 16, 16384, 1], "kv_dtype": "float32"}
SLIDING = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVGRID_PORTABLE_CPU", "1")
        prepare_process(on_gpu=False)
        yield make_tiny_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def long_llama(model):
    return engine_arguments(model, {"hf_overrides": {"max_position_embeddings": 65536}}).create_engine_config()


def engine_arguments(folder, flags):
    from vllm import AsyncEngineArgs

    from kvgrid.engine.arguments import parse_arguments

    return AsyncEngineArgs.from_cli_args(parse_arguments(ModelSettings(model=str(folder), engine_args=flags)))


def namespace(folder, layout=LAYOUT, **flags):
    from kvgrid.engine.identity import cache_identity

    weights = digest_files(model_files(ModelSettings(model=str(folder))), None)
    return namespace_digest(cache_identity(engine_arguments(folder, flags).create_engine_config(), layout, weights))


def bypass(folder, caching="proved", **flags):
    from kvgrid.engine.bypass import engine_bypass

    arguments = engine_arguments(folder, flags)
    return engine_bypass(arguments, arguments.create_model_config(), caching)


def test_each_thing_that_decides_the_bytes_changes_the_namespace(model, tmp_path):
    namespaces = [
        namespace(model),
        namespace(make_tiny_llama(tmp_path / "weights", seed=1)),
        namespace(make_tiny_llama(tmp_path / "config", rms_norm_eps=1e-3)),
        namespace(model, hf_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        namespace(model, dtype="bfloat16"),
        namespace(model, tensor_parallel_size=2),
        namespace(model, mamba_ssm_cache_dtype="float16"),
        namespace(model, LAYOUT | {"slot": [32, 8, 32768, 1]}),
        namespace(model, load_format="dummy", seed=1),
        namespace(model, load_format="dummy", seed=2),
    ]
    assert len(set(namespaces)) == len(namespaces)


def test_a_path_a_name_and_scheduling_flags_do_not(model, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    assert namespace(moved, served_model_name="other", max_model_len=512, max_num_seqs=3) == namespace(model)


def test_what_is_not_proved_bypasses_the_cache(model, tmp_path):
    assert bypass(model) is bypass(model, tensor_parallel_size=2) is None
    assert bypass(make_tiny_llama(tmp_path, **SLIDING)) is None
    assert "quantised KV" in bypass(model, kv_cache_dtype="fp8_per_token_head")
    assert bypass(model, data_parallel_size=2) is None
    assert "context parallelism" in bypass(model, decode_context_parallel_size=2)
    assert "speculative" in bypass(model, speculative_config={"method": "ngram_gpu", "num_speculative_tokens": 2})


def test_the_user_may_opt_in_to_what_is_unproved_but_not_to_what_cannot_work(model):
    assert bypass(model, "unproved", kv_cache_dtype="fp8_per_token_head") is None
    assert "cannot cache" in bypass(model, "unproved", data_parallel_size=2, data_parallel_backend="ray")
    assert "`caching` is none" in bypass(model, "none")


@pytest.mark.parametrize(
    ("asked_length", "generation", "is_tuned"),
    [
        (65536, {}, True),
        (32768, {}, False),
        (-1, {}, True),
        (32768, {"attn_temperature_tuning": True}, True),
        (65536, {"attn_temperature_tuning": False}, False),
    ],
)
def test_llama_4_is_keyed_by_the_temperature_tuning_that_its_worker_chooses(
    long_llama, asked_length, generation, is_tuned
):
    from kvgrid.engine.identity import cache_identity

    config = copy.deepcopy(long_llama)
    model = config.model_config
    model.hf_text_config.model_type = "llama4_text"
    model.hf_text_config.attn_temperature_tuning = True
    model.override_generation_config = generation
    model.original_max_model_len = asked_length
    model.max_model_len = 4096 if asked_length == -1 else asked_length  # as vLLM fits it to the KV cache
    assert cache_identity(config, LAYOUT, {})["attn_temperature_tuning"] is is_tuned


def test_a_models_own_runtime_env_is_in_its_identity_and_its_credentials_are_not(model):
    from kvgrid.engine.identity import cache_identity

    config = engine_arguments(model, {}).create_engine_config()
    identity = partial(cache_identity, config, LAYOUT, {}, {})
    assert identity({"env_vars": {"HF_TOKEN": "hf_1", "AWS_ACCESS_KEY_ID": "a"}}) == identity({}) == identity()
    assert identity({"env_vars": {"VLLM_PLUGINS": "mine"}}) != identity() != identity({"pip": ["mine==1"]})
