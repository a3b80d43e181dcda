import json
import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import msgspec
import pytest

from benchmarks.gpu_check.feature_models import FEATURES
from tests.large_models.configs import MODELS, VARIANTS
from tests.large_models.outcomes import Outcome, Page, RoundTrip


@pytest.fixture(scope="session")
def run_scenario(tmp_path_factory):
    """Runs a function of scenarios.py in the prover's process. Returns its result and the model's folder."""
    command = [sys.executable, "-m", "tests.large_models.prover", str(tmp_path_factory.mktemp("prover"))]
    root = Path(__file__).parents[2]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=root, process_group=0, **pipes) as prover:

        def run(model, scenario, **options):
            folder = tmp_path_factory.mktemp(scenario)
            job = {"model": model, "scenario": scenario, "options": options, "folder": str(folder)}
            print(json.dumps(job), file=prover.stdin, flush=True)
            status = prover.stdout.readline().strip()
            if (folder / "error.txt").exists():
                pytest.fail((folder / "error.txt").read_text(), pytrace=False)
            assert status == "0"
            return json.loads((folder / "result.json").read_text()), folder / "model"

        yield run
        os.killpg(prover.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def proof(run_scenario):
    """Gives the `RoundTrip` of a model in `MODELS` or `VARIANTS`, or of a feature of gpu-check. Each runs once."""

    @cache
    def round_trip(name):
        if name in FEATURES:
            result, folder = run_scenario(name, "round_trip", depths=2)
        else:
            model = (MODELS | VARIANTS)[name]
            result, folder = run_scenario(model, "round_trip", depths=model.depths)
        result["outcomes"] = msgspec.convert(result["outcomes"], dict[str, Outcome])
        result["left_out"] = Page(*result["left_out"])
        return RoundTrip(folder, **result)

    return round_trip
