"""`kvgrid up` from its options to its clean-up, with no process started."""

import json
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from kvgrid.tools.up import local_cluster, services
from kvgrid.tools.up.haproxy import SETUP_HOOK
from kvgrid.tools.up.order import DeployOrder

STATUS = {
    "warnings": ["The disk tier is small."],
    "replicas": [{"model": "m", "bypass": "it is odd"}, {"model": "m", "bypass": "it is odd"}, {"model": "silent"}],
    "shards": [{"problems": ["a drive is full"]}],
    "index": {"problems": ["Redis is down"]},
}


class FakeProcesses:
    """Records what would be started. Every process is ready at once, and Ctrl-C comes as soon as the server runs."""

    def __init__(self):
        self.commands = {}
        self.environments = {}
        self.order = None
        self.deploy_failure = None
        self.stopped = False

    def start(self, name, command, environment):
        self.commands[name] = command
        self.environments[name] = environment
        if name == "deploy":
            self.order = DeployOrder.read(Path(command[-1]))
            if self.deploy_failure:
                Path(self.order.failure_file).write_text(self.deploy_failure)
        returncode = 1 if self.deploy_failure else 0
        return SimpleNamespace(poll=lambda: returncode, returncode=returncode)

    def wait_until(self, *_):
        pass

    def check(self, _name):
        raise KeyboardInterrupt

    def stop(self):
        self.stopped = True


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = SimpleNamespace(processes=FakeProcesses(), status=dict(STATUS), requests=[], directory=tmp_path / "run")
    machine.directory.mkdir()

    def answer(request):
        machine.requests.append(request)
        return httpx.Response(200, json=machine.status)

    real_client = httpx.Client
    monkeypatch.setattr(
        httpx, "Client", lambda **options: real_client(transport=httpx.MockTransport(answer), **options)
    )
    monkeypatch.setattr(local_cluster, "Processes", lambda _: machine.processes)
    monkeypatch.setattr(local_cluster, "check_machine", lambda *_: None)
    monkeypatch.setattr(local_cluster, "fetch_model", lambda *_, **__: None)
    monkeypatch.setattr("tempfile.mkdtemp", lambda **_: str(machine.directory))
    monkeypatch.setattr("time.sleep", lambda _: None)
    for name in ("KVGRID_API_KEY", "KVGRID_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    return machine


@pytest.fixture
def up(kvgrid, machine):
    return lambda *options: kvgrid("up", "--model", "org/model", "--redis-url", "unix:///unused", *options)


def test_ctrl_c_saves_the_cache_and_leaves_nothing(up, machine):
    code, printed = up("--port", 8123)
    assert code == 0
    assert "kvgrid is serving at http://127.0.0.1:8123." in printed
    assert [request.url.path for request in machine.requests] == ["/cache/status", "/cache/flush"]
    assert machine.processes.stopped
    assert not machine.directory.exists()


def test_the_deploying_process_gets_the_settings_and_the_names_of_the_configs_variables(up, machine, tmp_path):
    application = {"import_path": "kvgrid.app:build", "args": {"gateways": 3}, "runtime_env": {"env_vars": {"A": "b"}}}
    (tmp_path / "c.yaml").write_text(json.dumps({"applications": [application], "http_options": {"port": 8124}}))
    up("c.yaml")
    order = machine.processes.order
    assert (order.host, order.port, order.variable_names) == ("127.0.0.1", 8124, ["A"])
    assert (order.arguments["gateways"], order.arguments["redis_url"]) == (3, "unix:///unused")
    assert machine.processes.environments["deploy"]["A"] == "b"


def test_the_hook_that_ray_loads_by_name_exists():
    assert callable(pkgutil.resolve_name(SETUP_HOOK))


def test_each_problem_of_the_new_server_is_one_warning(up):
    _, printed = up()
    assert [line for line in printed.splitlines() if line.startswith("Warning")] == [
        "Warning: Redis is down",
        "Warning: The disk tier is small.",
        "Warning: a drive is full",
        "Warning: m bypasses the cache: it is odd",
    ]


def test_a_status_of_the_first_release_has_no_warnings(up, machine):
    del machine.status["warnings"]
    assert up()[0] == 0


def test_beyond_loopback_it_makes_an_admin_key_and_warns_of_the_open_port(up, machine):
    _, printed = up("--host", "::", "--port", 8125)
    admin_key = machine.processes.order.arguments["admin_key"]
    assert machine.requests[-1].headers["authorization"] == f"Bearer {admin_key}"
    assert admin_key not in printed
    assert "serving at http://[::1]:8125." in printed
    assert "with no --api-key" in printed
    assert machine.processes.environments["ray-0"]["RAY_SERVE_ENABLE_HA_PROXY"] == "0"


def test_a_failed_deployment_keeps_the_logs_but_not_the_keys(up, machine):
    machine.processes.deploy_failure = "SetupError: No room."
    message, _ = up("--api-key", "hunter2")
    assert message == f"kvgrid: No room.\nThe logs are in {machine.directory}"
    assert not any("hunter2" in file.read_text() for file in machine.directory.iterdir())
    assert machine.processes.stopped


def test_the_gpus_are_shared_out_among_the_nodes(up, machine, monkeypatch):
    monkeypatch.setattr(services, "visible_gpus", lambda: ["4", "5", "6"])
    up("--nodes", 2)
    processes = machine.processes
    assert processes.environments["ray-0"]["CUDA_VISIBLE_DEVICES"] == "4"
    assert processes.environments["ray-1"]["CUDA_VISIBLE_DEVICES"] == "5,6"
    assert {"--head", "--num-gpus=1"} <= set(processes.commands["ray-0"])
    assert {f"--address={processes.order.address}", "--num-gpus=2"} <= set(processes.commands["ray-1"])
