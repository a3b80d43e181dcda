import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.harness import kvgrid_up
from tests.support import wait_for

CHUNK = 64
INJECTED_FAULTS = Path(__file__).parents[1] / "injected_faults"
COMMON_ARGS = {"max_model_len": 1024, "async_scheduling": True}
ENGINE_ARGS = {
    "sliding_window": {"num_gpu_blocks_override": 200},
    "latent": {"num_gpu_blocks_override": 100},
    "mamba": {"num_gpu_blocks_override": 24, "block_size": CHUNK},
    "delta_net": {"num_gpu_blocks_override": 24, "block_size": CHUNK},
    "vision": {"num_gpu_blocks_override": 100, "enable_lora": True},
}
"""Each engine's cache holds little more than one long request, so that several preempt each other."""
LONG = ("latent", "mamba")
"""Each engine adds most of a minute to `make test`, so those with a close relative there are left to `make soak`."""
MAKE_MODELS = """
import sys
from pathlib import Path
from tests import model_families as families
root = Path(sys.argv[1])
for name in sys.argv[2:]:
    getattr(families, f"make_{name}")(root / name)
if "vision" in sys.argv:
    for name, seed in {"red": 0, "crimson": 0, "blue": 1}.items():
        families.make_adapter(root / name, root / "vision", seed)
"""


def for_each(*models):
    return pytest.mark.parametrize(
        "model", [pytest.param(model, marks=pytest.mark.long if model in LONG else ()) for model in models]
    )


def families_in(session):
    tests = [item for item in session.items if "running_families" in item.fixturenames]
    long_or_not = {bool(test.get_closest_marker("long")) for test in tests}
    return [name for name in ENGINE_ARGS if (name in LONG) in long_or_not]


@pytest.fixture(scope="package")
def running_families(tmp_path_factory, request):
    """Two nodes, and one replica of each family. As on a GPU, scheduling is asynchronous and copies land late."""
    root, names = tmp_path_factory.mktemp("families"), families_in(request.session)
    subprocess.run([sys.executable, "-c", MAKE_MODELS, root, *names], check=True, cwd=request.config.rootpath)
    models = [
        {
            "model": str(root / name),
            "threads": 1,
            "engine_args": {"served_model_name": name} | COMMON_ARGS | ENGINE_ARGS[name],
        }
        for name in names
    ]
    if "vision" in names:
        adapters = [f"{name}={root / name}" for name in ("red", "blue", "crimson")]
        models[names.index("vision")]["engine_args"]["lora_modules"] = adapters
    if "sliding_window" in names:  # this model gets its arguments from a config file of vLLM's
        model = models[names.index("sliding_window")]
        (root / "vllm.yaml").write_text(json.dumps(model["engine_args"]))
        model["engine_args"] = {"config": str(root / "vllm.yaml")}
    cache = {"dram": "256MiB", "disk": "512MiB", "chunk_tokens": CHUNK, "restore": "always"}
    (root / "config.yaml").write_text(json.dumps({"models": models, "cache": cache}))
    python_path = os.pathsep.join(filter(None, (str(INJECTED_FAULTS), os.environ.get("PYTHONPATH"))))
    environment = {"KVT_FAULTS": str(root), "PYTHONPATH": python_path}
    options = [root / "config.yaml", "--nodes", "2", "--host", "127.0.0.2"]  # that host needs Serve's Python proxy
    server = kvgrid_up(None, root / "cache", *options, environment=environment, engine_flags=[]).ready()
    server.models = server.directory = root
    wait_for(lambda: "is serving" in server.output, 300)
    yield server
    server.stop()


@pytest.fixture
def grid(running_families):
    yield running_families
    running_families.assert_idle()
