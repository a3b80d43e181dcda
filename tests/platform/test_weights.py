import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvgrid.config.settings import ModelSettings
from kvgrid.messages import settings_digest
from kvgrid.weights import digest_files, fetch_model, file_stamp, hub_token, model_files
from kvgrid_cache.types.errors import SetupError


def digest(folder, memo):
    return digest_files(model_files(ModelSettings(model=str(folder))), memo)


def test_weights_are_known_by_content_and_not_by_path_size_or_date(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(b"weights")
    (tmp_path / "b/README.md").write_text("no part of the model")
    first = digest(tmp_path / "a", tmp_path)
    path = tmp_path / "a/model.safetensors"
    assert first == digest(tmp_path / "b", tmp_path)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # file times advance in ticks
        path.write_bytes(b"WEIGHTS")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest(tmp_path / "a", tmp_path) != first


def test_two_reproducible_images_with_equal_stamps_are_told_apart(tmp_path, monkeypatch):
    """The status is as squashfs gives it. The memo may be one that an earlier release wrote."""
    path, real_stat = tmp_path / "model.safetensors", Path.stat
    built = SimpleNamespace(st_dev=1792, st_ino=1, st_size=7, st_mtime_ns=17 * 10**17, st_ctime_ns=17 * 10**17)
    monkeypatch.setattr(Path, "stat", lambda self, **options: built if self == path else real_stat(self, **options))
    path.write_bytes(b"weights")
    first = digest_files([path], tmp_path)
    (tmp_path / "weights-1.json").write_text(json.dumps({file_stamp(path): first[path.name]}))
    path.write_bytes(b"WEIGHTS")
    assert digest_files([path], tmp_path) == digest_files([path], None) != first


def test_digests_are_remembered_and_a_damaged_memo_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    (tmp_path / "weights-1.json").write_text("[1, 2")
    first = digest(tmp_path, tmp_path)
    monkeypatch.delattr("hashlib.file_digest")
    assert digest(tmp_path, tmp_path) == first


@pytest.mark.parametrize("flags", [["--hf-token=hf_secret"], ["--hf_token", "hf_secret"], {"hf_token": "hf_secret"}])
def test_a_token_reaches_the_hub_and_no_digest_or_text(flags, monkeypatch):
    settings = ModelSettings(model="org/gated", engine_args=flags)
    tokens = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, token, **__: tokens.append(token))
    fetch_model(settings, weights=True)
    assert tokens == ["hf_secret"]
    assert settings_digest(settings) == settings_digest(ModelSettings(model="org/gated"))
    assert "hf_secret" not in repr([settings, settings.flags])


def test_the_flag_after_a_bare_token_flag_still_counts():
    digests = {settings_digest(ModelSettings(model="m", engine_args=["--hf-token", f"--seed={n}"])) for n in (1, 2)}
    assert len(digests) == 2


@pytest.mark.parametrize("before", [None, "hf_shared"])
def test_one_models_token_is_not_left_for_the_next(before, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HF_TOKEN": before} if before else {})
    with hub_token(ModelSettings(model="org/gated", engine_args={"hf_token": "hf_secret"})):
        assert os.environ["HF_TOKEN"] == "hf_secret"
    with hub_token(ModelSettings(model="org/open")):
        assert os.environ.get("HF_TOKEN") == before


@pytest.mark.parametrize(
    ("model", "modelscope", "package"),
    [("s3://bucket/model", "0", "vllm.runai"), ("gs://bucket/a/b", "0", "vllm.runai"), ("org/m", "True", "modelscope")],
)
def test_other_sources_need_their_package_and_never_ask_hugging_face(model, modelscope, package, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", modelscope)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    monkeypatch.setattr("kvgrid.weights.find_spec", lambda _: None)
    with pytest.raises(SetupError, match=f"pip install '?{package}"):
        fetch_model(ModelSettings(model=model), weights=True)
    monkeypatch.setattr("kvgrid.weights.find_spec", lambda name: name)
    fetch_model(ModelSettings(model=model), weights=True)


def test_a_name_that_hugging_face_does_not_allow_has_no_files():
    assert model_files(ModelSettings(model="org/model:Q4_K_M")) == []
