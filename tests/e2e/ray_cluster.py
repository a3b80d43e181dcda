"""A Ray cluster as an operator would run it: `ray start` on each host, a Redis with a password, and `serve deploy`."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import redis
import yaml

from kvgrid.tools.examples import configs_directory
from kvgrid.tools.up.services import ray_environment
from tests.e2e.harness import BIN, START_TIMEOUT_S, Client
from tests.e2e.network import FromHost, Network
from tests.support import wait_for

_INJECTED_FAULTS = Path(__file__).with_name("injected_faults")
_CONTROLLER_OPTIONS = yaml.safe_load((configs_directory() / "pool.yaml").read_text())["controller_options"]
_GCS_REDIS_PORT = 6390


class RayCluster(Client):
    """As a client, it talks to the application from the head node."""

    def __init__(self, key=None, fault_tolerant=False):
        """With `fault_tolerant`, Ray keeps its state in a Redis of its own, and the workers have proxies."""
        self.directory = Path(tempfile.mkdtemp(prefix="kvc-", dir="/tmp"))
        self.network = Network()
        self.head = self.network.add_host()
        self.key = key
        self.talk_from(self.head)
        self._dashboard = httpx.Client(transport=FromHost(self.head), timeout=180, trust_env=False)
        self._fault_tolerant = fault_tolerant
        self.environment = ray_environment(self.directory) | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # on the namespaces' own addresses, not on loopback
            "UCX_NET_DEVICES": "eth0",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HF_HUB_OFFLINE": "1",
            # With an empty one, every gateway and replica would inspect the model's class in a process of its own.
            "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm")),
            "KVT_FAULTS": str(self.directory),
            "PYTHONPATH": os.pathsep.join(filter(None, (str(_INJECTED_FAULTS), os.environ.get("PYTHONPATH")))),
        }
        for name in _CONTROLLER_OPTIONS["runtime_env"]["env_vars"]:  # the config alone must be enough
            del self.environment[name]
        self.hosts = {}
        self._password = secrets.token_hex()
        self.start_redis()
        if fault_tolerant:
            self.environment["RAY_gcs_rpc_server_reconnect_timeout_s"] = "600"
            self.environment["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "30"  # a proxy may start beside full traffic
            command = ["redis-server", "--port", _GCS_REDIS_PORT, "--requirepass", self._password, "--save", ""]
            self._start(self.network.switch, "gcs-redis", command, "Ready to accept")

    def talk_from(self, host):
        """Later requests go to this host's proxy."""
        self.client_host = host
        super().__init__("http://127.0.0.1:8000", self.key, transport=FromHost(host))

    def start_redis(self):
        command = ["redis-server", "--requirepass", self._password, "--save", ""]
        self._redis = self._start(self.network.switch, "redis", command, "Ready to accept")
        self.redis_url = f"redis://:{self._password}@{self.network.switch.address}"

    def redis_pid(self):
        return self._redis.pid

    @contextmanager
    def redis_down(self):
        self._redis.kill()
        self._redis.wait()
        try:
            yield
        finally:
            self.start_redis()

    def ask_redis(self, *command):
        with self.network.switch.inside(), redis.Redis.from_url(self.redis_url, socket_timeout=2) as client:
            return client.execute_command(*command)

    def add_node(self, name, *options, **labels):
        """The first node is the head. Each keeps its chunks in a folder of its name."""
        host = self.hosts[name] = self.network.add_host() if self.hosts else self.head
        return self._start_node(name, host, options, labels)

    def restart_node(self, name, **labels):
        """Starts a node that was powered off, at the address that it had."""
        return self._start_node(name, self.hosts[name], (), labels)

    def _start_node(self, name, host, options, labels):
        labels = ",".join(f"{key}={value}" for key, value in {"kvgrid/subdir": name, **labels}.items())
        command = [BIN / "ray", "start", "--block", f"--node-ip-address={host.address}", f"--labels={labels}"]
        command += ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={1 << 30}", "--disable-usage-stats"]
        command += ["--head"] if host is self.head else [f"--address={self.head.address}:6379"]
        variables = {}
        if host is self.head and self._fault_tolerant:
            command += [f"--redis-password={self._password}"]
            variables["RAY_REDIS_ADDRESS"] = f"{self.network.switch.address}:{_GCS_REDIS_PORT}"
            # All hosts share this file and a list of processes, from which Ray would take it that a head still runs.
            (self.directory / "ray/ray_current_cluster").unlink(missing_ok=True)
        self._start(host, name, [*command, *options], "Ray runtime started", **variables)
        return host

    def run(self, *command, host=None, environment=None, **options):
        with (host or self.head).inside():
            environment = self.environment | (environment or {})
            return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, **options)

    def deploy(self, **arguments):
        """Returns at once, as `serve deploy` does."""
        self._deploy_all([{"name": "kvgrid", "import_path": "kvgrid.app:build", "args": arguments}])

    def _deploy_all(self, applications):
        config = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1"}, "applications": applications}
        if self._fault_tolerant:  # "every interface" is those of a host's namespace, which lead nowhere else
            config |= {"proxy_location": "EveryNode", "http_options": {"host": "0.0.0.0"}}
        config["controller_options"] = _CONTROLLER_OPTIONS
        path = self.directory / "serve.yaml"
        path.write_text(yaml.safe_dump(json.loads(json.dumps(config, default=str))))
        self.deploy_file(path)

    def deploy_file(self, path):
        result = self.run(BIN / "serve", "deploy", path)
        assert result.returncode == 0, result.stderr

    def dashboard(self, path):
        headers = {"authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        return self._dashboard.get(f"http://127.0.0.1:8265{path}", headers=headers).raise_for_status().json()

    def application(self):
        return self.dashboard("/api/serve/applications/")["applications"]["kvgrid"]

    def delete(self):
        self._deploy_all([])
        wait_for(lambda: not self.dashboard("/api/serve/applications/")["applications"], 180, pause_s=1)

    def failure(self):
        """Waits for the deployment's end, and returns what went wrong, if anything did."""
        wait_for(lambda: self.application()["status"] in ("RUNNING", "DEPLOY_FAILED"), START_TIMEOUT_S, pause_s=1)
        application = self.application()
        return "".join(part["message"] for part in (application, *application["deployments"].values()))

    def ready(self):
        failure = self.failure()
        assert not failure, failure
        wait_for(self.healthy)
        return self

    def node_ids(self):
        nodes = self.dashboard("/api/v0/nodes?detail=1")["data"]["result"]["result"]
        return {node["labels"]["kvgrid/subdir"]: node["node_id"] for node in nodes if node["state"] == "ALIVE"}

    def close(self, keep_logs_in=None):
        self.network.close()
        if keep_logs_in and (logs := self.directory / "ray/session_latest/logs").exists():
            shutil.copytree(logs, keep_logs_in, dirs_exist_ok=True)
        shutil.rmtree(self.directory, ignore_errors=True)

    def _start(self, host, name, command, when_ready, **variables):
        log = self.directory / f"{name}.log"
        with log.open("w") as file:
            environment = self.environment | variables
            process = host.start(command, env=environment, cwd=self.directory, stdout=file, stderr=file)
        wait_for(lambda: process.poll() is not None or when_ready in log.read_text(), 180)
        assert process.poll() is None, log.read_text()
        return process
