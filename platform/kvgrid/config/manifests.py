"""Finds the Serve configs in a file that may hold Kubernetes manifests."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvgrid.config.yaml_file import parse_documents
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

SERVE_CONFIG_KEY = "serveConfigV2"
DELETION_DELAY_KEY = "rayClusterDeletionDelaySeconds"
MIN_DELETION_DELAY_S = 600
"""Within one cluster, an update gives a gateway's streams this long."""


def is_manifest(document: object) -> bool:
    return isinstance(document, dict) and "kind" in document


def member(value: object, *keys: str) -> Any:
    """`value[key][key]...`, or None if a step is missing or is no mapping."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def mappings_in(value: object) -> list[JsonObject]:
    """The items of a list that are mappings. Empty for anything but a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def ray_services(documents: object) -> Iterator[JsonObject]:
    """Also those in a `List`, which is what `kubectl get -o yaml` prints."""
    for document in mappings_in(documents):
        if document.get("kind") == "RayService":
            yield document
        elif document.get("kind") in ("List", "RayServiceList"):
            yield from ray_services(document.get("items"))


def serve_config_of(ray_service: JsonObject, path: Path) -> JsonObject | None:
    """None if the RayService has none. Raises `SetupError` if it has one that cannot be read."""
    text = member(ray_service, "spec", SERVE_CONFIG_KEY)
    if text is None:
        return None
    where = f"{path}: spec.{SERVE_CONFIG_KEY}"
    if not isinstance(text, str):
        raise SetupError(f"{where} must be text; write `{SERVE_CONFIG_KEY}: |`.")
    documents = parse_documents(text, where)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise SetupError(f"{where} must hold one Serve config.")
    return documents[0]


def pod_groups(ray_service: JsonObject) -> list[JsonObject]:
    """The head's group, and then the workers' groups."""
    cluster = member(ray_service, "spec", "rayClusterConfig")
    return mappings_in([member(cluster, "headGroupSpec")]) + mappings_in(member(cluster, "workerGroupSpecs"))


def ray_container(group: JsonObject) -> JsonObject:
    """KubeRay runs Ray in a pod's first container."""
    containers = mappings_in(member(group, "template", "spec", "containers"))
    return containers[0] if containers else {}


def pod_variables(group: JsonObject) -> dict[str, JsonObject]:
    """The Ray container's `env` entries by name."""
    return {str(entry.get("name")): entry for entry in mappings_in(ray_container(group).get("env"))}
