"""The settings that Ray judges, and what Serve is given for them. `build` and `doctor` share these checks."""

from collections.abc import Iterator, Mapping

from pydantic import ValidationError
from ray.runtime_env import RuntimeEnv
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import RayActorOptionsSchema
from ray.util.accelerators import accelerators

from kvgrid.config.section import list_problems, suggest
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

REQUIRED_VARIABLES = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}
"""One event loop per process spares every token two thread hops, and makes routing and counting load one step."""
THREADS_VARIABLE = "OMP_NUM_THREADS"
TARGET_ONGOING_REQUESTS = 16
"""The autoscaler's target for each replica, unless the config gives one."""
_ACCELERATOR_LABEL = "ray.io/accelerator-type"
_ACCELERATOR_SHARE = 0.001
"""A node has one unit of its accelerator type's resource. Ray's own option `accelerator_type` takes this much."""


def check_application(settings: Settings, runtime_env: JsonObject) -> None:
    """Raises one `SetupError` with all that Ray would refuse. `runtime_env` is the application's."""
    problems = "; ".join(application_problems(settings, runtime_env))
    if problems:
        raise SetupError(f"Invalid configuration: {problems}")


def application_problems(settings: Settings, runtime_env: JsonObject) -> Iterator[str]:
    for problem in variable_problems(runtime_env.get("env_vars", {})):
        yield f"runtime_env.{problem}"
    for position, model in enumerate(settings.models):
        for problem in model_problems(model):
            yield f"models.{position}.{problem}"


def model_problems(model: ModelSettings) -> Iterator[str]:
    """Each problem begins with the path of its key within the model."""
    if model.autoscaling is not None:
        yield from _autoscaling_problems(model.autoscaling)
    if model.runtime_env:
        yield from _runtime_env_problems(model.runtime_env)
    try:
        RayActorOptionsSchema(label_selector=model.node_selector)
    except ValidationError as error:
        yield from (problem.replace("label_selector", "node_selector", 1) for problem in list_problems(error))


def variable_problems(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in REQUIRED_VARIABLES.items():
        if variables.get(name, value) != value:
            yield f"env_vars: kvgrid needs {name}={value}; remove it"
    threads = variables.get(THREADS_VARIABLE, "1")
    if not threads.isdecimal() or int(threads) < 1:
        yield f"env_vars: {THREADS_VARIABLE} must be a number from 1 up"


def _autoscaling_problems(autoscaling: JsonObject) -> Iterator[str]:
    known = AutoscalingConfig.model_fields.keys()
    for key in autoscaling:
        if key not in known:
            yield f"autoscaling: unknown key {key!r}; {suggest(key, known)}"
    # A misspelt key leaves its default in force. That would make the check of the keys against each other mislead.
    is_complete = autoscaling.keys() <= known
    try:
        AutoscalingConfig(**{key: value for key, value in autoscaling.items() if key in known})
    except ValidationError as error:
        for details, problem in zip(error.errors(), list_problems(error), strict=True):
            if details["loc"]:
                yield f"autoscaling.{problem}"
            elif is_complete:
                yield f"autoscaling: {problem}"
    except (ImportError, AttributeError) as error:
        yield f"autoscaling.policy: {error}"


def _runtime_env_problems(runtime_env: JsonObject) -> Iterator[str]:
    yield from (f"runtime_env.{problem}" for problem in variable_problems(runtime_env.get("env_vars", {})))
    known = sorted(key for key in RuntimeEnv.known_fields if not key.startswith("_"))
    for key in runtime_env:
        if key not in known:  # Ray would take it for a plugin's, and ignore it
            yield f"runtime_env: unknown key {key!r}; {suggest(key, known)}"
    try:
        RayActorOptionsSchema(runtime_env=runtime_env)
        RuntimeEnv(**runtime_env)
    except ValidationError as error:
        yield from list_problems(error)
    except Exception as error:  # each of Ray's fields has errors of its own
        yield f"runtime_env: {str(error).splitlines()[0]}"


def application_warnings(settings: Settings) -> list[str]:
    """What does not stop a start, but is unlikely to be what the user meant. Each is a sentence and its fix."""
    known = {value.lower(): value for name, value in vars(accelerators).items() if name.isupper()}
    warnings = settings.warnings
    for position, model in enumerate(settings.models):
        kind = model.accelerator_type
        if kind is not None and kind not in known.values():
            advice = f"Write {known[kind.lower()]}." if kind.lower() in known else "Compare it with `ray status`."
            warnings.append(
                f"models.{position}.accelerator_type is not one that Ray lists, "
                f"so the replicas wait until a node has the resource accelerator_type:{kind}. {advice}"
            )
    return warnings


def with_threads(settings: Settings, runtime_env: JsonObject) -> Settings:
    """Makes OMP_NUM_THREADS the default of each model's `threads`, which would overwrite it."""
    models = []
    for model in settings.models:
        threads = replica_runtime_env(model, runtime_env)["env_vars"].get(THREADS_VARIABLE)
        if model.threads is None and threads is not None:
            model = model.model_copy(update={"threads": int(threads)})
        models.append(model)
    return settings.model_copy(update={"models": models})


def replica_runtime_env(model: ModelSettings, runtime_env: JsonObject) -> JsonObject:
    """As in Serve, the model's keys replace the application's, but their variables are merged."""
    return runtime_env | model.runtime_env | {"env_vars": runtime_env.get("env_vars", {}) | model.env_vars}


def scaling_options(model: ModelSettings) -> dict[str, object]:
    if model.autoscaling is None:
        return {"num_replicas": model.replicas}
    # A replica counts its waiting requests too, but a target above its limit would let them wait for good.
    target = min(TARGET_ONGOING_REQUESTS, model.max_ongoing_requests or TARGET_ONGOING_REQUESTS)
    return {"autoscaling_config": AutoscalingConfig(**{"target_ongoing_requests": target, **model.autoscaling})}


def gpus_on_each_node(model: ModelSettings) -> float:
    return model.gpu_fraction or model.flags.topology.workers_per_node


def accelerator_resources(model: ModelSettings) -> dict[str, float]:
    """What a replica, and each of its bundles, must ask for to get the model's `accelerator_type`."""
    if model.accelerator_type is None:
        return {}
    return {f"accelerator_type:{model.accelerator_type}": _ACCELERATOR_SHARE}


def node_labels(model: ModelSettings) -> dict[str, str]:
    """A selector for the nodes on which the model's replicas can run."""
    if model.accelerator_type is None:
        return model.node_selector
    return model.node_selector | {_ACCELERATOR_LABEL: model.accelerator_type}
