import pytest

from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.tools.up.overrides import override
from kvgrid_cache.types.errors import SetupError


def test_options_override_the_file_and_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    entry = {"model": "org/model", "engine_args": {"seed": 1}, "autoscaling": {"max_replicas": 4}}
    file = {"models": [entry], "cache": {"disk": "1GiB"}}
    settings = override(file, {}, {"dirs": ["c"]}, {"model": "weights", "replicas": 2}, ["--seed=2"])
    (model,) = settings.models
    assert (model.model, model.names, model.autoscaling) == (str(tmp_path / "weights"), ["weights"], None)
    assert model.engine_args[-2:] == ["--seed=1", "--seed=2"]
    assert (settings.cache.dirs, settings.cache.disk) == ([str(tmp_path / "c")], 1 << 30)


def test_vllms_config_file_may_choose_the_model_and_its_name(tmp_path, monkeypatch, recwarn):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    (tmp_path / "vllm.yaml").write_text("model: weights\nserved-model-name: chat\nnnodes: 2\ndata-parallel-size: 2")
    (model,) = override({}, {}, {}, {}, ["--config", "vllm.yaml"], nodes=2).models
    assert (model.model, model.names, model.max_replicas_per_node) == (str(tmp_path / "weights"), ["chat"], None)
    assert not recwarn
    with pytest.warns(UserWarning, match="model has no effect"):
        (model,) = override({}, {}, {}, {"model": "org/other"}, ["--config", "vllm.yaml"]).models
    assert model.model == "org/other"


def test_an_api_key_in_vllms_config_file_is_refused_as_the_flag_is_and_not_shown(tmp_path):
    (tmp_path / "vllm.yaml").write_text("api-key: example-key")
    for flags in (["--api-key", "example-key"], ["--config", str(tmp_path / "vllm.yaml")]):
        with pytest.raises(SetupError, match="--api-key cannot be passed to vLLM") as refusal:
            override({}, {}, {}, {}, flags)
        assert "example-key" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-tp", "two"], "invalid int value"),
        (["--config", "absent.yaml"], "Cannot read /.*/absent.yaml"),
        (["org/model"], "a value that belongs to no flag"),
    ],
)
def test_a_bad_flag_is_refused_before_the_replicas_are_spread(flags, message):
    with pytest.raises(SetupError, match=message):
        override({}, {}, {}, {}, flags, nodes=2)


def test_a_shared_folder_becomes_absolute_and_a_bucket_stays_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert override({}, {}, {"shared": "mount"}, {}, []).cache.shared == str(tmp_path / "mount")
    cache = override({}, {}, {"shared": "s3://kv/a", "shared_size": "2TB"}, {}, []).cache
    assert (cache.shared, cache.shared_size) == ("s3://kv/a", 2 * 10**12)


def test_a_paced_model_keeps_to_its_own_part_of_a_shared_tier(tmp_path):
    pace = named_pace("h200:llama-8b")
    write_model(pace, tmp_path)
    model = {"model": str(tmp_path)}
    cache = override({}, {}, {"shared": "/mount/", "shared_size": "2TB"}, model, []).cache
    assert (cache.shared, cache.shared_size) == ("/mount/paced", pace.shrink(2 * 10**12))
    with pytest.raises(SetupError, match="counts the real model's bytes"):
        override({}, {}, {"shared": "/mount", "shared_size": "2MiB"}, model, [])


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ({"shared": "gs://kv"}, "must be a folder or s3://BUCKET/PREFIX"),
        ({"shared": "s3://"}, "must be a folder or s3://BUCKET/PREFIX"),
        ({"shared": "s3://me:hunter2@kv"}, "goes in AWS_ENDPOINT_URL"),
        ({"shared": "S3://kv"}, "must be a folder or s3://BUCKET/PREFIX"),
        ({"shared": "s3:kv"}, "must be a folder or s3://BUCKET/PREFIX"),
        ({"shared": "nfs-1.example:/export/kv"}, "must be mounted first"),
        ({"shared": " /mount"}, "begin or end with a space"),
        ({"shared": "s3://kv/a "}, "begin or end with a space"),
        ({"shared": "~no-such-user/kv"}, "Cannot use ~no-such-user/kv"),
        ({"shared": ""}, "cache.shared: String should have at least 1"),
        ({"shared": "mount", "shared_size": "100"}, "is its unit missing"),
        ({"shared_size": "1TB"}, "it needs shared"),
    ],
)
def test_a_shared_tier_that_cannot_work_is_refused(cache, message):
    with pytest.raises(SetupError, match=message) as refusal:
        override({}, {}, cache, {}, [])
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("entry", "nodes", "limit"),
    [
        ({"replicas": 3}, 1, None),
        ({"replicas": 3}, 2, 2),
        ({"replicas": 4}, 2, 2),
        ({"replicas": 500}, 2, 100),
        ({"replicas": 4, "max_replicas_per_node": 3}, 2, 3),
        ({"autoscaling": {}}, 2, None),
        ({"engine_args": {"nnodes": 2, "data_parallel_size": 2}}, 2, None),
    ],
)
def test_a_fixed_number_of_replicas_is_spread_over_the_nodes(entry, nodes, limit):
    file = {"models": [{"model": "org/model", **entry}]}
    settings = override(file, top={}, cache={}, model={}, engine_flags=[], nodes=nodes)
    assert settings.models[0].max_replicas_per_node == limit
