"""Asks whether Ray's autoscaler may remove a node, and what else runs there."""

import time
from pathlib import Path
from typing import NamedTuple

import ray
import yaml

from kvgrid.cluster import ray_compat
from kvgrid_cache.shard.actor import CacheShard
from kvgrid_cache.types.json import JsonObject

_LOOK_AGAIN_S = 60.0
"""Finding the autoscaler means reading the command line of every process."""


class ManagedNode(NamedTuple):
    """A node that the autoscaler has started."""

    group: str
    """Its node type, which KubeRay calls a worker group. Version 1 of the autoscaler may leave it empty."""
    actors: list[str]
    """The classes of its actors, other than shards."""
    uses_resources: bool
    idle_s: float
    """For how long Ray has seen it idle. That is 0 while it has a shard."""
    min_workers: int = 0
    idle_timeout_s: float | None = None
    """This and `min_workers` are known only if the autoscaler reads a file, which KubeRay's does not."""


class Autoscaler:
    """Ray's autoscaler, as a process on the head node sees it."""

    def __init__(self) -> None:
        self._looked_at: float | None = None
        self._only_watches = False
        self._config: JsonObject | None = None

    def managed_nodes(self) -> dict[str, ManagedNode]:
        """Blocks. Empty if the cluster has no autoscaler."""
        self._look()
        if self._only_watches:
            return {}
        version, states = ray_compat.autoscaler_state()
        if version is None:
            return {}
        actors = ray_compat.actor_classes_by_node()
        nodes = {}
        for state in states:
            may_lack_group = version == 1 and self._config is not None
            if not state.group and not may_lack_group:  # it was started by hand
                continue
            others = [name for name in actors.get(state.node, []) if name != CacheShard.__name__]
            node = ManagedNode(state.group, others, state.uses_resources, state.idle_s)
            nodes[state.node] = node if self._config is None else _with_limits(node, self._config)
        return nodes

    def _look(self) -> None:
        now = time.monotonic()
        if self._looked_at is not None and now - self._looked_at < _LOOK_AGAIN_S:
            return
        gcs_address = ray.get_runtime_context().gcs_address
        config_file = ray_compat.autoscaler_config_file(gcs_address)
        self._config = _read(config_file) if config_file else None
        self._only_watches = ray_compat.autoscaler_only_watches(gcs_address)
        self._looked_at = now


def _read(config_file: Path) -> JsonObject:
    return dict(yaml.safe_load(config_file.read_text()))


def _with_limits(node: ManagedNode, config: JsonObject) -> ManagedNode:
    node_type = config.get("available_node_types", {}).get(node.group, {})
    minutes = config.get("idle_timeout_minutes")
    idle_timeout_s = node_type.get("idle_timeout_s", None if minutes is None else 60 * minutes)
    return node._replace(min_workers=node_type.get("min_workers", 0), idle_timeout_s=idle_timeout_s)
