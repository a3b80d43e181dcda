"""Mistakes that end before anything is started."""

import pytest

from kvgrid.tools.up.processes import free_port
from kvgrid_cache.disk import format as disk_format


@pytest.fixture
def up(complaint):
    safe = ["--port", str(free_port()), "--cache-dir", "cache", "--dram", "1MiB", "--model", "./absent"]
    return lambda *options: complaint("up", *safe, *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "The model folder ./absent does not exist"),
        (("--model", "."), "has no config.json"),
        (("--model", "~nobody-here/m"), "does not exist"),
        (("absent.yaml",), "Cannot read absent.yaml: No such file"),
        (("--disk", "plenty"), "cache.disk: 'plenty' is not a size"),
        (("--dram", "1PiB"), "/dev/shm has"),
        (("--cache-dir", "/dev/null/cache"), "Cannot use /dev/null/cache as a cache directory"),
        (("--record-dir", "/dev/null/traces"), "Cannot record to /dev/null/traces"),
        (("--", "--port", "1"), "--port cannot be passed to vLLM"),
    ],
)
def test_a_mistake_ends_in_one_line(up, options, message):
    assert message in up(*options)


def test_a_model_that_the_hub_does_not_supply_is_named(up, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "Cannot find the model 'nobody/nothing'" in up("--model", "nobody/nothing")


def test_a_gpu_config_without_a_gpu_is_refused(up, tmp_path):
    (tmp_path / "gpu.yaml").write_text("models: [{model: m, device: cuda}]")
    assert "need 1 GPU(s), and this machine has 0" in up("gpu.yaml")


def test_another_vllm_is_refused_by_version(up, monkeypatch):
    monkeypatch.setattr("kvgrid.engine.environment.version", lambda _: "0.36.1")
    assert "supports vLLM 0.35.x, and vLLM 0.36.1 is installed" in up()


def test_a_cache_from_a_newer_kvgrid_is_refused_and_kept(up, monkeypatch, tmp_path):
    (tmp_path / "cache").mkdir()
    with monkeypatch.context() as future:
        future.setattr(disk_format, "FORMAT", 99)
        disk_format.save_manifest(tmp_path / "cache", disk_format.Manifest.fresh())
    before = (tmp_path / "cache/manifest.kvg").read_bytes()
    assert "has format 99" in up()
    assert (tmp_path / "cache/manifest.kvg").read_bytes() == before


def test_several_nodes_need_redis(up, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "Several nodes need Redis" in up("--nodes", "2")


def test_drain_names_a_server_that_it_cannot_reach(complaint):
    assert "Cannot reach nowhere" in complaint("cache", "drain", "node", "--url", "nowhere")
