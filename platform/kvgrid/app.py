"""The Ray Serve application: `import_path: kvgrid.app:build`."""

import logging
import os
import time
from collections import ChainMap

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException

from kvgrid.cluster.cache_check import check_cache_change
from kvgrid.cluster.model_check import check_models
from kvgrid.cluster.placement import place, placement_group
from kvgrid.cluster.ray_compat import (
    application_being_built,
    deployment_targets,
    haproxy_http_options,
    head_node_resources,
    set_version,
)
from kvgrid.cluster.running import GATEWAY_NAME, PlacedModel, Running
from kvgrid.cluster.serve_proxy import HAPROXY_HOSTS, HAPROXY_VARIABLE
from kvgrid.cluster.versions import gateway_version, replica_version
from kvgrid.config.serve_options import (
    REQUIRED_VARIABLES,
    THREADS_VARIABLE,
    accelerator_resources,
    application_warnings,
    check_application,
    gpus_on_each_node,
    replica_runtime_env,
    scaling_options,
    with_threads,
)
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid.engine.environment import QUIET_SERVE
from kvgrid.gateway.access import check_keys, is_loopback
from kvgrid.gateway.deployment import Gateway
from kvgrid.gateway.live_settings import KeyVariables, Revision, key_variable_names
from kvgrid.replica.deployment import Replica
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject
from kvgrid_router.router import Policy

__all__ = ["build"]

_RANKED_ROUTER = "kvgrid_router.serve_adapter:RankedRouter"
_AFFINITY_ROUTER = "kvgrid.gateway.affinity_router:AffinityRouter"
_MAX_REQUESTS_PER_REPLICA = 1024
"""It limits only calls through Serve, such as for a status. Clients' requests go over the relay."""
_MAX_REQUESTS_PER_GATEWAY = 65536
"""Beyond this number Serve would queue without a limit. The gateway's own limits refuse requests long before."""
_REPLICA_SHUTDOWN_S = 120
"""Serve's own 20 s would cut long answers off in an update. It is also how long a hung replica keeps its GPU."""
_GATEWAY_SHUTDOWN_S = 5 * _REPLICA_SHUTDOWN_S
"""A gateway's last requests may first have to wait for a new replica."""
_SPREAD_IN_TURN = {"memory": 1}
"""Ray lets a random node place an actor that needs no resources, and each node spreads from a position of its own.

With this byte, the controller's node places all gateways, and gives them to the nodes in turn. Serve's
`max_replicas_per_node` is a hard limit: it would block an update, and a gateway's return after a node is lost.
"""
_HEALTH_CHECK_PERIOD_S = 2
_MAX_FAILED_STARTS = 1_000_000
"""So high that only Serve's other limit applies, which is three failed starts for each replica of the deployment."""
CHECKED_VARIABLES = {THREADS_VARIABLE, *REQUIRED_VARIABLES}
"""Those of the application's `env_vars` that `build` acts on."""
_GPU_VARIABLES = {"RAY_NUM_THREADS_ENV_VARS": ""}
"""Stops Ray from setting OMP_NUM_THREADS=1. vLLM then loads weights on many threads, and serves on one."""
logger = logging.getLogger("ray.serve")


class _Refused(SetupError, RayServeException):  # type: ignore[misc]
    """Serve shows an error of its own kind with no traceback, and does not try the build three more times."""


def build(args: JsonObject) -> serve.Application:
    """Builds the application from the arguments that docs/configuration.md lists."""
    try:
        return build_update(args, application_being_built())
    except SetupError as error:
        raise _Refused(str(error)) from None


def build_update(args: JsonObject, app: str | None) -> serve.Application:
    """Builds what is to replace the application named `app`, if one runs. Raises `SetupError` for a bad config."""
    settings = Settings.parse(args).with_redis_from(os.environ)
    running = Running(deployment_targets(app) if app else {})
    last = _last_revision(running)
    runtime_env, keys = _split_off_keys(settings, last)
    check_application(settings, runtime_env)
    check_keys(settings, ChainMap(keys.given, os.environ))
    if last is not None:
        check_cache_change(last.settings, settings)
    for warning in application_warnings(settings):
        logger.warning(warning)
    settings = with_threads(settings, runtime_env)

    generation = max(time.time_ns(), last.generation + 1 if last else 0)  # another node's clock may be ahead
    deployments = {}
    placed_models = []
    to_start = []
    for model, name in zip(settings.models, running.deployment_names(settings.models), strict=True):
        version = replica_version(settings, model, runtime_env)
        unchanged = running.unchanged_model(name, version)
        placed = place(model, unchanged)
        placed_models.append(placed)
        if unchanged is None:
            to_start.append(placed.settings)
        # A count of nodes that kvgrid has chosen may be too high, and the replica must then still start.
        strategy = "STRICT_SPREAD" if model.flags.nnodes else "PACK"
        scaling = _scaling(model, unchanged)
        deployments[name] = _replica_deployment(name, placed, runtime_env, settings.routing, strategy, scaling)
        set_version(deployments[name], version, generation)
    settings = settings.model_copy(update={"models": [placed.settings for placed in placed_models]})

    gateway_placement = _gateway_placement()
    if running:  # a first deploy has nothing to lose, and finds the same mistakes as it starts
        check_models(to_start, runtime_env, gateway_placement)
    gateway = _gateway_deployment(settings, runtime_env, gateway_placement)
    set_version(gateway, gateway_version(settings), generation)
    replicas = {
        name: deployment.bind(settings, generation, position, placed_models[position].on_gpu)
        for position, (name, deployment) in enumerate(deployments.items())
    }
    return gateway.bind(settings, generation, keys, handles=replicas)


def _last_revision(running: Running) -> Revision | None:
    match running.gateway_arguments():
        case (Settings() as settings, int(generation), KeyVariables() as keys):
            return Revision(settings, generation, keys)
    return None


def _split_off_keys(settings: Settings, last: Revision | None) -> tuple[JsonObject, KeyVariables]:
    """The application's `runtime_env` without the variables that hold keys, and those variables.

    A variable stays among the keys when its tenant is removed. Otherwise that removal would restart every engine.
    """
    names = key_variable_names(settings)
    if last is not None:
        names.update(last.keys.given)
    runtime_env = _application_runtime_env()
    variables = runtime_env.get("env_vars", {})
    others = {name: value for name, value in variables.items() if name not in names}
    return runtime_env | {"env_vars": others}, KeyVariables.find(names, variables)


def _scaling(model: ModelSettings, unchanged: PlacedModel | None) -> dict[str, object]:
    """Serve would go back to `initial_replicas` at every change, and stop the engines that it has added since."""
    if unchanged is not None and model.autoscaling is not None:
        initial_before = (unchanged.settings.autoscaling or {}).get("initial_replicas")
        if model.autoscaling.get("initial_replicas") == initial_before:
            model = model.model_copy(update={"autoscaling": model.autoscaling | {"initial_replicas": None}})
    return scaling_options(model)


def _gateway_deployment(settings: Settings, runtime_env: JsonObject, placement: JsonObject) -> serve.Deployment:
    return serve.deployment(
        serve.ingress()(Gateway),
        name=GATEWAY_NAME,
        num_replicas=settings.gateways,
        max_ongoing_requests=_MAX_REQUESTS_PER_GATEWAY,
        graceful_shutdown_timeout_s=_GATEWAY_SHUTDOWN_S,
        max_surge_percent=100,  # in an update, the old gateways serve until the new ones are ready
        max_constructor_retry_count=_MAX_FAILED_STARTS,
        ray_actor_options=_actor_options(runtime_env, default_variables={}) | _SPREAD_IN_TURN | placement,
        logging_config={"enable_access_log": False},
    )


def _replica_deployment(
    name: str, placed: PlacedModel, application_env: JsonObject, routing: Policy, strategy: str, scaling: JsonObject
) -> serve.Deployment:
    model, on_gpu = placed
    runtime_env = replica_runtime_env(model, application_env)
    options = _actor_options(runtime_env, default_variables=_GPU_VARIABLES if on_gpu else {})
    topology = model.flags.topology
    options["num_gpus"] = gpus_on_each_node(model) if on_gpu else 0
    if model.accelerator_type is not None:
        options["resources"] = accelerator_resources(model)
    placement = placement_group(model, on_gpu, strategy) if topology.nodes > 1 else {}
    if model.node_selector and not placement:
        options["label_selector"] = model.node_selector
    router_class = _AFFINITY_ROUTER if routing == "prefix_affinity" else _RANKED_ROUTER
    router = RequestRouterConfig(request_router_class=router_class, request_router_kwargs={"deployment": name})
    return serve.deployment(
        Replica,
        name=name,
        max_ongoing_requests=_MAX_REQUESTS_PER_REPLICA,
        max_constructor_retry_count=_MAX_FAILED_STARTS,
        health_check_period_s=_HEALTH_CHECK_PERIOD_S,
        graceful_shutdown_timeout_s=_REPLICA_SHUTDOWN_S,
        max_replicas_per_node=model.max_replicas_per_node,
        ray_actor_options=options,
        request_router_config=router,
        user_config={"max_ongoing_requests": model.max_ongoing_requests},
        logging_config={"enable_access_log": False},
        **placement,
        **scaling,
    )


def _gateway_placement() -> dict[str, object]:
    """The actor options that put the gateways where HAProxy can reach them. On loopback, that is the head node."""
    http = haproxy_http_options()
    if http is None:
        return {}
    if http.host not in (None, *HAPROXY_HOSTS):
        raise SetupError(
            f"Serve's HAProxy cannot reach gateways on http_options.host {http.host}. "
            f"Use 127.0.0.1 or 0.0.0.0, or remove {HAPROXY_VARIABLE}."
        )
    if http.ssl_certfile:
        raise SetupError(
            "Serve's HAProxy does not speak TLS. End TLS before it and remove http_options.ssl_certfile, "
            f"or remove {HAPROXY_VARIABLE}."
        )
    return {"resources": head_node_resources()} if is_loopback(http.host) else {}


def _application_runtime_env() -> JsonObject:
    """Serve builds an application in a task that has the application's `runtime_env`."""
    return dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}


def _actor_options(runtime_env: JsonObject, default_variables: dict[str, str]) -> dict[str, object]:
    """Serve passes the application's `runtime_env` only to deployments that have none, so each is given it here."""
    variables = QUIET_SERVE | default_variables | runtime_env.get("env_vars", {}) | REQUIRED_VARIABLES
    return {"num_cpus": 0, "runtime_env": runtime_env | {"env_vars": variables}}
