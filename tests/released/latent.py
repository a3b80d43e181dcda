"""Records a cache directory that a past commit writes for latent attention on two ranks.

    python -m tests.released.latent f25a8d7

It takes that commit's source from Git, and runs its `kvgrid up`.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.e2e.harness import kvgrid_up, tiers
from tests.models import make_tiny_latent
from tests.released.stored import ROOT
from tests.released.write import _without_owner
from tests.support import wait_for

CHUNK = 32
RANKS = 2
_PROMPT = [1000 + position * position % 37 for position in range(2 * CHUNK + 5)]
"""Few distinct tokens keep the archive small."""
_ENGINE_ARGS = {
    "served_model_name": "tiny",
    "tensor_parallel_size": RANKS,
    "max_model_len": 256,
    "num_gpu_blocks_override": 32,
}
_SOURCE_ROOTS = ("cache", "router", "platform")


def serve(scratch, environment=None):
    """Starts `kvgrid up` on the directory `cache` in `scratch`."""
    model = {"model": str(make_tiny_latent(scratch / "model")), "threads": 1, "engine_args": _ENGINE_ARGS}
    cache = {"dram": "256MiB", "disk": "256MiB", "chunk_tokens": CHUNK, "restore": "always"}
    config = scratch / "config.yaml"
    config.write_text(json.dumps({"models": [model], "cache": cache}))
    return kvgrid_up(None, scratch / "cache", config, environment=environment, engine_flags=[]).ready()


def _check_out(commit, folder):
    """Returns the environment in which Python imports kvgrid from there."""
    archive = subprocess.check_output(["git", "archive", commit, *_SOURCE_ROOTS], cwd=ROOT.parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(folder, filter="data")
    environment = {"PYTHONPATH": os.pathsep.join(str(folder / root) for root in _SOURCE_ROOTS)}
    program = (
        "import kvgrid, kvgrid_cache, kvgrid_router as r; print(kvgrid.__file__, kvgrid_cache.__file__, r.__file__)"
    )
    files = subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment, text=True)
    assert all(Path(file).is_relative_to(folder) for file in files.split()), files
    return environment


def _record(commit, scratch):
    server = serve(scratch, _check_out(commit, scratch / "source"))
    try:
        wait_for(lambda: "is serving" in server.output, 300)
        answer = server.complete(_PROMPT, logprobs=5)
        assert answer["kvgrid"]["cached"] == tiers()
        server.post("/cache/pin", {"request": {"prompt": _PROMPT}, "ttl": "365d"})
        server.flush()
        status = server.status()
    finally:
        server.stop()
    (shard,) = status["shards"]
    (replica,) = status["replicas"]
    return {
        "namespace": replica["namespace"],
        "chunk_bytes": replica["chunk_bytes"],
        "shard": shard["id"],
        "chunks": shard["disk"]["chunks"],
        "prompt": _PROMPT,
        "answer": {"choices": [{name: choice[name] for name in ("text", "logprobs")} for choice in answer["choices"]]},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    folder = ROOT / f"{commit}-latent"
    if folder.exists():
        parser.error(f"{folder} exists already")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        scratch = Path(name)
        run = _record(commit, scratch)
        folder.mkdir()
        with tarfile.open(folder / "cache.tar.xz", "w:xz") as archive:
            for path in sorted((scratch / "cache").iterdir()):
                archive.add(path, path.name, filter=_without_owner)
    (folder / "cache.json").write_text(json.dumps(run) + "\n")


if __name__ == "__main__":
    main()
