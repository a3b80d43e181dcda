"""Runs scenarios on faked H100s. It imports vLLM once, and forks for each scenario, since an engine leaves traces.

Each line on stdin has the arguments of `_run`, as JSON. A line on stdout says that the scenario has ended.
"""

import asyncio
import json
import os
import shutil
import sys
import traceback
from pathlib import Path

from benchmarks.gpu_check.feature_models import FEATURES
from benchmarks.gpu_check.features import engine_flags
from kvgrid.engine.without_gpu import h100
from tests.large_models.configs import LargeModel, write_config


def main(scratch):
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ.update(HF_HUB_OFFLINE="1", HF_MODULES_CACHE=str(scratch / "modules"), VLLM_LOGGING_LEVEL="ERROR")
    h100.pretend(scratch)
    import tests.large_models.rig  # noqa: F401  # the slow imports, before the forks

    for line in sys.stdin:
        child = os.fork()
        if not child:
            os._exit(_run(**json.loads(line)))
        _, status = os.waitpid(child, 0)
        print(status, file=answers, flush=True)


def _run(model, scenario, options, folder):
    from tests.large_models import scenarios
    from tests.large_models.rig import Rig

    folder = Path(folder)
    try:
        flags = _write(model, folder / "model")
        rig = Rig(folder / "model", flags, folder / "cache")
        result = asyncio.run(getattr(scenarios, scenario)(rig, **options))
        (folder / "result.json").write_text(json.dumps(result | {"flags": flags}))
    except BaseException:
        (folder / "error.txt").write_text(traceback.format_exc())
        return 1
    finally:
        shutil.rmtree(folder / "cache", ignore_errors=True)  # it can take gigabytes
        for weights in folder.rglob("*.safetensors"):
            weights.unlink()
    return 0


def _write(model, folder):
    """`model` has the fields of a `LargeModel`, or is the name of a feature of gpu-check. Returns its flags."""
    if isinstance(model, str):
        return engine_flags(FEATURES[model], folder, on_gpu=True)
    model = LargeModel(*model)
    write_config(model, folder)
    return model.flags


if __name__ == "__main__":
    main(Path(sys.argv[1]))
