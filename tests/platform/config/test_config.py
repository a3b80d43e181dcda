import pytest
import yaml

from kvgrid.config.settings import Settings
from kvgrid.tools.up.config_file import read_config
from kvgrid.tools.up.overrides import override
from kvgrid.units import parse_size
from kvgrid_cache.types.errors import SetupError

MODELS = {"models": [{"model": "org/model"}]}
CLEAN = "models:\n  - model: org/model\n\ncache:\n  dram: 1GiB\n"


def with_model(**fields):
    return {"models": [{"model": "org/model", **fields}]}


@pytest.mark.parametrize(
    ("written", "size"), [(4096, 4096), ("20GB", 20 * 10**9), ("1.5 GiB", 3 << 29), ("512mib", 1 << 29), ("2T", 2e12)]
)
def test_sizes_read_as_people_type_them(written, size):
    assert parse_size(written) == size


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
        (with_model(engine_args={"kv_transfer_config": {}}), "kvgrid is the engine's KV connector"),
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


def test_options_override_the_file_and_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    file = with_model(engine_args={"seed": 1}, autoscaling={"max_replicas": 4}) | {"cache": {"disk": "1GiB"}}
    settings = override(file, {}, {"dirs": ["c"]}, {"model": "weights", "replicas": 2}, ["--seed=2"])
    (model,) = settings.models
    assert (model.model, model.names, model.autoscaling) == (str(tmp_path / "weights"), ["weights"], None)
    assert model.engine_args[-2:] == ["--seed=1", "--seed=2"]
    assert (settings.cache.dirs, settings.cache.disk) == ([str(tmp_path / "c")], 1 << 30)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(CLEAN, encoding, newline=newline)
    assert read_config(tmp_path / "c.yaml").arguments == yaml.safe_load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must hold a mapping"),
        (CLEAN.encode() + b"cache: {}", "line 6 .* 'cache' is given twice"),
        (b"models:\n\t- a", "line 2 is not valid YAML"),
        (b"# caf\xe9", "not text in UTF-8"),
        (b"applications: []", "one application with `import_path"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        read_config(tmp_path / "c.yaml")
