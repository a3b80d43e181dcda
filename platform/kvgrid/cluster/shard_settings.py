"""Turns the application's settings into those of one node's shard."""

from collections.abc import Iterable
from pathlib import Path

from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.ray_cluster import RayNode
from kvgrid.config.settings import DISK_LABEL, DRAM_LABEL, SUBDIR_LABEL, Settings
from kvgrid.units import parse_size
from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.shard.node import ShardConfig
from kvgrid_cache.shard.pool_member import PoolConfig
from kvgrid_cache.shared.storage import S3_SCHEME
from kvgrid_cache.shared.tier import SharedConfig
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import tenant_tag

_OBJECT_STORE_SHARE = 1 / 8
"""A shard's Ray objects may fill this much of Ray's object store in each direction, so that Ray never has to spill."""


def shard_config(deployed: Deployed, node: RayNode) -> ShardConfig:
    """The cache's settings for one node. The node's labels override the budgets, and can name a subdirectory."""
    cache = deployed.settings.cache
    labels = node["Labels"]
    try:
        dram_bytes = parse_size(labels[DRAM_LABEL]) if DRAM_LABEL in labels else cache.dram
        disk_bytes = parse_size(labels[DISK_LABEL]) if DISK_LABEL in labels else cache.disk
    except ValueError as error:
        raise SetupError(f"Node {node['NodeID']} has a bad {DRAM_LABEL} or {DISK_LABEL} label: {error}.") from None
    if cache.shared and not cache.shared.startswith(("/", "~", S3_SCHEME)):
        raise SetupError(f"cache.shared is {cache.shared}, and must be an absolute path that all nodes have mounted.")
    subdirectory = labels.get(SUBDIR_LABEL, "")
    object_store_bytes = int(node["Resources"]["object_store_memory"] * _OBJECT_STORE_SHARE)
    pool = PoolConfig(cache.copies, cache.transport, object_store_bytes)
    return ShardConfig(
        app=deployed.index.app,
        node=node["NodeID"],
        directories=tuple(str(Path(directory, subdirectory)) for directory in cache.dirs),
        dram_bytes=dram_bytes,
        disk_bytes=disk_bytes,
        io_threads=cache.io_threads,
        pool=pool if deployed.index.redis_url else None,
        daily_writes=cache.daily_writes,
        simulated_read_rate=cache.simulated_read_rate,
        shared=SharedConfig(cache.shared, cache.shared_size) if cache.shared else None,
    )


def shards_on_machine(node: RayNode, shard_nodes: Iterable[RayNode]) -> int:
    """How many of `shard_nodes` share a machine with `node`, as the nodes of `kvgrid up --nodes` do."""
    return sum(
        other["NodeManagerHostname"] == node["NodeManagerHostname"]
        and other["NodeManagerAddress"] == node["NodeManagerAddress"]
        for other in shard_nodes
    )


def tenant_quotas(settings: Settings) -> dict[bytes, Quota]:
    return {tenant_tag(name): Quota(tenant.dram, tenant.disk) for name, tenant in settings.tenants.items()}
