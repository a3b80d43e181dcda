"""`kvgrid reload` and its other end, over their real socket, with no process started."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvgrid.tools.up import changes, reloader
from kvgrid.tools.up.changes import Change, read_change
from kvgrid.tools.up.order import DeployOrder
from kvgrid.tools.up.reload_command import reload, socket_address
from kvgrid.tools.up.source import ConfigSource
from kvgrid_cache.types.errors import SetupError

ARGUMENTS = {"models": [{"model": "org/m"}], "cache": {"disk": 0}, "admin_key": "admin"}
PORT = 100_000 + os.getpid()
"""No server has it."""


class Up:
    """A `kvgrid up` that has started. Each deployment ends as `outcomes` says, or else runs on."""

    def __init__(self, path, variables, nodes, arguments, model):
        self._path = path
        self.write(variables, **arguments)
        self.source = ConfigSource(
            path=path, top={}, cache={}, model=model, engine_flags=[], nodes=nodes, drive_rate=None
        )
        with self.source.read() as config:
            arguments = config.settings.model_dump() | {"redis_url": "unix:///private"}
        order = DeployOrder(
            address="", arguments=arguments, host="", port=0, home="", variable_names=[], failure_file=""
        )
        self.first = Change(config, order)
        self.deployed = []
        self.outcomes = []

    def write(self, variables=None, **arguments):
        application = {"import_path": "kvgrid.app:build", "args": ARGUMENTS | arguments}
        application["runtime_env"] = {"env_vars": variables or {}}
        self._path.write_text(json.dumps({"applications": [application]}))

    def change(self, variables=None, **arguments):
        self.write(variables, **arguments)
        return read_change(self.source, self.first, self.first)

    def deploy(self, order):
        self.deployed.append(order.arguments["gateways"])
        has_ended = bool(self.outcomes)
        was_accepted, failure = self.outcomes.pop(0) if has_ended else (True, "killed")
        return SimpleNamespace(has_ended=has_ended, was_accepted=was_accepted, end=lambda: failure, new_progress=str)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "fetch_model", lambda *_, **__: None)
    monkeypatch.setattr(reloader, "PROGRESS_POLL_S", 0.001)
    monkeypatch.setattr(reloader, "_IDLE_POLL_S", 0.001)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("KVGRID_API_KEY", "KVGRID_ADMIN_KEY", "KVGRID_REDIS_URL"):
        monkeypatch.delenv(name, raising=False)

    def start(variables=None, nodes=1, options=None, **arguments):
        return Up(tmp_path / "c.yaml", variables, nodes, arguments, options or {})

    return start


@pytest.fixture
def up(start):
    up = start()
    with (
        ThreadPoolExecutor(2) as commands,
        socket.create_server(socket_address(PORT), family=socket.AF_UNIX) as listener,
    ):
        up.reloader = reloader.Reloader(listener, up.source, up.first, up.deploy, show=str)
        up.command = lambda: commands.submit(reload, PORT)
        yield up


def failure_of(up, command):
    while not command.done():
        up.reloader.poll()
    return command.exception() and str(command.exception())


def test_a_good_file_is_deployed_with_the_private_redis(up, capsys):
    up.write(gateways=2)
    up.outcomes = [(True, None)]
    assert failure_of(up, up.command()) is None
    assert capsys.readouterr().out == f"Applied {up.source.path}.\n"
    assert (up.deployed, up.reloader.latest.settings.redis_url) == ([2], "unix:///private")


def test_a_bad_file_is_refused_and_nothing_is_deployed(up):
    up.write(gateway=2)
    assert "did you mean 'gateways'? Nothing has changed." in failure_of(up, up.command())
    up.source.path.unlink()
    assert "Cannot read" in failure_of(up, up.command())
    assert up.deployed == []


def test_what_vllm_refuses_needs_no_going_back_and_what_does_not_start_does(up):
    up.outcomes = [(True, None), (False, "Bad flag."), (True, "No room."), (True, None)]
    failures = []
    for gateways in (2, 3, 4):
        up.write(gateways=gateways)
        failures.append(failure_of(up, up.command()))
    assert failures == [None, "Bad flag. Nothing has changed.", "No room. The earlier config is back, with its keys."]
    assert up.deployed == [2, 3, 4, 2]


def test_a_reload_does_not_wait_for_the_one_before(up):
    up.write(gateways=2)
    slow = up.command()
    while not up.deployed:
        up.reloader.poll()
    up.write(gateways=3)
    up.outcomes = [(True, "No room."), (True, None)]
    assert "The earlier config is back" in failure_of(up, up.command())
    assert "has taken over" in failure_of(up, slow)
    assert up.deployed == [2, 3, 2]


def test_with_no_server_the_command_says_so():
    with pytest.raises(SetupError, match=f"No `kvgrid up` of this user serves on port {PORT}"):
        reload(PORT)


def test_a_change_that_an_option_would_hide_is_refused(start):
    up = start(options={"replicas": 1})
    with pytest.raises(SetupError, match=r"models\.0\.replicas has changed, but kvgrid up has an option"):
        up.change(models=[{"model": "org/m", "replicas": 2}])
    with pytest.raises(SetupError, match="api_key has changed"):
        up.change({"KVGRID_API_KEY": "wins"}, api_key="hidden")


def test_changed_variables_are_passed_on_and_a_removed_key_is_emptied(start):
    up = start({"KVT_SAME": "1", "KVGRID_API_KEY": "old", "KVT_KEYS": "a"}, tenants={"t": {"api_keys_env": "KVT_KEYS"}})
    order = up.change({"KVT_SAME": "1", "KVT_NEW": "2"}).order
    assert (order.changed_variables, order.arguments["api_key"]) == ({"KVT_NEW": "2", "KVGRID_API_KEY": ""}, None)
    with pytest.raises(SetupError, match="KVT_SAME cannot be removed"):
        up.change()
    with pytest.raises(SetupError, match="refers to a variable that is not set"):
        up.change({"KVT_SAME": "1", "KVGRID_API_KEY": "${KVT_MISSPELT}"})
    with pytest.raises(SetupError, match="RAY_SETTING cannot change"):
        up.change({"KVT_SAME": "1", "RAY_SETTING": "1"})


@pytest.mark.parametrize(
    ("model", "limit"), [({"replicas": 1}, 2), ({"replicas": 5}, 3), ({"max_replicas_per_node": 1}, 1)]
)
def test_the_spread_over_the_nodes_stays_while_it_leaves_room(start, model, limit):
    up = start(nodes=2, models=[{"model": "org/m", "replicas": 3}])
    assert up.change(models=[{"model": "org/m", **model}]).settings.models[0].max_replicas_per_node == limit
