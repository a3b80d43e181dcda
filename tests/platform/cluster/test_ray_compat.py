"""Each private part of Ray that kvgrid uses is still where it was, and still does what kvgrid needs of it."""

import inspect
import json
import logging.config
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import services
from ray._private.authentication import http_token_authentication
from ray.scripts import scripts
from ray.serve import context
from ray.serve._private import common, constants, logging_utils, replica
from ray.serve._private.client import ServeControllerClient
from ray.serve.config import RequestRouterConfig
from ray.serve.schema import LoggingConfig
from ray.util.metrics import Counter

from kvgrid.cluster import ray_compat
from kvgrid.messages import Call
from kvgrid_cache.shard.counters import add

ROOT = Path(__file__).parents[3]


def ray_source(path):
    return Path(ray.__file__).with_name("serve").joinpath(path).read_text()


def test_importing_it_does_not_import_ray():
    code = "import sys, kvgrid.cluster.ray_compat; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_no_other_module_uses_a_private_part_of_ray():
    private = re.compile(r"\b(ray|serve)(\.\w+)*\._[a-z]|__ray_call__|__internal_head__")
    sources = [*ROOT.glob("platform/kvgrid/**/*.py"), *ROOT.glob("router/**/*.py"), *ROOT.glob("cache/**/*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["ray_compat.py"]


def test_the_head_node_has_the_resource_that_is_asked_for():
    assert list(ray_compat.head_node_resources()) == [HEAD_NODE_RESOURCE_NAME]


def test_the_autoscaler_reads_a_replicas_load_under_that_name():
    assert ray_compat.RUNNING_REQUESTS_METRIC == common.RUNNING_REQUESTS_KEY


def test_ray_still_reports_what_decides_whether_a_node_may_go(monkeypatch):
    from ray._private import state, worker
    from ray.core.generated import autoscaler_pb2, gcs_pb2

    reply = autoscaler_pb2.GetClusterStatusReply()
    reply.autoscaling_state.last_seen_cluster_resource_state_version = 1
    add_node = reply.cluster_resource_state.node_states.add
    total = {"GPU": 1, "object_store_memory": 9}
    add_node(node_id=b"\1", ray_node_type_name="gpu", total_resources=total, available_resources={"GPU": 1})
    add_node(node_id=b"\2", total_resources=total, idle_duration_ms=1500)
    add_node(node_id=b"\3", status=autoscaler_pb2.NodeStatus.DEAD)
    gcs = SimpleNamespace(get_cluster_status=lambda timeout_s: reply.SerializeToString())
    monkeypatch.setattr(worker.global_worker, "gcs_client", gcs, raising=False)
    assert ray_compat.autoscaler_state() == (2, [("01", "gpu", False, 0), ("02", "", True, 1.5)])

    actor = gcs_pb2.ActorTableData(class_name="Training", address={"node_id": b"\1"}).SerializeToString()
    table = SimpleNamespace(get_actor_table=lambda job, name: [actor] * (name == "ALIVE"))
    monkeypatch.setattr(state.state, "_connect_and_get_accessor", lambda: table)
    assert ray_compat.actor_classes_by_node() == {"01": ["Training"]}
    assert ray_compat.serve_replica_class("app", "Gateway") == "ServeReplica:app:Gateway"


@pytest.mark.parametrize("version_2", [False, True])
@pytest.mark.parametrize("config", [None, "cluster.yaml"])
def test_the_autoscaler_of_a_fixed_cluster_is_known_by_its_command_line(monkeypatch, version_2, config):
    start = Mock()
    monkeypatch.setattr(services, "start_ray_process", start)
    services.start_monitor("10.0.0.1:6379", "logs", autoscaling_config=config, autoscaler_v2=version_2)
    process = SimpleNamespace(info={"cmdline": start.call_args.args[0]})
    monkeypatch.setattr("psutil.process_iter", lambda _: [process])
    assert ray_compat.autoscaler_only_watches("10.0.0.1:6379") == (config is None)
    assert not ray_compat.autoscaler_only_watches("10.0.0.2:6379")


def test_exported_variables_are_expanded(monkeypatch):
    monkeypatch.setenv("KVT_ROOT", "/models")
    monkeypatch.setenv("KVT_PATH", "")
    ray_compat.export_env_vars({"KVT_PATH": "${KVT_ROOT}/llama${KVT_UNSET}"})
    assert os.environ["KVT_PATH"] == "/models/llama"


def test_the_autoscalers_command_line_names_its_cluster_and_its_config():
    source = inspect.getsource(services.start_monitor)
    assert "--gcs-address=" in source
    assert "--autoscaling-config=" in source


@pytest.mark.parametrize(("name", "exists"), [(constants.SERVE_CONTROLLER_NAME, True), ("app:supervisor", False)])
def test_serves_controller_is_known_by_its_name(monkeypatch, name, exists):
    monkeypatch.setattr(ray.util, "list_named_actors", lambda all_namespaces: [{"name": name}])
    assert ray_compat.serve_controller_exists() == exists


@pytest.mark.parametrize("haproxy", [False, True])
def test_http_options_come_from_serves_client(monkeypatch, haproxy):
    assert isinstance(ServeControllerClient.http_config, property)
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(constants, "RAY_SERVE_ENABLE_HA_PROXY", haproxy)
    monkeypatch.setattr(context, "_cached_client_from_current_session", lambda: True)
    monkeypatch.setattr(context, "_global_client", SimpleNamespace(http_config="options"))
    assert ray_compat.serve_http_options() == "options"
    assert ray_compat.haproxy_http_options() == ("options" if haproxy else None)


def test_a_running_controller_says_whether_it_runs_haproxy(monkeypatch):
    assert "self._ha_proxy_enabled =" in ray_source("_private/controller.py")
    assert "def __ray_call__(" in inspect.getsource(ray.actor)
    call = SimpleNamespace(remote=lambda read: read(SimpleNamespace(_ha_proxy_enabled=True)))
    monkeypatch.setattr(ray, "get_actor", lambda name, namespace: SimpleNamespace(__ray_call__=call))
    assert ray_compat.ask_for_haproxy() is True


def test_before_serve_has_started_a_task_on_the_head_says_whether_it_would_run_haproxy(monkeypatch):
    def remote(num_cpus, resources):
        assert HEAD_NODE_RESOURCE_NAME in resources
        return lambda function: SimpleNamespace(remote=function)

    monkeypatch.setattr(ray, "get_actor", Mock(side_effect=ValueError))
    monkeypatch.setattr(ray, "remote", remote)
    monkeypatch.setattr(constants, "RAY_SERVE_ENABLE_HA_PROXY", True)
    assert ray_compat.ask_for_haproxy() is True


@pytest.mark.parametrize(("node", "address"), [("127.0.0.1", "127.0.0.1:0"), ("192.0.2.1", "[::]:0")])
def test_a_replicas_port_is_local_on_a_loopback_node(monkeypatch, node, address):
    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in ray_source("_private/replica.py")
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: address)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: node)
    ray_compat.keep_serve_port_local()
    assert replica.add_port_to_grpc_server(None, "[::]:0") == address


def test_a_builder_learns_its_applications_name_from_serves_build_task():
    source = ray_source("_private/application_state.py")
    assert "def build_serve_application(\n    import_path: str,\n    code_version: str,\n    name: str," in source

    def build_serve_application(name):
        return ray_compat.application_being_built()

    assert (build_serve_application("shop"), ray_compat.application_being_built()) == ("shop", None)


def test_the_controller_has_the_calls_that_give_a_deployments_target():
    """tests/platform/test_changes.py passes versions and arguments through Serve's own code."""
    source = ray_source("_private/controller.py")
    assert "def list_deployment_ids(self) -> List[DeploymentID]:" in source
    assert 'def get_deployment_info(self, name: str, app_name: str = "") -> bytes:' in source
    assert "deployment_info=deployment_info.to_proto(), route=route" in source
    assert "self._controller: Any = controller" in ray_source("_private/client.py")


def test_a_running_replica_reports_its_load_once_it_is_autoscaled(monkeypatch):
    manager_class = replica.ReplicaMetricsManager
    assert callable(manager_class.start_metrics_pusher)
    monkeypatch.setattr(manager_class, "set_autoscaling_config", manager_class.set_autoscaling_config)  # to put it back
    ray_compat.report_load_after_changes()
    manager = Mock(should_collect_ongoing_requests=lambda: False)
    for config in ("autoscaled", None):
        manager_class.set_autoscaling_config(manager, config)
        assert (manager._autoscaling_config, manager.start_metrics_pusher.call_count) == ("autoscaled", 1)


def test_haproxys_metrics_port_is_local(monkeypatch):
    assert "= start_metrics_wsgi_server(" in ray_source("_private/haproxy.py")
    start = http_token_authentication.start_metrics_wsgi_server
    monkeypatch.setattr(http_token_authentication, "start_metrics_wsgi_server", start)  # so that it is put back
    ray_compat.keep_metrics_port_local()
    parameters = inspect.signature(http_token_authentication.start_metrics_wsgi_server).parameters
    assert parameters["addr"].default == "127.0.0.1"


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"prompt": "Hello"}, "Hello"),
        ({"messages": [{"content": "Hi"}]}, "Hi"),
        ({"prompt": [1, 2]}, "[1, 2]"),
        (7, None),
    ],
)
def test_rays_prefix_router_is_shown_the_prompt(body, text):
    rays_router = ray_compat.prefix_affinity_router_class()
    assert "self._extract_text_from_request(" in Path(inspect.getfile(rays_router)).read_text()
    config = RequestRouterConfig(request_router_class="kvgrid.gateway.affinity_router:AffinityRouter")
    router = object.__new__(config.get_request_router_class())  # the class as Serve has pickled it
    call = Call("POST", "/v1/completions", [], json.dumps(body).encode(), "acme")
    assert router._extract_text_from_request(SimpleNamespace(args=[call])) == text
    assert router._extract_text_from_request(SimpleNamespace(args=[])) is None


def test_the_check_against_a_second_node_is_lifted_for_ray_start_alone(monkeypatch):
    constants = scripts.ray_constants
    monkeypatch.setattr(scripts, "ray_constants", constants)
    monkeypatch.setattr(constants, "ENABLE_RAY_CLUSTER", False)
    assert "if not ray_constants.ENABLE_RAY_CLUSTER:" in inspect.getsource(scripts)
    ray_compat.allow_second_node_on_loopback()
    assert scripts.ray_constants.ENABLE_RAY_CLUSTER
    assert not constants.ENABLE_RAY_CLUSTER


def test_a_counter_can_be_started_at_zero():
    counter = Counter("kvgrid_test", tag_keys=("tier",))
    counter._metric = Mock()
    add(counter, 0, {"tier": "dram"})
    counter._metric.record.assert_called_once_with(0, tags={"tier": "dram"})


def test_rays_own_store_has_the_calls_that_hold_the_usage_totals(monkeypatch):
    monkeypatch.setattr("ray.experimental.internal_kv.global_gcs_client", ray._raylet.InnerGcsClient)
    client = ray_compat.key_value_client()
    assert all(hasattr(client, f"async_internal_kv_{call}") for call in ("put", "multi_get", "keys", "del"))


def test_the_interval_of_metric_exports_is_known():
    assert 1 <= ray_compat.metrics_export_interval_s() <= 60


@pytest.mark.parametrize("kept_open", [True, False])
def test_a_new_controller_can_ask_a_replica_for_its_log_after_vllm_has_configured_logging(
    kept_open, monkeypatch, tmp_path
):
    logger = logging.getLogger("ray.serve")
    for name, value in {"handlers": [], "level": logger.level, "propagate": logger.propagate}.items():
        monkeypatch.setattr(logger, name, value)
    monkeypatch.setattr(logging, "_handlerList", [])  # so that the handlers of other tests stay open
    monkeypatch.setattr("ray._private.worker._global_node", Mock(get_logs_dir_path=lambda: str(tmp_path)))
    logging_utils.configure_component_logger(
        component_name="replica",
        component_id="a",
        logging_config=LoggingConfig(logs_dir=str(tmp_path)),
        max_bytes=1 << 20,
        backup_count=1,
    )
    if kept_open:
        ray_compat.keep_serve_log_open()

    logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
    logger.warning("a later line")

    (file,) = tmp_path.iterdir()
    assert ("a later line" in file.read_text()) == kept_open
    if kept_open:
        assert logging_utils.get_component_logger_file_path() == f"/{file.name}"
    else:
        with pytest.raises(AttributeError):
            logging_utils.get_component_logger_file_path()
