"""Decides what `device: auto` means on this cluster, whose GPU nodes may not have started yet."""

import logging
from pathlib import Path

import ray
import yaml

from kvgrid.cluster.gpus import visible_gpus
from kvgrid.cluster.ray_compat import autoscaler_config_file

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
        return _can_launch_gpus(config_file)
    # KubeRay deploys as soon as the head is up, and does not tell Ray which workers will follow.
    if any(_NODE_GROUP_LABEL in node["Labels"] for node in nodes):
        logger.warning("No node has a GPU yet, so `device: auto` waits for one. To use the CPU, set `device: cpu`.")
        return True
    return False


def _can_launch_gpus(config_file: Path) -> bool:
    node_types = yaml.safe_load(config_file.read_text()).get("available_node_types", {})
    return any(
        node_type.get("resources", {}).get("GPU") and node_type.get("max_workers") != 0
        for node_type in node_types.values()
    )
