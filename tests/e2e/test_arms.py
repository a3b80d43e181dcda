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
