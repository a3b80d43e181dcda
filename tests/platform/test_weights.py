import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvgrid.config.settings import ModelSettings
from kvgrid.messages import settings_digest
from kvgrid.weights import digest_files, fetch_model, hub_token, model_files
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


BUILT_AT = 17 * 10**17


@pytest.mark.parametrize(
    ("file_system", "mtime", "ctime", "is_remembered"),
    [
        ("squashfs", BUILT_AT, BUILT_AT, False),
        ("ext4", 0, BUILT_AT, False),  # an image that mke2fs filled
        ("erofs", BUILT_AT + 1, BUILT_AT + 1, False),
        ("overlay", BUILT_AT + 1, BUILT_AT + 1, False),
        ("fuse.gcsfuse", BUILT_AT + 1, BUILT_AT + 1, False),
        ("vfat", BUILT_AT, BUILT_AT + 10**7, False),
        ("fuse", BUILT_AT, BUILT_AT + 1, False),  # its program may report any times
        ("overlay", BUILT_AT, BUILT_AT + 1, True),  # a container's unpacked layer
        ("ext4", 10**9, BUILT_AT + 1, True),  # a Nix store
        ("xfs", BUILT_AT + 1, BUILT_AT + 1, True),
    ],
)
def test_a_stamp_counts_only_with_a_true_ctime(tmp_path, monkeypatch, file_system, mtime, ctime, is_remembered):
    """The memo may be one that an earlier release wrote."""
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"weights")
    (tmp_path / "weights-1.json").write_text(json.dumps({f"1792:1:7:{mtime}:{ctime}": "remembered"}))
    status = SimpleNamespace(st_dev=1792, st_ino=1, st_size=7, st_mtime_ns=mtime, st_ctime_ns=ctime)
    kinds = {"/": "ext4", tmp_path: file_system}
    mounts = [SimpleNamespace(mountpoint=place, fstype=kind, opts="") for place, kind in kinds.items()]
    with monkeypatch.context() as patch:
        patch.setattr("psutil.disk_partitions", lambda all: mounts)
        patch.setattr(os, "fstat", lambda _: status)
        digests = digest_files([path], tmp_path)
    assert digests == ({path.name: "remembered"} if is_remembered else digest_files([path], None))


def test_a_link_that_moves_during_a_digest_leaves_no_wrong_memo(tmp_path, monkeypatch):
    for name in ("old", "new"):
        (tmp_path / name).write_text(name)
    link = tmp_path / "model.safetensors"
    link.symlink_to("old")
    real_open = Path.open

    def open_after_the_move(path, *arguments, **options):
        if path == link:
            link.unlink()
            link.symlink_to("new")
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_after_the_move)
        digest_files([link], tmp_path)
    assert digest_files([tmp_path / "old"], tmp_path) == digest_files([tmp_path / "old"], None)


def test_digests_are_remembered_and_a_damaged_memo_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    os.utime(tmp_path / "model.safetensors", (0, 0))  # which shows a true ctime on any file system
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
