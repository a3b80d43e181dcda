"""Changes to a deployment that serves streams, made with `serve deploy` and with `kvgrid reload`."""

import copy
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.e2e.harness import BIN, ENGINE_FLAGS, START_TIMEOUT_S, Client, assert_same, kvgrid_up, tiers, tokens
from tests.e2e.network import can_make_hosts
from tests.e2e.ray_cluster import RayCluster
from tests.support import wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.long]

STREAMS = 2
REVOCATION_S = 10
LONG_DRAIN = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "20"}
"""How long a draining gateway takes new connections. `kvgrid up` sets 2 s, in which no reload can end."""
ADMIN_KEY = "none"
"""What the harness's clients send."""


class ServeDeploy:
    def __init__(self, directory, config):
        self.client = RayCluster()
        self.stop = lambda: self.client.close(keep_logs_in=directory / "ray-logs")
        self._config = config

    def start(self):
        self.client.add_node("a")
        assert not self.apply(self._config)
        self.client.ready()

    def send(self, config):
        self.client.deploy(**config)

    def apply(self, config):
        """Returns what went wrong, if anything did."""
        self.send(config)
        return self.client.failure()


class KvgridUp:
    def __init__(self, directory, config):
        self._file = directory / "config.json"
        self._file.write_text(json.dumps(config, default=str))
        self.client = kvgrid_up(None, config["cache"]["dirs"], self._file, environment=LONG_DRAIN, engine_flags=[])
        self.stop = self.client.stop

    def start(self):
        self.client.ready()
        wait_for(lambda: "is serving" in self.client.output)

    def send(self, config):
        self._file.write_text(json.dumps(config, default=str))
        command = [BIN / "kvgrid", "reload", "--port", str(self.client.http.base_url.port)]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    def apply(self, config):
        with self.send(config) as reload:
            _, errors = reload.communicate(timeout=START_TIMEOUT_S)
        assert bool(reload.returncode) == bool(errors)
        return errors


@pytest.fixture(scope="class")
def running(request, tiny_model, tmp_path_factory):
    if request.cls.way is ServeDeploy and not can_make_hosts():
        pytest.skip("network namespaces need root and iproute2")
    directory = tmp_path_factory.mktemp("changes")
    config = {
        "models": [{"model": tiny_model, "threads": 1, "engine_args": ENGINE_FLAGS}],
        "cache": {"dirs": directory / "cache", "dram": "16MiB", "disk": "32MiB"},
        "admin_key": ADMIN_KEY,
        "tenants": {"steady": {"api_keys": ["steady-key", "leaked-key"]}},
    }
    server = request.cls.way(directory, config)
    try:
        server.start()
        yield server, config
    finally:
        server.stop()


@pytest.fixture
def server(running):
    """Each test ends with the first config, so each also rolls back."""
    return running[0]


@pytest.fixture
def first(running):
    return running[1]


@pytest.fixture
def config(first):
    return copy.deepcopy(first)


def status_for(server, key, url="", model="tiny"):
    body = {"model": model, "prompt": [5], "max_tokens": 1}
    headers = {"authorization": f"Bearer {key}"}
    return server.client.http.post(f"{url}/v1/completions", json=body, headers=headers).status_code


def engines(server):
    """The process ids of each replica, with those of its engine."""
    replicas = [psutil.Process(replica["pid"]) for replica in server.client.status()["replicas"]]
    return {(replica.pid, *sorted(child.pid for child in replica.children())) for replica in replicas}


def gateways(server):
    client = server.client
    processes = client.head.processes() if isinstance(server, ServeDeploy) else client.descendants()
    return {process for process in processes if process.is_running() and is_gateway(process)}


def is_gateway(process):
    try:
        return "kvgrid:Gateway" in " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return False


@contextmanager
def streaming(server, streams=STREAMS):
    """Keeps streams open until the block ends, and fails unless each one is whole. Yields the replicas that served."""
    ended = threading.Event()
    replicas = []

    def stream_in_turn():
        while not ended.is_set():
            body = {"model": "tiny", "prompt": tokens(8), "max_tokens": 60, "ignore_eos": True, "stream": True}
            body["stream_options"] = {"include_usage": True}
            answer = server.client.http.post(
                "/v1/completions", json=body, headers={"authorization": "Bearer steady-key"}
            )
            assert answer.status_code == 200, answer.text
            *_, last, done = answer.text.strip().split("\n\n")
            usage = json.loads(last.removeprefix("data: "))
            assert (usage["usage"]["completion_tokens"], done) == (60, "data: [DONE]")
            replicas.append(usage["kvgrid"]["replica"])

    with ThreadPoolExecutor(streams) as clients:
        results = [clients.submit(stream_in_turn) for _ in range(streams)]
        try:
            wait_for(lambda: replicas or any(result.done() for result in results))
            yield replicas
        finally:
            ended.set()
    for result in results:
        result.result()
    print(f"{len(replicas)} streams, none failed")


def seconds_to_revoke(server, config, url=""):
    """From before the command that deploys `config` to the first refusal."""
    assert status_for(server, "leaked-key", url) == 200
    config["tenants"]["steady"]["api_keys"].remove("leaked-key")
    began = time.monotonic()
    server.send(config)
    wait_for(lambda: status_for(server, "leaked-key", url) == 401, 60, pause_s=0.25)
    seconds = time.monotonic() - began
    print(f"refused after {seconds:.1f} s")
    return seconds


class Changes:
    def test_tenants_keys_and_replicas_change_under_traffic_with_no_restart(self, server, first, config):
        first_engine, first_gateways = engines(server), gateways(server)
        with streaming(server) as served:
            assert status_for(server, "new-key") == 401
            config["tenants"]["new"] = {"api_keys": ["new-key"], "dram": "4MiB"}
            assert not server.apply(config)
            wait_for(lambda: status_for(server, "new-key") == 200)
            assert "new" in server.client.status()["tenants"]

            revocation_s = seconds_to_revoke(server, config)

            config["models"][0]["replicas"] = 2
            config["routing"] = "round_robin"
            assert not server.apply(config)
            wait_for(lambda: len(set(served)) == 2)
            assert first_engine < engines(server)

            assert not server.apply(first)
            assert (status_for(server, "new-key"), status_for(server, "leaked-key")) == (401, 200)
        assert (engines(server), gateways(server)) == (first_engine, first_gateways)
        assert len(first_gateways) == 1
        assert revocation_s < REVOCATION_S

    def test_a_bad_config_is_refused_and_stops_nothing(self, server, first, config):
        first_engine = engines(server)
        with streaming(server, streams=1):
            config["tenants"]["twin"] = {"api_keys": ["steady-key"]}
            failure = server.apply(config)
            assert "The tenants steady and twin have a key in common" in failure
            assert "steady-key" not in failure

            config["tenants"]["twin"] = {"api_keys": ["twin-key"]}
            config["models"][0]["engine_args"].append("--max-modle-len=64")
            assert "--max-modle-len" in server.apply(config)
            assert status_for(server, "twin-key") == 401
            assert not server.apply(first)
        assert engines(server) == first_engine


class TestServeDeploy(Changes):
    way = ServeDeploy

    def test_a_running_engine_reports_its_load_once_it_is_autoscaled(self, server, first, config):
        first_engine = engines(server)
        scaling = {"max_replicas": 2, "initial_replicas": 1, "target_ongoing_requests": 1, "upscale_delay_s": 0}
        config["models"][0]["autoscaling"] = scaling | {"look_back_period_s": 2, "metrics_interval_s": 0.5}
        config["models"][0]["max_ongoing_requests"] = 2

        def target():
            return server.client.application()["deployments"].get("Replica-tiny", {}).get("target_num_replicas")

        assert not server.apply(config)
        with streaming(server, streams=3):
            wait_for(lambda: target() == 2, pause_s=0.5)
            assert not server.apply(first)
        assert engines(server) == first_engine


class TestKvgridUp(Changes):
    way = KvgridUp

    def test_it_goes_back_from_a_config_whose_engine_cannot_start(self, server, config):
        first_engine = engines(server)
        too_few_blocks = [*ENGINE_FLAGS, "--served-model-name=second", "--num-gpu-blocks-override=2"]
        config["models"].append(config["models"][0] | {"engine_args": too_few_blocks})
        with streaming(server, streams=1):
            failure = server.apply(config)
        assert "vLLM cannot start" in failure
        assert "The earlier config is back" in failure
        assert engines(server) == first_engine
        assert [model["id"] for model in server.client.http.get("/v1/models").json()["data"]] == ["tiny"]

    def test_an_added_model_leaves_the_other_alone_and_a_draining_gateway_takes_a_revocation(
        self, server, first, config
    ):
        first_engine = engines(server)
        (old_gateway,) = gateways(server)
        (port,) = {end.laddr.port for end in old_gateway.net_connections() if 30000 <= end.laddr.port < 31000}
        url = f"http://127.0.0.1:{port}"
        never_started = {"autoscaling": {"min_replicas": 0, "initial_replicas": 0}}
        config["models"].append(config["models"][0] | never_started)
        config["models"][1]["engine_args"] = [*ENGINE_FLAGS, "--served-model-name=second"]

        def served_models():
            """On a new connection, since one that is kept alive stays with the old gateway."""
            answer = server.client.http.get("/v1/models", headers={"connection": "close"})
            return [model["id"] for model in answer.raise_for_status().json()["data"]]

        with streaming(server, streams=1):
            server.send(config)
            wait_for(lambda: served_models() == ["tiny", "second"], START_TIMEOUT_S, pause_s=0.5)
            revocation_s = seconds_to_revoke(server, config, url)
            wait_for(lambda: not old_gateway.is_running(), 120, pause_s=1)
            assert status_for(server, "leaked-key") == 401

            server.send(first)
            wait_for(lambda: served_models() == ["tiny"], pause_s=0.5)
            assert server.client.healthy()
        assert engines(server) == first_engine
        assert revocation_s < REVOCATION_S

    def test_an_engine_without_prefix_caching_hits_only_below_hbm_and_takes_a_thinking_budget(
        self, server, first, config
    ):
        arguments = {
            "served_model_name": "chat",
            "max_model_len": 2048,
            "num_gpu_blocks_override": 300,
            "enable_prefix_caching": False,
            "reasoning_config": {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"},
        }
        config["models"].append(config["models"][0] | {"engine_args": arguments})
        client = Client(server.client.url, ADMIN_KEY)
        client.http.headers["connection"] = "close"  # a connection that is kept alive stays with the old gateway
        assert not server.apply(config)
        wait_for(lambda: len(gateways(server)) == 1 and client.http.get("/v1/models/chat").is_success, 120, pause_s=1)

        prompt = tokens(600)
        client.complete(prompt, model="chat")
        client.flush()
        again = client.complete(prompt, model="chat", restore="always")
        assert again["kvgrid"]["cached"] == tiers(dram=512)
        assert_same(again, client.uncached(prompt))

        message = {"model": "chat", "max_tokens": 1100, "thinking": {"type": "enabled", "budget_tokens": 1024}}
        message["messages"] = [{"role": "user", "content": str(tokens(90))}]
        body = {"request": message, "tenant": "steady"}
        assert "bypass" not in client.post("/cache/warm", body)
        assert client.post("/cache/pin", body | {"ttl": 60})["tokens"] >= 512
        assert client.post("/cache/explain", body)["restorable_tokens"] >= 512
        client.post("/cache/unpin", body)
        assert not server.apply(first)

    def test_a_stray_file_splits_the_pool_and_the_status_names_it(self, server, first, config):
        def splits():
            return [warning for warning in server.client.status()["warnings"] if "is split" in warning]

        stray_file = Path(config["models"][0]["model"]) / "training_args.bin"
        config["models"][0]["replicas"] = 2
        stray_file.write_bytes(b"stray")
        try:
            assert not server.apply(config)
        finally:
            stray_file.unlink()
        (warning,) = wait_for(splits)
        assert "the file training_args.bin" in warning

        assert not server.apply(first)
        wait_for(lambda: not splits())
