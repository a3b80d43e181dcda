"""Converts the counts of replicas and of requests in `deployment_config`."""

from ray.serve.config import AutoscalingConfig

from kvgrid.config.serve_options import TARGET_ONGOING_REQUESTS
from kvgrid.tools.convert.fields import Fields, Heading
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_COUNTS = ("min_replicas", "initial_replicas", "max_replicas")


def convert_scaling(deployment: Fields, ranks_per_replica: int) -> JsonObject:
    """Ray may make each data-parallel rank a replica, and count requests by rank. kvgrid's has all its ranks."""
    result: JsonObject = {}
    replicas = deployment.take("num_replicas", int, str)
    if isinstance(replicas, str) and replicas != "auto":
        raise SetupError(f"{deployment.path_of('num_replicas')} must be a whole number or `auto`.")
    if isinstance(replicas, int):
        result["replicas"] = replicas
        deployment.drop("autoscaling_config", "Ray allows it only without num_replicas, or with `auto`.")
    elif replicas == "auto" or "autoscaling_config" in deployment.left:
        given = deployment.section("autoscaling_config")
        defaults = AutoscalingConfig.default().model_dump(exclude_unset=True) if replicas == "auto" else {}
        result["autoscaling"] = _autoscaling(given, defaults, ranks_per_replica)
    limit = deployment.take("max_ongoing_requests", int)
    if limit is not None:
        result["max_ongoing_requests"] = limit * ranks_per_replica
    return result


def _autoscaling(given: Fields, defaults: JsonObject, ranks_per_replica: int) -> JsonObject:
    counts = {key: count for key in _COUNTS if (count := given.take(key, int)) is not None}
    old_target = given.take("target_num_ongoing_requests_per_replica", int, float)  # its former name
    target = given.take("target_ongoing_requests", int, float) or old_target or defaults.get("target_ongoing_requests")
    autoscaling = defaults | counts | given.left
    if target is not None:
        autoscaling["target_ongoing_requests"] = target * ranks_per_replica
    elif autoscaling.get("max_replicas", 1) > max(1, autoscaling.get("min_replicas", 1)):
        text = (
            "Ray's default target_ongoing_requests is a billion, so it never added a replica. "
            f"kvgrid's is at most {TARGET_ONGOING_REQUESTS}, so it will, up to max_replicas."
        )
        given.note(Heading.CHANGED, "", text)
    if "policy" in autoscaling:
        given.note(Heading.CHANGED, "policy", "It is kept. Check that the metrics which it reads exist under kvgrid.")
    return autoscaling


def add_replicas(model: JsonObject, other: JsonObject, weight: float) -> None:
    """Gives `model` the replicas of `other` too. One of those has `weight` times the GPUs of one of the model's."""
    if "autoscaling" not in model and "autoscaling" not in other:
        model["replicas"] = model.get("replicas", 1) + _weighted(other.get("replicas", 1), weight)
        return
    own = _counts(model)
    added = _counts(other)
    autoscaling = other.get("autoscaling", {}) | model.get("autoscaling", {})
    for key in _COUNTS:
        if key != "initial_replicas" or key in autoscaling:
            autoscaling[key] = own[key] + _weighted(added[key], weight)
    model.pop("replicas", None)
    model["autoscaling"] = autoscaling


def _counts(model: JsonObject) -> JsonObject:
    if "autoscaling" not in model:
        return dict.fromkeys(_COUNTS, model.get("replicas", 1))
    least = model["autoscaling"].get("min_replicas", 1)
    return {"min_replicas": least, "initial_replicas": least, "max_replicas": 1, **model["autoscaling"]}


def _weighted(replicas: int, weight: float) -> int:
    """It rounds down, so that the result fits the same GPUs."""
    return int(replicas * weight)
