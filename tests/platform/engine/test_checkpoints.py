"""Which weights enter the namespace of an engine with a drafter, judged on vLLM's own resolved config."""

import hashlib
import json
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvgrid.weights import UnknownWeights
from tests.models import LLAMA_CONFIG

pytestmark = pytest.mark.e2e
MTP_CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_nextn_predict_layers": 1,
    "dtype": "float32",
}


def checkpoint(folder, weights=b"weights", config=LLAMA_CONFIG, **changes):
    """No engine starts, so any bytes will do as weights."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "model.safetensors").write_bytes(weights)
    return folder


def config_of(target, **drafts):
    """The drafter joins a finished config, since a CPU cannot run every drafter."""
    from vllm import AsyncEngineArgs

    arguments = AsyncEngineArgs(model=str(target), skip_tokenizer_init=True)
    config = arguments.create_engine_config()
    arguments.speculative_config = drafts | {"num_speculative_tokens": 1}
    config.speculative_config = arguments.create_speculative_config(config.model_config, config.parallel_config)
    return config


def identity(target, **drafts):
    from kvgrid.engine.checkpoints import EngineWeights
    from kvgrid.engine.identity import cache_identity

    config = config_of(target, **drafts)
    return cache_identity(config, {"slot": [16, 16, 64, 1]}, *EngineWeights(config).digests(None))


@pytest.mark.parametrize("method", ["draft_model", pytest.param("eagle", marks=pytest.mark.long)])
def test_a_draft_model_is_known_by_its_weights_and_its_config_and_not_by_its_path(
    portable_cpu, tiny_llama, tmp_path, method
):
    def with_draft(name, **changes):
        return identity(tiny_llama, method=method, model=str(checkpoint(tmp_path / name, **changes)))

    first = with_draft("first")
    assert with_draft("moved") == first
    assert with_draft("retrained", weights=b"WEIGHTS") != first
    assert with_draft("reconfigured", rms_norm_eps=1e-3) != first


@pytest.mark.long
def test_mtp_is_known_by_the_targets_weights_which_are_read_once(portable_cpu, tmp_path):
    target = checkpoint(tmp_path / "target", config=MTP_CONFIG)
    first = identity(target, method="mtp")
    assert first["drafts"]["weights"] == {} != first["weights"]
    assert identity(shutil.copytree(target, tmp_path / "moved"), method="mtp") == first


def test_a_drafter_with_no_model_keeps_its_released_identity(portable_cpu, tiny_llama):
    assert identity(tiny_llama, method="ngram")["drafts"] == ["ngram", "ngram", 1]


def test_draft_weights_that_change_or_go_while_they_load_are_unknown(portable_cpu, tiny_llama, tmp_path):
    from kvgrid.engine.checkpoints import EngineWeights

    draft = checkpoint(tmp_path / "draft")
    weights = EngineWeights(config_of(tiny_llama, method="draft_model", model=str(draft)))
    (draft / "model.safetensors").write_bytes(b"other weights")
    with pytest.raises(UnknownWeights, match="for the draft model, the weight files changed"):
        weights.digests(None)
    (draft / "model.safetensors").unlink()
    with pytest.raises(UnknownWeights, match="cannot be found"):
        weights.digests(None)


@pytest.fixture
def in_store(portable_cpu, tmp_path, monkeypatch):
    """Returns the one entry of a store's listing, and a function that notes the weights before a load."""
    from kvgrid.engine.checkpoints import EngineWeights

    entry = {"Key": "model/model.safetensors", "Size": 7, "ETag": f'"{"ab" * 16}-2"', "LastModified": 1}
    client = Mock()
    client.get_paginator().paginate.return_value = [{"Contents": [entry, {"Key": "model/README.md"}]}]
    monkeypatch.setattr("kvgrid.engine.weight_objects.s3_client", lambda: client)

    def before_load(url="s3://bucket/model"):
        model = SimpleNamespace(model=str(tmp_path), model_weights=url, revision=None)
        load = SimpleNamespace(load_format="runai_streamer")
        model.hf_config = SimpleNamespace(to_dict=dict)
        return EngineWeights(SimpleNamespace(model_config=model, load_config=load, speculative_config=None))

    return entry, before_load


def test_objects_are_known_by_their_etags_and_the_copies_of_their_companions(in_store, tmp_path):
    entry, before_load = in_store
    first = before_load().digests(None)
    assert list(first.target) == ["model.safetensors"]
    entry["LastModified"] = 2
    assert before_load("s3://other/model/").digests(None) == first
    entry["ETag"] = "cd" * 16
    second = before_load().digests(None)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    assert first != second != before_load().digests(None)


@pytest.mark.parametrize("change", [{"ETag": "cd" * 16}, {"LastModified": 2}], ids=["other bytes", "and back again"])
def test_objects_that_change_while_they_load_are_unknown(in_store, change):
    entry, before_load = in_store
    weights = before_load()
    entry.update(change)
    with pytest.raises(UnknownWeights, match="changed while"):
        weights.digests(None)


@pytest.mark.parametrize(
    ("url", "change", "reason"),
    [
        ("s3://bucket/model", {"ETag": "0" * 32 + "-1"}, "ETags are no digests"),
        ("s3://bucket/model", {"ETag": ""}, "ETags are no digests"),
        ("s3://bucket/model", {"Key": "model/model.bin"}, "lists no .safetensors"),
        ("s3://bucket/model", {"Key": None}, "did not list"),
        ("az://container/model", {}, "at az:// addresses"),
    ],
)
def test_an_engine_whose_objects_cannot_be_identified_starts_and_then_bypasses(in_store, url, change, reason):
    entry, before_load = in_store
    entry.update(change)
    weights = before_load(url)
    with pytest.raises(UnknownWeights, match=reason):
        weights.digests(None)


def test_a_drafter_that_names_its_target_is_served_as_that_target(portable_cpu, tmp_path):
    from kvgrid.engine.arguments import resolve_model

    speculators = {"proposal_methods": [{"speculative_tokens": 2}], "verifier": {"name_or_path": "org/target"}}
    config = {"speculators_model_type": "eagle3", "speculators_config": speculators, "transformer_layer_config": {}}
    drafter = str(checkpoint(tmp_path / "drafter", config=config))
    arguments = Mock(model=drafter, tokenizer=None, revision=None, speculative_config=None, hf_token=None)
    resolve_model(arguments)
    assert (arguments.model, arguments.speculative_config["model"]) == ("org/target", drafter)


def digests_of(folder, load_format="auto"):
    from vllm.config import LoadConfig

    from kvgrid.engine.checkpoints import _checkpoint

    model = SimpleNamespace(model=str(folder), model_weights=None, revision=None)
    return _checkpoint(model, LoadConfig(load_format=load_format)).digests(None)


@pytest.mark.parametrize(("other_file", "other_format"), [("model.pt", "pt"), ("consolidated.safetensors", "hf")])
def test_each_set_of_weights_in_one_folder_has_its_own_namespace(portable_cpu, tmp_path, other_file, other_format):
    folder = checkpoint(tmp_path / "model")
    (folder / other_file).write_bytes(b"other weights")
    assert list(digests_of(folder)) == sorted([other_file, "model.safetensors"])  # as the release had it
    assert digests_of(folder, other_format) != digests_of(folder)


def test_the_streamer_has_its_own_namespace_if_it_loads_a_file_that_the_index_leaves_out(portable_cpu, tmp_path):
    pytest.importorskip("runai_model_streamer")
    folder = checkpoint(tmp_path / "model")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "model.safetensors"}}))
    assert digests_of(folder, "runai_streamer") == digests_of(folder)
    (folder / "older.safetensors").write_bytes(b"other weights")
    assert digests_of(folder, "runai_streamer") != digests_of(folder)


@pytest.mark.parametrize(
    ("names", "load_format"),
    [
        (["model.safetensors"], "auto"),
        (["model.safetensors", "optimizer.pt", "checkpoint-500/model.safetensors"], "safetensors"),
        (["model.safetensors", "original/consolidated.safetensors"], "hf"),
        (["pytorch_model.bin", "optimizer.bin"], "auto"),
        (["model.pt"], "pt"),
        (["model-rank-0-part-0.safetensors"], "sharded_state"),
    ],
)
def test_a_trainers_folder_keeps_the_released_digests(portable_cpu, tmp_path, names, load_format):
    """The release digested every such file at the top of the folder, whether or not it was loaded."""
    released = {}
    for name in [*names, "training_args.bin"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
        if "/" not in name:
            released[name] = hashlib.sha256(name.encode()).hexdigest()
    assert digests_of(tmp_path, load_format) == released


def test_a_loaded_file_that_is_not_digested_bypasses_the_cache(portable_cpu, tmp_path):
    (tmp_path / "training_args.bin").write_bytes(b"stray")
    (tmp_path / "weights.data").write_bytes(b"weights")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "weights.data"}}))
    with pytest.raises(UnknownWeights, match="unusual files"):
        digests_of(tmp_path)


def test_files_that_are_not_loaded_keep_the_released_digests_and_can_be_named(portable_cpu, tmp_path):
    from kvgrid.engine.identity import summarise

    folder = checkpoint(tmp_path / "model")
    clean = digests_of(folder)
    checkpoint(folder / "original")
    assert digests_of(folder) == digests_of(folder, "safetensors") == clean
    (folder / "training_args.bin").write_bytes(b"stray")
    added = set(summarise({"weights": digests_of(folder)})) - set(summarise({"weights": clean}))
    assert [name for name, _ in added] == ["the file training_args.bin"]


@pytest.mark.parametrize("has_index", [True, False])
def test_a_stray_file_does_not_stand_for_weights_in_a_subfolder(portable_cpu, tmp_path, has_index):
    checkpoint(tmp_path / "tensors")
    (tmp_path / "training_args.bin").write_bytes(b"stray")
    if has_index:
        index = {"weight_map": {"lm_head.weight": "tensors/model.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UnknownWeights, match="subfolders"):
        digests_of(tmp_path)
