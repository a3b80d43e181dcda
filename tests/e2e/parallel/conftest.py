"""`kvgrid up --nodes 2`, with engines that have several data-parallel ranks, or that span both nodes.

PyTorch's meeting point for an engine's nodes listens on every interface, so the server gets a network namespace.
"""

import json
import os
from pathlib import Path

import pytest

from tests.e2e.harness import Client, kvgrid_up
from tests.e2e.network import FromHost, Host, can_make_hosts
from tests.model_families import make_experts
from tests.models import make_tiny_llama
from tests.support import wait_for

CHUNK = 64
INJECTED_FAULTS = Path(__file__).parents[1] / "injected_faults"
COMMON_ARGS = {
    "max_model_len": 512,
    "num_gpu_blocks_override": 72,
    "async_scheduling": True,
    "worker_cls": f"{__package__}.forgetful_worker.ForgetfulWorker",
}
MODELS = {
    "ranks": (make_tiny_llama, {"data_parallel_size": 2}),
    "spanning": (make_tiny_llama, {"tensor_parallel_size": 2, "nnodes": 2}),
    "experts": (make_experts, {"data_parallel_size": 2, "enable_expert_parallel": True, "nnodes": 2}),
    "stages": (lambda folder: make_tiny_llama(folder, num_hidden_layers=3), {"pipeline_parallel_size": 2, "nnodes": 2}),
    "bypassing": (make_tiny_llama, {"data_parallel_size": 2}),
}
"""By name: what writes the model, and its engine's arguments. Each has a server of its own, which takes 10 GB."""


def for_each(*models):
    return pytest.mark.parametrize("server", models, indirect=True, scope="package")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts each model's tests together, so that each server starts once."""
    places = [place for place, test in enumerate(items) if Path(__file__).parent in test.path.parents]
    tests = sorted((items[place] for place in places), key=lambda test: test.callspec.params["server"])
    for place, test in zip(places, tests, strict=True):
        items[place] = test


@pytest.fixture(scope="package")
def server(tmp_path_factory, request):
    if not can_make_hosts():
        pytest.skip("network namespaces need root and iproute2")
    root = tmp_path_factory.mktemp(request.param)
    make, flags = MODELS[request.param]
    make(root / "model")
    model = {
        "model": str(root / "model"),
        "threads": 1,
        "engine_args": {"served_model_name": "tiny"} | COMMON_ARGS | flags,
    }
    model["caching"] = "none" if request.param == "bypassing" else "proved"
    cache = {"dram": "64MiB", "disk": "256MiB", "chunk_tokens": CHUNK, "restore": "always"}
    (root / "config.yaml").write_text(json.dumps({"models": [model], "cache": cache}))
    folders = (INJECTED_FAULTS, request.config.rootpath, os.environ.get("PYTHONPATH"))
    environment = {"KVT_FAULTS": str(root), "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}

    host = Host("127.0.0.1")
    try:
        with host.inside():
            options = (root / "config.yaml", "--nodes", str(flags.get("nnodes", 1)))
            server = kvgrid_up(None, root / "cache", *options, environment=environment, engine_flags=[])
        server.http = Client(server.url, transport=FromHost(host)).http
        server.directory = root
        server.ready()
        try:
            wait_for(lambda: "is serving" in server.output, 300)
            yield server
        finally:
            server.stop()
    finally:
        host.close()


@pytest.fixture
def grid(server):
    server.clear("hbm", "dram", "disk")
    yield server
    server.assert_idle()
