"""Asks which GPUs this cluster has or can get. Its GPU nodes may not have started yet."""

import logging
from collections.abc import Mapping
from pathlib import Path

import ray
import yaml

from kvgrid.cluster.gpus import visible_gpus
from kvgrid.cluster.ray_compat import autoscaler_config_file, selects
from kvgrid_cache.types.json import JsonObject

_NODE_GROUP_LABEL = "ray.io/node-group"
"""KubeRay and Ray's autoscaler give this label to the nodes that they start."""
logger = logging.getLogger("ray.serve")


def expects_gpus() -> bool:
    """Whether the cluster has a GPU, or is going to get one."""
    if not ray.is_initialized():  # `serve.run` will start or join a cluster on this machine
        return bool(visible_gpus())
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if any(node["Resources"].get("GPU") for node in nodes):
        return True
    config_file = autoscaler_config_file(ray.get_runtime_context().gcs_address)
    if config_file is not None:
        return any(map(_gpus_of, _node_types(config_file)))
    # KubeRay deploys as soon as the head is up, and does not tell Ray which workers will follow.
    if any(_NODE_GROUP_LABEL in node["Labels"] for node in nodes):
        logger.warning("No node has a GPU yet, so `device: auto` waits for one. To use the CPU, set `device: cpu`.")
        return True
    return False


def gpus_per_node(selector: Mapping[str, str]) -> int:
    """The most GPUs on any node that `selector` allows, and that runs or can be started. 0 if none is known."""
    if not ray.is_initialized():
        return len(visible_gpus())
    nodes = [node for node in ray.nodes() if node["Alive"]]
    counts = [int(node["Resources"].get("GPU", 0)) for node in nodes if selects(selector, node["Labels"])]
    config_file = autoscaler_config_file(ray.get_runtime_context().gcs_address)
    for node_type in _node_types(config_file) if config_file else ():
        if selects(selector, node_type.get("labels", {})):
            counts.append(_gpus_of(node_type))
    return max(counts, default=0)


def _node_types(config_file: Path) -> list[JsonObject]:
    """Those that the autoscaler may start."""
    node_types = yaml.safe_load(config_file.read_text()).get("available_node_types", {})
    return [node_type for node_type in node_types.values() if node_type.get("max_workers") != 0]


def _gpus_of(node_type: JsonObject) -> int:
    return int(node_type.get("resources", {}).get("GPU", 0))
