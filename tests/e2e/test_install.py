"""What a new user gets: no checkout, no constraints file, and no redis-server."""

import os
import subprocess
import sys

import pytest

from tests.e2e.harness import BIN, ENGINE_FLAGS, Server, assert_same, path_without, tiers, tokens

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(1800)]


def wheel(root, folder):
    subprocess.run([BIN / "uv", "build", "--wheel", "--out-dir", folder, root], check=True)
    return next(folder.glob("*.whl"))


def last_commit(root, folder):
    return f"git+{root.as_uri()}"


@pytest.mark.parametrize("source", [wheel, last_commit])
def test_a_clean_install_serves_a_disk_hit(source, plain, tiny_model, tmp_path, pytestconfig, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    programs, package = tmp_path / "env/bin", source(pytestconfig.rootpath, tmp_path)
    subprocess.run([BIN / "uv", "venv", "--python", sys.executable, programs.parent], check=True)
    subprocess.run([BIN / "uv", "pip", "install", "--python", programs / "python", package], check=True)
    path = os.pathsep.join(folder for folder in path_without("redis-server").split(os.pathsep) if folder != str(BIN))
    command = [programs / "kvgrid", "up", "--model", tiny_model, "--port", "{port}", "--cache-dir", "cache"]
    command += ["--dram", "64MiB", "--restore", "always", "--", *ENGINE_FLAGS]
    server, prompt = Server(command, environment={"PATH": path, "CUDA_VISIBLE_DEVICES": ""}).ready(), tokens(1300)
    try:
        server.complete(prompt)
        server.clear("hbm", "dram")
        answer = server.complete(prompt)
        assert (answer["kvgrid"]["cached"], server.status()["index"]["kind"]) == (tiers(disk=1280), "embedded")
        assert_same(answer, plain.uncached(prompt))
        assert server.http.get("/cache/").is_success
        server.assert_idle()
    finally:
        server.stop()
