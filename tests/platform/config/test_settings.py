import pytest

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
    ],
)
def test_a_bad_setting_is_named(arguments, message):
    with pytest.raises(SetupError, match=message):
        Settings.parse(arguments)


@pytest.mark.parametrize(("autoscaling", "least"), [(None, 3), ({}, 1), ({"min_replicas": 0}, 0)])
def test_autoscaling_takes_the_place_of_replicas(autoscaling, least):
    (model,) = Settings.parse({"models": [{"model": "m", "replicas": 3, "autoscaling": autoscaling}]}).models
    assert model.least_replicas == least


def test_secrets_stay_out_of_messages():
    with pytest.raises(SetupError) as raised:
        Settings.parse(MODELS | {"redis_url": "redis://:hunter2@host:port"})
    settings = Settings.parse(MODELS | {"redis_url": "redis://:hunter2@host", "api_key": "hunter2"})
    assert "hunter2" not in f"{raised.value} {settings!r}"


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
