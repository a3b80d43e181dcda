import json
import shutil
import subprocess
import sys

import pytest

from tests.e2e.harness import kvgrid_up
from tests.support import wait_for

CHUNK = 64
ENGINE_ARGS = {
    "sliding_window": {"num_gpu_blocks_override": 200},
    "latent": {"num_gpu_blocks_override": 100},
    "mamba": {"num_gpu_blocks_override": 24, "block_size": CHUNK},
    "delta_net": {"num_gpu_blocks_override": 24, "block_size": CHUNK},
    "vision": {"num_gpu_blocks_override": 100, "enable_lora": True},
}
"""Each engine's cache holds little more than one long request, so that several preempt each other."""
MAKE_MODELS = """
import sys
from pathlib import Path
from tests import model_families as families
root = Path(sys.argv[1])
for name in sys.argv[2:]:
    getattr(families, f"make_{name}")(root / name)
for seed, name in enumerate(("red", "blue")):
    families.make_adapter(root / name, root / "vision", seed)
"""


@pytest.fixture(scope="package")
def running_families(tmp_path_factory, pytestconfig):
    """Two nodes, and one replica of each family."""
    root = tmp_path_factory.mktemp("families")
    subprocess.run([sys.executable, "-c", MAKE_MODELS, root, *ENGINE_ARGS], check=True, cwd=pytestconfig.rootpath)
    shutil.copytree(root / "red", root / "crimson")
    models = [
        {
            "model": str(root / name),
            "threads": 1,
            "engine_args": {"served_model_name": name, "max_model_len": 1024} | args,
        }
        for name, args in ENGINE_ARGS.items()
    ]
    models[-1]["engine_args"]["lora_modules"] = [f"{name}={root / name}" for name in ("red", "blue", "crimson")]
    cache = {"dram": "256MiB", "disk": "512MiB", "chunk_tokens": CHUNK, "restore": "always"}
    (root / "config.yaml").write_text(json.dumps({"models": models, "cache": cache}))
    server = kvgrid_up(None, root / "cache", root / "config.yaml", "--nodes", "2", engine_flags=[]).ready()
    server.models = root
    wait_for(lambda: "is serving" in server.output, 300)
    yield server
    server.stop()


@pytest.fixture
def grid(running_families):
    yield running_families
    running_families.assert_idle()
