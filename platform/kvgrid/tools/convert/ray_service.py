"""Changes what a RayService needs beyond its Serve config: its image, a Redis, and time for streams to end."""

from importlib.metadata import version
from typing import Any

from kvgrid.config.manifests import (
    DELETION_DELAY_KEY,
    MIN_DELETION_DELAY_S,
    member,
    pod_groups,
    pod_variables,
    ray_container,
)
from kvgrid.config.settings import REDIS_URL_VARIABLE
from kvgrid.config.yaml_file import parse_documents
from kvgrid.tools.convert.cache import LMCACHE_PREFIX
from kvgrid.tools.convert.fields import Heading, Note
from kvgrid.tools.examples import configs_directory
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_EXAMPLE = "kuberay/rayservice.yaml"
_EXAMPLE_REDIS = "kvgrid-redis"
_REDIS_CLIENT_LABEL = {"kvgrid/redis-client": "true"}
"""The example's NetworkPolicy lets only pods with this label reach Redis."""
_CLUSTER = "spec.rayClusterConfig"
_SERVER_MEMBERS = ("resourceVersion", "uid", "generation", "creationTimestamp", "managedFields")


def adapt_pods(ray_service: JsonObject, image: str | None, notes: list[Note]) -> None:
    """Changes the manifest in place."""
    groups = pod_groups(ray_service)
    if not groups or not all(map(ray_container, groups)):
        raise SetupError(f"{_CLUSTER} must have a head, and a container in each group.")
    if image is None:
        text = f"Every pod needs an image with kvgrid and Ray {version('ray')}. Build one, and give it as --image."
        notes.append(Note(Heading.TO_DO, _CLUSTER, text))
    else:
        ray_service["spec"]["rayClusterConfig"]["rayVersion"] = version("ray")
        for group in groups:
            ray_container(group)["image"] = image
    text = (
        "A gateway can run on any pod, the head included. So each needs 2 GB of memory for one, and the models' "
        f"tokens. Each also keeps its DRAM tier in /dev/shm. serve_configs/{_EXAMPLE} shows the volumes and the keys."
    )
    notes.append(Note(Heading.TO_DO, _CLUSTER, text))
    for name in sorted({name for group in groups for name in pod_variables(group)}):
        if name.startswith(LMCACHE_PREFIX):
            text = f"{name} stays in the pods, with no effect. docs/migrating.md says what takes its place."
            notes.append(Note(Heading.DROPPED, _CLUSTER, text))
        elif name == "VLLM_API_KEY":
            text = f"Rename {name} to KVGRID_API_KEY, and give it to every pod. kvgrid does not take it as a key."
            notes.append(Note(Heading.TO_DO, _CLUSTER, text))
    _delay_deletion(ray_service["spec"], notes)
    _remove_server_state(ray_service, notes)


def _delay_deletion(spec: JsonObject, notes: list[Note]) -> None:
    """By default KubeRay deletes the old cluster so soon after a switch that it cuts long streams."""
    if spec.get(DELETION_DELAY_KEY) is None:
        spec[DELETION_DELAY_KEY] = MIN_DELETION_DELAY_S
        text = f"After an upgrade, the old cluster now keeps its GPUs for {MIN_DELETION_DELAY_S} s, to end its streams."
        notes.append(Note(Heading.CHANGED, f"spec.{DELETION_DELAY_KEY}", text))


def _remove_server_state(ray_service: JsonObject, notes: list[Note]) -> None:
    """`kubectl get` prints these members. With them, `kubectl apply` would refuse the file after any later change."""
    metadata = ray_service.get("metadata")
    removed = [ray_service.pop("status", None)]
    if isinstance(metadata, dict):
        removed += [metadata.pop(key, None) for key in _SERVER_MEMBERS]
    if any(value is not None for value in removed):
        notes.append(Note(Heading.DROPPED, "status", "Kubernetes writes it, like the object's version and uid."))


def add_redis(ray_service: JsonObject, arguments: JsonObject, notes: list[Note]) -> list[JsonObject]:
    """Returns the manifests of a Redis, and sets `redis_url` to it, unless the pods already know one."""
    groups = pod_groups(ray_service)
    if "redis_url" in arguments or all(REDIS_URL_VARIABLE in pod_variables(group) for group in groups):
        return []
    name = f"{member(ray_service, 'metadata', 'name') or 'kvgrid'}-kvgrid-redis"
    _, *examples = parse_documents((configs_directory() / _EXAMPLE).read_bytes(), _EXAMPLE)
    manifests: list[JsonObject] = _renamed(examples, name)
    namespace = member(ray_service, "metadata", "namespace")
    for manifest in manifests:
        manifest["metadata"] |= {"namespace": namespace} if namespace else {}
    for group in groups:
        metadata = group["template"].get("metadata") or {}
        group["template"]["metadata"] = metadata | {"labels": (metadata.get("labels") or {}) | _REDIS_CLIENT_LABEL}
    arguments["redis_url"] = f"redis://{name}:6379"
    text = f"The cache's index needs Redis, so the file now also has {name}. To use your own, give --redis-url."
    notes.append(Note(Heading.CHANGED, "", text))
    return manifests


def _renamed(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _renamed(item, name) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, name) for item in value]
    return name if value == _EXAMPLE_REDIS else value
