"""The Ray Serve application: `import_path: kvgrid.app:build`."""

import logging
import os
import re
import time

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from kvgrid.cluster.devices import expects_gpus, gpus_per_node
from kvgrid.cluster.ray_compat import haproxy_http_options, head_node_resources
from kvgrid.cluster.serve_proxy import HAPROXY_HOSTS, HAPROXY_VARIABLE
from kvgrid.config.engine_flags import USUAL_GPUS_PER_NODE, check_flags
from kvgrid.config.serve_options import (
    REQUIRED_VARIABLES,
    THREADS_VARIABLE,
    accelerator_resources,
    application_warnings,
    check_application,
    gpus_on_each_node,
    node_labels,
    replica_runtime_env,
    scaling_options,
    with_threads,
)
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid.engine.environment import QUIET_SERVE
from kvgrid.gateway.access import is_loopback, key_variables
from kvgrid.gateway.deployment import REPLICA_NAME_PREFIX, Gateway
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
_HEALTH_CHECK_PERIOD_S = 2
_MAX_FAILED_STARTS = 1_000_000
"""So high that only Serve's other limit applies, which is three failed starts for each replica of the deployment."""
CHECKED_VARIABLES = {THREADS_VARIABLE, *REQUIRED_VARIABLES}
"""Those of the application's `env_vars` that `build` acts on."""
_GPU_VARIABLES = {"RAY_NUM_THREADS_ENV_VARS": ""}
"""Stops Ray from setting OMP_NUM_THREADS=1. vLLM then loads weights on many threads, and serves on one."""
_CPU_BUNDLE = {"CPU": 0.001}
"""Ray refuses an empty bundle."""
logger = logging.getLogger("ray.serve")


def build(args: JsonObject) -> serve.Application:
    """Builds the application from the arguments that docs/configuration.md lists."""
    settings = Settings.parse(args).with_redis_from(os.environ)
    runtime_env = _application_runtime_env()
    check_application(settings, runtime_env)
    for warning in application_warnings(settings):
        logger.warning(warning)
    settings = with_threads(settings, runtime_env)
    generation = time.time_ns()
    replicas: dict[str, serve.Application] = {}
    on_gpus = [expects_gpus() if model.device == "auto" else model.device == "cuda" for model in settings.models]
    given_models = settings.models
    settings = settings.model_copy(update={"models": list(map(_fitted_to_nodes, given_models, on_gpus))})
    for position, (model, on_gpu) in enumerate(zip(settings.models, on_gpus, strict=True)):
        name = _deployment_name(model)
        if name in replicas:
            name += f"-{position}"
        # A count of nodes that kvgrid has chosen may be too high, and the replica must then still start.
        strategy = "STRICT_SPREAD" if given_models[position].flags.nnodes else "PACK"
        deployment = _replica_deployment(name, model, on_gpu, settings.routing, strategy)
        replicas[name] = deployment.bind(settings, generation, position, on_gpu)
    return _gateway_deployment(settings).bind(settings, generation, replicas, key_variables(os.environ))


def _deployment_name(model: ModelSettings) -> str:
    """The last part of the model's name or path, with a hyphen in place of any unusual characters."""
    last_part = model.names[0].rstrip("/").rpartition("/")[2]
    return REPLICA_NAME_PREFIX + re.sub(r"[^A-Za-z0-9_.]+", "-", last_part)


def _gateway_deployment(settings: Settings) -> serve.Deployment:
    placement = _gateway_placement()
    return serve.deployment(
        serve.ingress()(Gateway),
        name="Gateway",
        num_replicas=settings.gateways,
        max_ongoing_requests=_MAX_REQUESTS_PER_GATEWAY,
        graceful_shutdown_timeout_s=_GATEWAY_SHUTDOWN_S,
        max_surge_percent=100,  # in an update, the old gateways serve until the new ones are ready
        max_constructor_retry_count=_MAX_FAILED_STARTS,
        ray_actor_options=_actor_options(_application_runtime_env(), default_variables={}) | placement,
        logging_config={"enable_access_log": False},
    )


def _fitted_to_nodes(model: ModelSettings, on_gpu: bool) -> ModelSettings:
    """Gives `--nnodes` to a model that lacks it, and needs more GPUs than any node has."""
    flags = model.flags
    if not on_gpu or flags.nnodes is not None or flags.gpus < 2:
        return model
    topology = flags.topology.spread(gpus_per_node(node_labels(model)) or USUAL_GPUS_PER_NODE)
    if topology.nodes == 1:
        return model
    if not flags.may_span_nodes:
        logger.warning(
            "%s waits for a node with %d GPUs. To span smaller nodes, set engine_args.nnodes to %d.",
            model.names[0],
            flags.gpus,
            topology.nodes,
        )
        return model
    logger.warning(
        "Each replica of %s takes %d GPUs on each of %d nodes. To choose otherwise, set engine_args.nnodes.",
        model.names[0],
        topology.workers_per_node,
        topology.nodes,
    )
    try:
        engine_args = check_flags([*model.engine_args, f"--nnodes={topology.nodes}"], allow_connector=True)
    except ValueError as error:
        raise SetupError(f"Invalid configuration: {model.names[0]} needs {topology.nodes} nodes: {error}") from None
    return model.model_copy(update={"engine_args": engine_args})


def _placement_group(model: ModelSettings, on_gpu: bool, strategy: str) -> dict[str, object]:
    """The options of a deployment whose replicas span nodes: one bundle for each node."""
    topology = model.flags.topology
    if model.max_replicas_per_node is not None:
        raise SetupError(
            f"Invalid configuration: {model.names[0]} spans {topology.nodes} nodes, "
            "and Serve then allows no max_replicas_per_node."
        )
    bundle: dict[str, float] = {"GPU": topology.workers_per_node} if on_gpu else _CPU_BUNDLE
    return {
        "placement_group_bundles": [bundle | accelerator_resources(model) for _ in range(topology.nodes)],
        "placement_group_strategy": strategy,
        "placement_group_bundle_label_selector": [model.node_selector] if model.node_selector else None,
    }


def _replica_deployment(
    name: str, model: ModelSettings, on_gpu: bool, routing: Policy, strategy: str
) -> serve.Deployment:
    runtime_env = replica_runtime_env(model, _application_runtime_env())
    options = _actor_options(runtime_env, default_variables=_GPU_VARIABLES if on_gpu else {})
    topology = model.flags.topology
    options["num_gpus"] = gpus_on_each_node(model) if on_gpu else 0
    if model.accelerator_type is not None:
        options["resources"] = accelerator_resources(model)
    placement = _placement_group(model, on_gpu, strategy) if topology.nodes > 1 else {}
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
        logging_config={"enable_access_log": False},
        **placement,
        **scaling_options(model),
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
