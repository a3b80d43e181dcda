"""What every process of one deployment knows about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import ray
from ray import serve

from kvgrid.config.settings import DISK_LABEL, DRAM_LABEL, SUBDIR_LABEL, Settings
from kvgrid.units import parse_size
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.shard.node import ShardConfig
from kvgrid_cache.shard.pool_member import MAX_BYTES_IN_FLIGHT, PoolConfig
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import tenant_tag

_OBJECT_STORE_SHARE = 1 / 8
"""For each direction: far from where Ray would start to spill."""


@dataclass(frozen=True)
class Deployed:
    settings: Settings
    generation: int
    """When the application was built. During a rolling update the shards follow the newer one."""
    index: IndexAddress

    @classmethod
    def here(cls, settings: Settings, generation: int) -> "Deployed":
        """Call it inside a Serve replica."""
        app, cluster = serve.get_replica_context().app_name, ray.get_runtime_context().get_session_name()
        return cls(settings, generation, IndexAddress(app, cluster, settings.redis_url))


def shard_config(deployed: Deployed, ray_node: dict[str, Any]) -> ShardConfig:
    """The cache settings for an entry of `ray.nodes()`, with its own budgets and folder where its labels give them."""
    cache, node, labels = deployed.settings.cache, ray_node["NodeID"], ray_node["Labels"]
    try:
        dram = parse_size(labels[DRAM_LABEL]) if DRAM_LABEL in labels else cache.dram
        disk = parse_size(labels[DISK_LABEL]) if DISK_LABEL in labels else cache.disk
    except ValueError as error:
        raise SetupError(f"Node {node} has a bad {DRAM_LABEL} or {DISK_LABEL} label: {error}.") from None
    directories = tuple(str(Path(directory, labels.get(SUBDIR_LABEL, ""))) for directory in cache.dirs)
    in_flight = min(MAX_BYTES_IN_FLIGHT, int(ray_node["Resources"]["object_store_memory"] * _OBJECT_STORE_SHARE))
    pool = PoolConfig(cache.copies, cache.transport, in_flight) if deployed.index.redis_url else None
    return ShardConfig(
        deployed.index.app,
        node,
        directories,
        dram,
        disk,
        cache.io_threads,
        pool,
        cache.daily_writes,
        cache.simulated_read_rate,
    )


def shards_on_machine(ray_node: dict[str, Any], shard_nodes: Iterable[dict[str, Any]]) -> int:
    """How many of `shard_nodes` share a machine with `ray_node`, as those of `kvgrid up --nodes` do."""
    machine = itemgetter("NodeManagerHostname", "NodeManagerAddress")
    return sum(machine(other) == machine(ray_node) for other in shard_nodes)


def tenant_quotas(settings: Settings) -> dict[bytes, Quota]:
    return {tenant_tag(name): Quota(tenant.dram, tenant.disk) for name, tenant in settings.tenants.items()}
