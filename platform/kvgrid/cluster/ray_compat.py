"""Every private part of Ray that the platform uses, each with the reason why no public part will do.

Each has a test in tests/platform/cluster/test_ray_compat.py that fails when Ray moves it. Read this file first when you
raise Ray's version.

Ray is imported only inside the functions. The `kvgrid` command must start quickly, and Ray reads many environment
variables when it is imported.

One more use is in the cache package, which cannot import this module: `kvgrid_cache.shard.counters` calls
`Counter._record`. It is tested in the same file. The router package uses nothing private.
"""

import inspect
import json
import logging.handlers
import pickle  # noqa: TID251 (it reads only what Serve's controller holds, which every new replica unpickles too)
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.serve import Deployment
    from ray.serve.config import HTTPOptions
    from ray.serve.request_router import PendingRequest

RUNNING_REQUESTS_METRIC = "running_requests"
"""Serve's own name for a replica's load. Its autoscaler reads no other, and requests do not pass through Serve."""

_HEAD_NODE_RESOURCE = "node:__internal_head__"
_CONTROLLER_NAME_PREFIX = "SERVE_CONTROLLER"
_AUTOSCALER_CONFIG_OPTION = "--autoscaling-config="
_BUILD_TASK = "build_serve_application"
_LOOPBACK = "127.0.0.1"
_GCS_TIMEOUT_S = 10


# The cluster


def head_node_resources() -> dict[str, float]:
    """The `resources` that place an actor or a task on the head node, which has no public label."""
    return {_HEAD_NODE_RESOURCE: 0.001}


def key_value_client() -> Any:
    """The client of Ray's own key-value store, in which Serve keeps its state too. Ray has no public store."""
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    return internal_kv_get_gcs_client()


def metrics_export_interval_s() -> float:
    """How often this process hands its metrics to its node's agent. Ray has no public getter, and no flush."""
    import ray

    return max(1.0, float(ray._config.metrics_report_interval_ms()) / 1000)


def selects(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """Whether a node with these labels matches a label selector, which may hold operators. Ray has no public call."""
    from ray._raylet import node_labels_match_selector  # type: ignore[attr-defined]

    return bool(node_labels_match_selector(dict(labels), dict(selector)))


def export_env_vars(variables: Mapping[str, str]) -> None:
    """Puts a runtime environment's `env_vars` into `os.environ`, and expands `${NAME}` in them exactly as Ray does."""
    from ray._private.utils import update_envs

    update_envs(dict(variables))


def autoscaler_config_file(gcs_address: str) -> Path | None:
    """The file that this cluster's autoscaler reads, if the autoscaler runs on this machine.

    Ray has no call that gives the file, so its path is taken from the autoscaler's command line.
    """
    import psutil

    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        if f"--gcs-address={gcs_address}" not in command:
            continue
        for argument in command:
            if argument.startswith(_AUTOSCALER_CONFIG_OPTION):
                path = Path(argument.removeprefix(_AUTOSCALER_CONFIG_OPTION)).expanduser()
                return path if path.is_file() else None
    return None


def autoscaler_only_watches(gcs_address: str) -> bool:
    """Whether this machine runs the read-only autoscaler of a fixed cluster, which reports just as a real one does."""
    import psutil

    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        is_autoscaler = any(Path(argument).match("autoscaler/*/monitor.py") for argument in command[:3])
        if is_autoscaler and f"--gcs-address={gcs_address}" in command:
            return not any(argument.startswith(_AUTOSCALER_CONFIG_OPTION) for argument in command)
    return False


class NodeActivity(NamedTuple):
    """A live node as the autoscaler sees it."""

    node: str
    group: str
    uses_resources: bool
    """Other than its object store, which a shard uses too."""
    idle_s: float


def autoscaler_state() -> tuple[int | None, list[NodeActivity]]:
    """The version of the autoscaler, or None if none has reported, and the nodes. Only `ray status` shows these."""
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray._private.worker import global_worker
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply, NodeStatus

    gcs = global_worker.gcs_client
    status = GetClusterStatusReply.FromString(gcs.get_cluster_status(timeout_s=_GCS_TIMEOUT_S))
    version = None
    if status.autoscaling_state.last_seen_cluster_resource_state_version:
        version = 2
    elif gcs.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None, timeout=_GCS_TIMEOUT_S):
        version = 1
    nodes = []
    for state in status.cluster_resource_state.node_states:
        if state.status == NodeStatus.DEAD:
            continue
        in_use = {
            name for name, total in state.total_resources.items() if state.available_resources.get(name, 0) < total
        }
        uses_resources = bool(in_use - {"object_store_memory"})
        idle_s = state.idle_duration_ms / 1000
        nodes.append(NodeActivity(state.node_id.hex(), state.ray_node_type_name, uses_resources, idle_s))
    return version, nodes


def actor_classes_by_node() -> dict[str, list[str]]:
    """The actors that run or are starting. Ray's public list needs the dashboard, and is cut off if it is long."""
    from ray._private.state import actors

    classes = defaultdict(list)
    for state in ("PENDING_CREATION", "ALIVE"):  # in this order, so that one that starts meanwhile is not missed
        for actor in actors(actor_state_name=state).values():
            classes[actor["Address"]["NodeID"]].append(actor["ActorClassName"])
    return classes


def serve_replica_class(app: str, deployment: str) -> str:
    """The class name that Serve gives the actors of a deployment."""
    from ray.serve._private.common import DeploymentID

    return str(DeploymentID(deployment, app).to_replica_actor_class_name())


def allow_second_node_on_loopback() -> None:
    """The setting that keeps Ray on loopback makes `ray start` refuse a second node. This lifts that check alone."""
    from ray.scripts import scripts

    constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
    scripts.ray_constants = SimpleNamespace(**constants)


# Serve's controller and proxy


def serve_controller_exists() -> bool:
    """Tells a controller that is restarting from one that was shut down. `serve.status()` raises for both."""
    import ray

    actors = ray.util.list_named_actors(all_namespaces=True)
    return any(actor["name"].startswith(_CONTROLLER_NAME_PREFIX) for actor in actors)


def serve_http_options() -> "HTTPOptions":
    """The `http_options` that Serve was started with, for which it has no public getter. Serve must be running."""
    from ray.serve.context import _get_global_client

    return _get_global_client().http_config


def haproxy_http_options() -> "HTTPOptions | None":
    """Like `serve_http_options`, but None unless Serve has started and this process's environment turns HAProxy on."""
    import ray
    from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY
    from ray.serve.context import _get_global_client

    if not (ray.is_initialized() and RAY_SERVE_ENABLE_HA_PROXY):
        return None
    client = _get_global_client(raise_if_no_controller_running=False)
    return None if client is None else client.http_config


def ask_for_haproxy() -> "ObjectRef":
    """Asks whether Serve runs HAProxy or, if Serve has not started, whether it would. The object holds a bool.

    The controller's environment decides that, and Serve reports it nowhere.
    """
    import ray
    from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE

    # Ray sends nested functions by value, so these two also run on a cluster where kvgrid is not installed.
    def read_setting() -> bool:
        from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY

        return bool(RAY_SERVE_ENABLE_HA_PROXY)

    def read_controller(controller: Any) -> bool:
        return bool(controller._ha_proxy_enabled)

    try:
        controller = ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
    except ValueError:  # Serve has not started, and its controller would start on the head node
        return ray.remote(num_cpus=0, resources=head_node_resources())(read_setting).remote()
    return controller.__ray_call__.remote(read_controller)


def keep_serve_log_open() -> None:
    """Keeps a replica's log working through `logging.config.dictConfig`, which vLLM calls. Call it in the constructor.

    That call closes every handler. Serve's would then drop its file, and keep each later line in memory. And a
    controller that has restarted with the head asks each replica for that file, and stops the replica if that fails.
    """
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, logging.handlers.MemoryHandler):
            handler.close = handler.flush  # type: ignore[method-assign]


# Updates that restart only what has changed


class DeploymentTarget(NamedTuple):
    """What Serve starts a deployment's next replica with."""

    version: str
    pickled_arguments: bytes

    def __repr__(self) -> str:
        return f"DeploymentTarget({self.version})"  # the arguments hold keys

    def arguments(self) -> tuple[Any, ...]:
        """The constructor's positional arguments."""
        return tuple(pickle.loads(self.pickled_arguments))


def set_version(deployment: "Deployment", version: str, generation: int) -> None:
    """Makes Serve keep the deployment's replicas for as long as `version` and their actor options stay the same.

    Serve would give every deployment a version of its own choice: a hash of the whole config, or in `serve.run` a
    random one. It has no option against that, so this overrides it as the deployment is sent to the controller.

    The controller takes new constructor arguments only together with some other change. So `generation` goes into a
    list of names that has no effect on replicas.
    """
    from ray.serve._private.config import DeploymentConfig

    class VersionedConfig(DeploymentConfig):  # type: ignore[misc]
        """A deployment's config that keeps its version."""

        def to_proto(self) -> Any:
            proto = super().to_proto()
            proto.version = version
            proto.user_configured_option_names.append(f"kvgrid-generation-{generation}")
            return proto

    deployment._deployment_config = VersionedConfig(**dict(deployment._deployment_config))


def application_being_built() -> str | None:
    """The application's name, if Serve's build task is among the callers. Serve does not tell it to a builder."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == _BUILD_TASK:
            return str(frame.f_locals["name"])
        frame = frame.f_back
    return None


def deployment_targets(app: str) -> dict[str, DeploymentTarget]:
    """Each deployment of an application, by name. Serve's public status has neither versions nor arguments."""
    import ray
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return {}
    targets = {}
    for deployment in ray.get(client._controller.list_deployment_ids.remote()):
        if deployment.app_name == app:
            with suppress(KeyError):  # it has just been deleted
                answer = ray.get(client._controller.get_deployment_info.remote(deployment.name, app))
                targets[deployment.name] = _read_target(answer)
    return targets


async def deployment_target(app: str, deployment: str) -> DeploymentTarget:
    """Like `deployment_targets`, for one. Raises a `RayError` if there is none, or the controller is away."""
    from ray.serve.context import _get_global_client

    return _read_target(await _get_global_client()._controller.get_deployment_info.remote(deployment, app))


def _read_target(answer: bytes) -> DeploymentTarget:
    from ray.serve.generated import serve_pb2

    info = serve_pb2.DeploymentRoute.FromString(answer).deployment_info
    return DeploymentTarget(info.version, info.replica_config.init_args)


def report_load_after_changes() -> None:
    """Makes a running replica start to report its load when its deployment gets an `autoscaling_config`.

    Serve calls `record_autoscaling_stats` only in replicas that started with one. And it logs an error every few
    seconds in those that lose theirs, so they keep it. The controller then ignores their reports.
    """
    from ray.serve._private.replica import ReplicaMetricsManager

    set_config = ReplicaMetricsManager.set_autoscaling_config

    def set_config_and_report(manager: Any, config: Any) -> None:
        if config is not None:
            set_config(manager, config)
            manager.start_metrics_pusher()

    ReplicaMetricsManager.set_autoscaling_config = set_config_and_report


# Ports that Serve opens on every interface


def keep_serve_port_local() -> None:
    """Makes a replica's gRPC port listen on loopback, if its node does. Serve has no setting for that address.

    Call it in the replica's constructor, after which Serve opens the port.
    """
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == _LOOPBACK:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _address: add_port(server, f"{_LOOPBACK}:0")


def keep_metrics_port_local() -> None:
    """Makes the port of HAProxy's metrics listen on loopback. Serve has no setting for that address.

    It must run before Serve is imported, so `kvgrid up` has Ray run it as each worker starts.
    """
    from ray._private.authentication import http_token_authentication as module

    module.start_metrics_wsgi_server = partial(module.start_metrics_wsgi_server, addr=_LOOPBACK)


# Ray's own prefix router


def prefix_affinity_router_class() -> Any:
    """Ray's `PrefixCacheAffinityRouter`.

    Its public path, `ray.serve.llm.request_router`, imports all of Ray's LLM stack, which needs more packages.
    """
    from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router import PrefixCacheAffinityRouter

    return PrefixCacheAffinityRouter


class PromptFinder:
    """A mixin that shows Ray's prefix router the prompt of a request whose type it does not know.

    The router has no public hook for that. List this class before the router among the bases.
    """

    def find_prompt(self, pending_request: "PendingRequest") -> object:
        """Returns the request's `messages` or `prompt`. Raises ValueError if the request has no readable body."""
        raise NotImplementedError

    def _extract_text_from_request(self: Any, pending_request: "PendingRequest") -> str | None:
        with suppress(ValueError, AttributeError, IndexError, RecursionError):
            prompt = self.find_prompt(pending_request)
            # Ray sees no text in a list of token ids, so they are spelt out.
            return self._normalize_prompt_to_string(prompt) or json.dumps(prompt)
        return None
