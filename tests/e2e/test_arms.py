import json
import subprocess

import pytest

from tests.e2e.harness import BIN

pytestmark = [pytest.mark.e2e, pytest.mark.long]


def test_an_arm_is_started_measured_and_removed(tiny_model, tmp_path):
    """This arm has the most parts: two nodes, two replicas, and Ray's own router."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/mine").touch()
    options = ["--arms=prefix-affinity", "--replicas=2", "--model", tiny_model, "--cache-dir=cache", "--out=out"]
    options += ["--context-tokens=1024", "--hbm-tokens=2048", "--dram=64MiB", "--disk=256MiB", "--chunk-tokens=32"]
    options += ["--scale=1/128", "--sessions=4", "--questions=4", "--concurrency=1"]
    subprocess.run([BIN / "kvgrid", "bench", "documents", *options], cwd=tmp_path, check=True, timeout=550)
    (run,) = json.loads((tmp_path / "out/report.json").read_text())["runs"]
    assert (run["requests"], run["failed"], len(run["replicas"])) == (16, 0, 2)
    assert run["hit_rate_by_tier"]["hbm"] > 0.95  # each document went back to the replica that has it
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["mine"]


def test_every_kind_of_arm_runs_on_the_paced_engine(tmp_path):
    """HBM holds one document, and DRAM two of the four."""
    options = [
        "--arms=hbm,vllm-dram,vllm-fs,nvme,shared",
        "--pace=h200:llama-8b",
        "--drive-rate=25GB",
        "--cache-dir=cache",
    ]
    options += ["--context-tokens=8192", "--hbm-tokens=8192", "--dram=2GiB", "--disk=64GiB", "--out=out"]
    options += ["--prompt-tokens=8000", "--output-tokens=8", "--sessions=4", "--questions=4", "--concurrency=1"]
    subprocess.run([BIN / "kvgrid", "bench", "documents", *options], cwd=tmp_path, check=True, timeout=550)
    report = json.loads((tmp_path / "out/report.json").read_text())
    hbm, vllm_dram, vllm_fs, nvme, shared = report["runs"]
    assert all(run["simulated"] and run["paced_steps"]["steps"] >= 16 * 8 for run in report["runs"])
    assert [run["failed"] for run in report["runs"]] == [0, 0, 0, 0, 0]
    assert hbm["hit_rate"] < vllm_dram["hit_rate"] < vllm_fs["hit_rate"]
    assert min(vllm_fs["hit_rate"], nvme["hit_rate"]) > 0.85
    assert min(nvme["hit_rate_by_tier"]["dram"], nvme["hit_rate_by_tier"]["disk"]) > 0
    assert shared["hit_rate"] > vllm_dram["hit_rate"] and shared["hit_rate_by_tier"]["remote"] > 0
    assert not list((tmp_path / "cache").iterdir())
