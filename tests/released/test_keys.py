"""A stored chunk is found by its key, so the same inputs must give the digests that each release gave."""

import json
import os
import tarfile

import pytest

from kvgrid.engine.environment import prepare_process
from tests.models import make_tiny_llama
from tests.released import keys
from tests.released.stored import RELEASES, ROOT, recorded

pytestmark = [pytest.mark.e2e, pytest.mark.parametrize("release", RELEASES)]


@pytest.fixture(scope="module", autouse=True)
def cpu_platform():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVGRID_PORTABLE_CPU", "1")
        prepare_process(on_gpu=False)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("model"))


def test_the_tiny_model_has_the_weights_that_the_release_served(release, model):
    """If this fails, `tests/models.py` or safetensors has changed, and no test of a released cache can pass."""
    assert keys.weights_digest(model) == recorded(release, "cache")["identity"]["weights"]


def test_namespaces(release, model):
    run = recorded(release, "cache")
    expected = recorded(release, "keys")["namespaces"]
    namespaces = {name: keys.namespace(model, run["identity"]["layout"], keys.ENGINE_ARGS[name]) for name in expected}
    assert namespaces == expected
    assert namespaces["default"] == run["namespace"], "the running engine had another namespace"


def test_chunk_keys(release):
    namespace = recorded(release, "cache")["namespace"]
    expected = recorded(release, "keys")["chunk_keys"]
    assert {name: keys.chunk_keys(keys.PROMPTS[name], namespace) for name in expected} == expected


def test_tenant_and_model_tags(release):
    assert keys.tags(recorded(release, "cache")["namespace"]) == recorded(release, "keys")["tags"]


def test_the_digest_of_weights(release, tmp_path):
    assert keys.weights_digest(keys.write_model_files(tmp_path)) == recorded(release, "keys")["weights"]


def test_the_digest_of_an_adapter(release, tmp_path):
    assert keys.adapter_digest(keys.write_adapter_files(tmp_path)) == recorded(release, "keys")["adapter"]


def test_a_digest_that_the_release_remembered_spares_reading_the_weights(release, tmp_path):
    """The release's entry is given to a file of other content, whose digest would differ if it were read."""
    with tarfile.open(ROOT / release / "cache.tar.xz") as archive:
        (digest,) = json.load(archive.extractfile("weights-1.json")).values()
    weights = tmp_path / "model.safetensors"
    weights.write_text("other weights")
    os.utime(weights, (0, 0))  # which shows a true ctime through an overlay too
    status = weights.stat()
    stamp = f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    (tmp_path / "weights-1.json").write_text(json.dumps({stamp: digest}))
    assert keys.weights_digest(tmp_path, cache_dir=tmp_path) == recorded(release, "cache")["identity"]["weights"]
