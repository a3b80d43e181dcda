"""Starts real servers, and talks to them."""

import json
import os
import random
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from kvgrid.engine.environment import prepare_process
from kvgrid.tools.up.processes import free_port
from tests.support import wait_for

BIN = Path(sys.executable).parent
START_TIMEOUT_S = 500
ENGINE_FLAGS = [
    *("--served-model-name", "tiny", "--max-model-len", "4096", "--num-gpu-blocks-override", "300"),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
]
"""The engine's cache holds 4,800 tokens, so that a few long requests preempt each other."""
H2C_UPGRADE = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQCAAAAAAIAAAAA"}
"""The headers that `curl --http2` adds to a request without TLS."""


def tokens(count, seed=None):
    rng = random.Random(seed)
    return [rng.randrange(100, 49000) for _ in range(count)]


def tiers(**counts):
    return {"hbm": 0, "dram": 0, "disk": 0, "remote": 0} | counts


def hits(answer):
    return sum(answer["kvgrid"]["cached"].values())


def assert_same(answer, reference):
    for choice, expected in zip(answer["choices"], reference["choices"], strict=True):
        assert choice["text"] == expected["text"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-3)


class Client:
    def __init__(self, url, key=None, transport=None):
        self.url, self.key = url, key or "none"
        headers = {"authorization": f"Bearer {self.key}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=180, transport=transport, trust_env=False)

    def post(self, path, body=None, **options):
        response = self.http.post(path, json=body, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt, replica=None, session=None, restore=None, headers=None, **fields):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 1} | fields
        headers = {"x-kvgrid-replica": replica, "x-session-id": session, "x-kvgrid-restore": restore} | (headers or {})
        answer = self.post("/v1/completions", body, headers={name: value for name, value in headers.items() if value})
        if "kvgrid" in answer:
            assert sum(answer["kvgrid"]["cached"].values()) == answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            if not fields.get("use_beam_search"):
                assert hits(answer) + sum(answer["kvgrid"]["missed"].values()) == answer["usage"]["prompt_tokens"]
        return answer

    def uncached(self, prompt, **fields):
        """A fresh salt shares no block with any earlier request."""
        answer = self.complete(prompt, cache_salt=secrets.token_hex(), headers={"x-kvgrid-store": "false"}, **fields)
        assert "kvgrid" not in answer or not hits(answer)
        return answer

    def healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def status(self):
        return self.http.get("/cache/status").raise_for_status().json()

    def replicas(self):
        return [replica["id"] for replica in self.status()["replicas"]]

    def flush(self):
        return self.post("/cache/flush")

    def clear(self, *tiers):
        return self.post("/cache/clear", {"tiers": list(tiers)})

    def busy(self):
        """What keeps the cluster from being idle and well."""
        status = self.status()
        gauges = {
            "replicas": (
                "problems",
                "requests_running",
                "open_requests",
                "leases",
                "transfers_in_flight",
                "blocks_in_use",
            ),
            "shards": ("problems", "leases", "pinned_slots", "reads_in_flight", "loans"),
        }
        return [
            (name, part[name]) for kind in gauges for part in status[kind] for name in gauges[kind] if part.get(name)
        ]

    def assert_idle(self):
        try:
            wait_for(lambda: not self.busy(), 30)
        except AssertionError:
            pytest.fail(f"not idle: {self.busy()}")


class Server(Client):
    """A process that serves on a free loopback port."""

    def __init__(self, command, key=None, environment=None):
        port = free_port()
        host = command[command.index("--host") + 1] if "--host" in command else "127.0.0.1"
        super().__init__(f"http://{host}:{port}", key)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [str(part).replace("{port}", str(port)) for part in command]
        self.process = subprocess.Popen(
            command, stdout=self._log, stderr=self._log, env=os.environ | (environment or {}), start_new_session=True
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def ready(self):
        try:
            wait_for(lambda: self.process.poll() is not None or self.healthy(), START_TIMEOUT_S)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.stop()
            raise
        return self

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        """Sends Ctrl-C, and returns the processes that outlived the server, after killing them."""
        if self.process.poll() is not None:
            return []
        family = self.descendants()
        os.killpg(self.process.pid, signal.SIGINT)
        self.process.wait(90)
        left = [process for process in family if process.is_running()]
        for process in left:
            process.kill()
        return left


def kvgrid_up(model, cache_dir, *options, key=None, environment=None, engine_flags=ENGINE_FLAGS):
    """`model` is None if `options` name a config file with models."""
    command = [BIN / "kvgrid", "up", "--port", "{port}", "--cache-dir", cache_dir, "--no-dashboard"]
    command += ["--model", model] if model else []
    return Server([*command, *options, "--", *engine_flags], key, {"CUDA_VISIBLE_DEVICES": ""} | (environment or {}))


def plain_vllm(model, engine_flags=ENGINE_FLAGS, threads=1):
    command = [BIN / "vllm", "serve", model, "--host", "127.0.0.1", "--port", "{port}", *engine_flags]
    environment = dict(os.environ)
    prepare_process(False, threads, environment)
    return Server([*command, "--enable-prompt-tokens-details"], environment=environment)


def bench(server, out, *options):
    command = [BIN / "kvgrid", "bench", *options, "--url", server.url, "--api-key", server.key, "--out", out]
    subprocess.run(command, check=True, timeout=300)
    (run,) = json.loads((out / "report.json").read_text())["runs"]
    assert run["failed"] == 0
    return run


def path_without(program):
    folders = os.environ["PATH"].split(os.pathsep)
    return os.pathsep.join(folder for folder in folders if not shutil.which(program, path=folder))
