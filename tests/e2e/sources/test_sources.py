"""A real engine starts from each place that can hold a model, is cached, and answers as it does from a folder.

Every server here is on loopback. A test is skipped without its optional package, and those of S3 without `minio`.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from kvgrid.tools.up.processes import free_port
from tests.e2e.sources.fake_hubs import NAME, TOKEN, FakeHubs
from tests.models import make_tiny_llama

pytestmark = [pytest.mark.e2e, pytest.mark.long]
FLAGS = {"max_model_len": 256, "kv_cache_memory_bytes": 16 << 20}
S3_KEYS = {"AWS_ACCESS_KEY_ID": "kvgrid-test", "AWS_SECRET_ACCESS_KEY": "only-for-this-test"}
NO_OTHER_HOSTS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
    "RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
"""Without these, the clients ask a cloud's metadata service who and where they are."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def serve(folder, tmp_path_factory):
    """Each start has empty download caches, and finds every hub on loopback."""
    hubs = FakeHubs(folder)
    endpoints = ("HF_ENDPOINT", "MODELSCOPE_ENDPOINT", "STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT")
    caches = ("HF_HOME", "HF_HUB_CACHE", "MODELSCOPE_CACHE", "MODELSCOPE_HOME", "VLLM_ASSETS_CACHE")

    def serve(model, flags=None, **variables):
        scratch = tmp_path_factory.mktemp("start")
        environment = os.environ | NO_OTHER_HOSTS | dict.fromkeys(endpoints, hubs.url) | variables
        environment |= {name: str(scratch / name) for name in caches} | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        settings = json.dumps({"model": model, "engine_args": FLAGS | (flags or {})})
        command = [sys.executable, "-m", "tests.e2e.sources.serve_once", settings, scratch / "result.json"]
        run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert run.returncode == 0, run.stdout
        assert TOKEN not in run.stdout
        assert S3_KEYS["AWS_SECRET_ACCESS_KEY"] not in run.stdout
        return json.loads((scratch / "result.json").read_text())

    yield serve
    hubs.close()


@pytest.fixture(scope="module")
def from_folder(serve, folder):
    result = serve(str(folder))
    assert result["bypass"] is None
    return result


@pytest.fixture
def s3_variables(folder, tmp_path, monkeypatch):
    """Puts the model at s3://models/tiny on a real server."""
    if shutil.which("minio") is None:
        pytest.skip("minio is not installed")
    pytest.importorskip("runai_model_streamer_s3")
    from kvgrid.engine.patches.object_stores import s3_client

    port = free_port()
    variables = S3_KEYS | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }
    for name, value in (variables | NO_OTHER_HOSTS).items():
        monkeypatch.setenv(name, value)
    user, password = S3_KEYS.values()
    server_variables = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(tmp_path)}
    server_variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"}
    command = ["minio", "server", "--quiet", f"--address=127.0.0.1:{port}", tmp_path / "data"]
    with subprocess.Popen(command, env=os.environ | server_variables) as server:
        try:
            wait_until_listening(server, port)
            client = s3_client()
            client.create_bucket(Bucket="models")
            for path in folder.iterdir():
                client.upload_file(path, "models", f"tiny/{path.name}")
            yield variables
        finally:
            server.kill()


def wait_until_listening(server, port):
    while server.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    pytest.fail("minio did not start")


def test_a_gated_model_needs_only_hf_token_and_shares_its_chunks_with_a_folder(serve, from_folder):
    assert serve(NAME, {"hf_token": TOKEN}) == from_folder


def test_a_model_from_modelscope_shares_its_chunks_with_a_folder(serve, request):
    pytest.importorskip("modelscope")
    assert serve(NAME, VLLM_USE_MODELSCOPE="true") == request.getfixturevalue("from_folder")


def test_a_model_from_s3_is_cached(s3_variables, serve, from_folder):
    result = serve("s3://models/tiny", **s3_variables)
    assert (result["bypass"], result["answer"]) == (None, from_folder["answer"])


def test_s3_tells_weights_of_the_same_size_apart(s3_variables, tmp_path):
    from kvgrid.engine.patches.object_stores import s3_client
    from kvgrid.engine.weight_objects import list_weights

    def content(url):
        return list_weights(url)["model.safetensors"].content

    before = content("s3://models/tiny")
    for seed in (0, 1):
        weights = make_tiny_llama(tmp_path / "other", seed=seed) / "model.safetensors"
        s3_client().upload_file(weights, "models", "tiny-copy/model.safetensors")
        assert (content("s3://models/tiny-copy/") == before) == (seed == 0)


def test_a_model_from_google_cloud_storage_is_cached(serve, request):
    pytest.importorskip("runai_model_streamer_gcs")
    result = serve(f"gs://{NAME}")
    assert (result["bypass"], result["answer"]) == (None, request.getfixturevalue("from_folder")["answer"])
