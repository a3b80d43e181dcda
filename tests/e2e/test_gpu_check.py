import json
import os
import subprocess
import sys

import pytest

from benchmarks.gpu_check.machine import REPOSITORY
from benchmarks.gpu_check.stages import STAGES

pytestmark = [pytest.mark.e2e, pytest.mark.long]


@pytest.mark.timeout(4800)
def test_the_rehearsal_passes_every_stage_with_no_download(tmp_path):
    out = tmp_path / "out"
    command = [sys.executable, "-m", "benchmarks.gpu_check", f"--out={out}", f"--dir={tmp_path / 'drive'}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(tmp_path / "no-models")}
    subprocess.run(command, cwd=REPOSITORY, env=environment, check=True)
    stages = json.loads((out / "report.json").read_text())["stages"]
    assert {name: result["passed"] for name, result in stages.items()} == dict.fromkeys(STAGES, True)
    assert (out / "report.md").read_text().startswith("# GPU check rehearsal, not run on a GPU: passed\n")
    assert sorted(path.name for path in out.iterdir()) == ["report.json", "report.md"]
    assert not list((tmp_path / "drive").iterdir())
