import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import model_families, model_features
from tests.e2e.harness import kvgrid_up
from tests.models import make_tiny_llama
from tests.support import wait_for

CHUNK = 64
DRAFT_TOKENS = 3
INJECTED_FAULTS = Path(__file__).parents[1] / "injected_faults"
COMMON_ARGS = {
    "max_model_len": 512,
    "num_gpu_blocks_override": 72,  # three prompts fill it, and then preempt each other
    "async_scheduling": True,
    "worker_cls": f"{__package__}.probed_worker.ProbedWorker",
}


def fp8(directory):
    model_features.make_fp8_scales(directory)
    return {"kv_cache_dtype": "fp8"}


def draft_model(directory):
    target = model_features.make_target(directory)
    return _speculating("draft_model", model_features.make_draft(directory.with_suffix(".draft"), target))


def eagle(directory):
    target = model_features.make_target(directory)
    return _speculating("eagle", model_features.make_eagle(directory.with_suffix(".draft"), target))


def eagle3(directory):
    target = _of_four_words(directory)
    return _speculating("eagle3", model_features.make_eagle3(directory.with_suffix(".draft"), target))


def mtp(directory):
    model_features.add_mtp_layer(_of_four_words(directory))
    return _speculating("mtp")


def ngram(directory):
    _of_four_words(directory)
    return _speculating("ngram", prompt_lookup_min=1, prompt_lookup_max=3)


def pipeline(directory):
    """One stage has two layers, and the other has one."""
    make_tiny_llama(directory, num_hidden_layers=3)
    return {"pipeline_parallel_size": 2}


def two_block_sizes(directory):
    model_families.make_two_block_sizes(directory)
    return {"num_gpu_blocks_override": 110}


def chunked_attention(directory):
    model_families.make_chunked_attention(directory)
    return {"num_gpu_blocks_override": 130}


def shared_latent(directory):
    """Both ranks have the same KV, and a chunk holds one copy of it."""
    model_families.make_latent(directory)
    return {"tensor_parallel_size": 2}


def _of_four_words(directory):
    return model_features.keep_four_words(model_features.make_target(directory))


def _speculating(method, drafter=None, **options):
    config = {"method": method, "num_speculative_tokens": DRAFT_TOKENS} | options
    if drafter:
        config["model"] = str(drafter)
    return {"speculative_config": config, "per_request_spec_decode_metrics": "detailed"}


CLUSTERS = {
    "layouts": (fp8, two_block_sizes, chunked_attention, shared_latent),
    "steps": (pipeline, draft_model, eagle),
    "guesses": (eagle3, mtp, ngram),
}
"""They run one after the other, since all of these engines together take over 15 GB of memory."""
FEATURES = {make.__name__: make for makers in CLUSTERS.values() for make in makers}
"""By model name. Each writes its model into a directory, and returns its engine's arguments."""
CLUSTER_OF = {make.__name__: cluster for cluster, makers in CLUSTERS.items() for make in makers}
LOOK_AHEAD = ("eagle", "eagle3", "mtp")
"""These compute a token's KV from the token after it."""
DRAFTERS = ("draft_model", *LOOK_AHEAD)
"""The models whose drafter has KV."""


def for_each(*models):
    cases = [pytest.param(CLUSTER_OF[model], model, id=model) for model in models]
    return pytest.mark.parametrize(("running_features", "model"), cases, indirect=["running_features"], scope="package")


def model_of(test):
    return test.callspec.params["model"]


def on_a_cluster(test):
    return "running_features" in test.fixturenames


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts each model's tests together, so that each cluster starts once."""
    places = [place for place, test in enumerate(items) if on_a_cluster(test)]
    tests = sorted(filter(on_a_cluster, items), key=lambda test: list(FEATURES).index(model_of(test)))
    for place, test in zip(places, tests, strict=True):
        items[place] = test


@pytest.fixture(scope="package")
def running_features(tmp_path_factory, request):
    """One replica for each model that a selected test needs.

    As on a GPU, scheduling is asynchronous and copies land late.
    """
    needed = {model_of(test) for test in request.session.items if on_a_cluster(test)}
    root = tmp_path_factory.mktemp("features")
    models = []
    for name in sorted(name for name in needed if CLUSTER_OF[name] == request.param):
        engine_args = {"served_model_name": name} | COMMON_ARGS | FEATURES[name](root / name)
        models.append({"model": str(root / name), "threads": 1, "engine_args": engine_args})
    cache = {"dram": "256MiB", "disk": "512MiB", "chunk_tokens": CHUNK, "restore": "always"}
    (root / "config.yaml").write_text(json.dumps({"models": models, "cache": cache}))
    folders = (INJECTED_FAULTS, request.config.rootpath, os.environ.get("PYTHONPATH"))
    environment = {"KVT_FAULTS": str(root), "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
    server = kvgrid_up(None, root / "cache", root / "config.yaml", environment=environment, engine_flags=[]).ready()
    server.directory = root
    try:
        wait_for(lambda: "is serving" in server.output, 300)
        yield server
    finally:
        server.stop()


@pytest.fixture
def grid(running_features):
    running_features.clear("hbm", "dram", "disk")
    yield running_features
    running_features.assert_idle()


@contextmanager
def probing(grid, **orders):
    """See probed_worker.py."""
    draft = grid.directory / "probe.new"
    draft.write_text(json.dumps(orders))
    file = draft.rename(grid.directory / "probe.json")
    try:
        yield
    finally:
        file.unlink()


def keep_on_disk_only(grid):
    grid.flush()
    grid.clear("hbm", "dram")
