import os

from kvgrid.config.settings import ModelSettings
from kvgrid.weights import digest_files, model_files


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


def test_digests_are_remembered_and_a_damaged_memo_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    (tmp_path / "weights-1.json").write_text("[1, 2")
    first = digest(tmp_path, tmp_path)
    monkeypatch.delattr("hashlib.file_digest")
    assert digest(tmp_path, tmp_path) == first
