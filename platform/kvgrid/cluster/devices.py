"""Decides what `device: auto` means on this cluster, whose GPU nodes may not have started yet."""

import logging
from pathlib import Path

import psutil
import ray
import yaml

from kvgrid.cluster.gpus import visible_gpus

_NODE_GROUP_LABEL = "ray.io/node-group"
"""KubeRay and Ray's autoscaler give it to the nodes that they start."""
_CONFIG_OPTION = "--autoscaling-config="
logger = logging.getLogger("ray.serve")


def expects_gpus() -> bool:
    """Whether the cluster has a GPU, or is going to get one."""
    if not ray.is_initialized():  # `serve.run` will start or join a cluster on this machine
        return bool(visible_gpus())
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if any(node["Resources"].get("GPU") for node in nodes):
        return True
    if config := _autoscaler_config(ray.get_runtime_context().gcs_address):
        return _can_launch_gpus(config)
    # KubeRay deploys as soon as the head is up, and does not tell Ray which workers will follow.
    if any(_NODE_GROUP_LABEL in node["Labels"] for node in nodes):
        logger.warning("No node has a GPU yet, so `device: auto` waits for one. To use the CPU, set `device: cpu`.")
        return True
    return False


def _autoscaler_config(gcs_address: str) -> Path | None:
    """The file that this cluster's autoscaler reads, if it runs on this machine. Ray has no call that gives it."""
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        if f"--gcs-address={gcs_address}" not in command:
            continue
        for argument in command:
            if argument.startswith(_CONFIG_OPTION):
                path = Path(argument.removeprefix(_CONFIG_OPTION)).expanduser()
                return path if path.is_file() else None
    return None


def _can_launch_gpus(config: Path) -> bool:
    node_types = yaml.safe_load(config.read_text()).get("available_node_types", {})
    return any(
        node_type.get("resources", {}).get("GPU") and node_type.get("max_workers") != 0
        for node_type in node_types.values()
    )
