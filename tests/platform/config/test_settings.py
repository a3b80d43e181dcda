import copy

import pytest

from kvgrid.config.engine_flags import without_token
from kvgrid.config.settings import Settings
from kvgrid_cache.types.errors import SetupError

MODELS = {"models": [{"model": "org/model"}]}


def with_model(**fields):
    return {"models": [{"model": "org/model", **fields}]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "models: Field required"),
        (MODELS | {"cahce": {}}, "did you mean 'cache'"),
        (MODELS | {"cache": {"dram": "lots"}}, "cache.dram: 'lots' is not a size"),
        (MODELS | {"cache": {"dram": 2}}, "is its unit missing"),
        (MODELS | {"cache": {"disk": -1}}, "cache.disk"),
        (MODELS | {"cache": {"dirs": ["a", "a"]}}, "a directory twice"),
        (MODELS | {"cache": {"transport": "rdma"}}, "cache.transport: .*'nixl'"),
        (MODELS | {"redis_url": "localhost:6379"}, "redis://"),
        ({"models": MODELS["models"] * 2}, "two models are served as 'org/model'"),
        (with_model(replicas=0), "models.0.replicas"),
        (with_model(engine_args={"prefix_caching_hash_algo": "sha256"}), "cache keys need sha256_cbor"),
        (with_model(engine_args=["-tp", "two"]), "invalid int value: 'two'"),
        (with_model(model_id="chat"), "unknown key 'model_id'; .* is `alias` here.*kvgrid convert"),
        ({"llm_configs": []}, "unknown key 'llm_configs'; .*`models`.*kvgrid convert"),
        ({"models": [{"model": "a", "alias": "b"}, {"model": "b"}]}, "two models are served as 'b'"),
        (with_model(device="cpu", accelerator_type="L4"), "accelerator_type cannot be set with `device: cpu`"),
        (with_model(gpu_fraction=0.5, engine_args=["-tp", "2"]), "gpu_fraction is for a replica on one GPU"),
        (with_model(gpu_fraction=50), "models.0.gpu_fraction"),
        (with_model(max_ongoing_requests=True), "max_ongoing_requests: must be a number"),
        (with_model(runtime_env={"env_vars": {"A": 1}}), "env_vars.A must be text"),
        (with_model(runtime_env={"env_vars": {"VLLM_API_KEY": "k"}}), "no effect on one model; set KVGRID_API_KEY"),
        (with_model(engine_args={"config": "absent.yaml"}), "Cannot read /.*/absent.yaml"),
        (with_model(engine_args={"max_model_len": 8, "max-model-len": 9}), "max-model-len are the same argument"),
        (with_model(engine_args=["-dp=0"]), "--data-parallel-size: must be 1 or more"),
        (with_model(engine_args={"served_model_name": ""}), "to mean no name"),
        (MODELS | {"tenants": {"a": {"models": "org/modle"}}}, "tenants.a.models: .*did you mean 'org/model'"),
        (MODELS | {"tenants": {"a": {"models": []}}}, "tenants.a.models"),
        (MODELS | {"tenants": {"a": {"tokens_per_minute": 0}}}, "tenants.a.tokens_per_minute"),
        (MODELS | {"responses": {"lifetime": "1 week"}}, "responses.lifetime: .*not a length of time"),
        (MODELS | {"responses": {"size": 5}}, "is its unit missing"),
    ],
)
def test_a_bad_setting_is_named(arguments, message):
    with pytest.raises(SetupError, match=message):
        Settings.parse(arguments)


@pytest.mark.parametrize(("autoscaling", "least"), [(None, 3), ({}, 1), ({"min_replicas": 0}, 0)])
def test_autoscaling_takes_the_place_of_replicas(autoscaling, least):
    (model,) = Settings.parse({"models": [{"model": "m", "replicas": 3, "autoscaling": autoscaling}]}).models
    assert model.least_replicas == least


def test_every_problem_is_named_at_once():
    model = {"model": "m", "replcas": 2, "threads": 0, "engine_args": {"host": "a", "port": 1}}
    with pytest.raises(SetupError) as raised:
        Settings.parse({"models": [model], "cahce": {}, "limts": {}, "cache": {"dram": 1, "daily_writes": 2}})
    for expected in ("'replicas'", "0.threads", "--host", "--port", "'cache'", "'limits'", "dram is", "writes is"):
        assert expected in str(raised.value)


@pytest.mark.parametrize(("given", "warned"), [({"replicas": 1}, True), ({}, False)])
def test_replicas_beside_autoscaling_is_accepted_with_a_warning_that_a_dump_keeps(given, warned):
    settings = Settings.parse(with_model(autoscaling={"max_replicas": 2}, **given))
    assert bool(settings.warnings) == warned
    assert Settings.parse(settings.model_dump()).warnings == settings.warnings


def test_a_tenant_may_name_any_alias_or_adapter():
    adapters = ["sql=/a", {"name": "law", "path": "/b"}]
    arguments = with_model(alias=["chat", "old"], engine_args={"served_model_name": "x", "lora_modules": adapters})
    settings = Settings.parse(arguments | {"tenants": {"a": {"models": ["old", "x", "sql", "law"]}}})
    assert settings.models[0].names == ["chat", "old", "x"]


@pytest.mark.parametrize("key", [{"accelerator_type": "L4"}, {"gpu_fraction": 0.5}])
def test_asking_for_a_kind_or_part_of_a_gpu_asks_for_a_gpu(key):
    assert Settings.parse(with_model(**key)).models[0].device == "cuda"


def test_redis_comes_from_the_environment_unless_the_config_names_one():
    environment = {"KVGRID_REDIS_URL": "redis://:hunter2@a\n"}
    assert Settings.parse(MODELS).with_redis_from(environment).redis_url == "redis://:hunter2@a"
    assert Settings.parse(MODELS | {"redis_url": "redis://b"}).with_redis_from(environment).redis_url == "redis://b"
    assert Settings.parse(MODELS).with_redis_from({"KVGRID_REDIS_URL": ""}).redis_url is None
    with pytest.raises(SetupError, match=r"KVGRID_REDIS_URL must start with [^@]*$"):
        Settings.parse(MODELS).with_redis_from({"KVGRID_REDIS_URL": ":hunter2@a"})


def test_the_flags_in_vllms_config_file_count_as_given(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text("served-model-name: chat\ntensor_parallel_size: 4\nmiddleware: []")
    (model,) = Settings.parse(with_model(engine_args={"tensor_parallel_size": 2, "config": str(file)})).models
    assert (model.names, model.flags.gpus, len(model.engine_args)) == (["chat"], 2, 3)
    file.write_text("port: 1")
    with pytest.warns(UserWarning, match="port has no effect"):
        assert Settings.parse(with_model(engine_args=["--config", str(file)])).models[0].engine_args == []
    file.write_text("api-key: secret")
    with pytest.raises(SetupError, match="--api-key cannot be passed"):
        Settings.parse(with_model(engine_args=["--config", str(file)]))


def test_settings_from_an_earlier_release_get_the_defaults_of_newer_keys():
    (model,) = Settings.parse(MODELS).models
    state = copy.deepcopy(model.__getstate__())
    del state["__dict__"]["alias"]
    received = object.__new__(type(model))
    received.__setstate__(state)
    assert received.names == ["org/model"]


def test_secrets_stay_out_of_messages():
    with pytest.raises(SetupError) as raised:
        Settings.parse(MODELS | {"redis_url": "redis://:hunter2@host:port"})
    settings = Settings.parse(MODELS | {"redis_url": "redis://:hunter2@host", "api_key": "hunter2"})
    assert "hunter2" not in f"{raised.value} {settings!r}"


@pytest.mark.parametrize("flags", [["--hf-token", "hunter2"], ["--hf_token=hunter2"], ["--hf-tok", "hunter2"]])
def test_the_token_is_left_out_in_every_spelling(flags):
    assert without_token(["--seed=1", *flags, "-tp", "2"]) == ["--seed=1", "-tp", "2"]


def test_engine_arguments_become_vllms_flags():
    arguments = {"tensor_parallel_size": 2, "enforce-eager": True, "enable_lora": False, "hf_overrides": {"a": 1}}
    (model,) = Settings.parse(with_model(engine_args=arguments | {"served_model_name": ["x", "y"]})).models
    assert model.engine_args[:4] == [
        "--tensor-parallel-size=2",
        "--enforce-eager",
        "--no-enable-lora",
        '--hf-overrides={"a": 1}',
    ]
    assert (model.flags.gpus, model.names) == (2, ["x", "y"])
