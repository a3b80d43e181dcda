"""The `warnings` of /cache/status: what works, but is slower or hits less than its owner will expect."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from kvgrid.config.settings import Settings
from kvgrid.units import size

Statuses = list[dict[str, Any]]


def tier_warnings(replicas: Statuses, shards: Statuses, copies: int) -> Iterator[str]:
    """Every chunk is written through all tiers, so a tier that is no larger than one above it holds the same chunks."""
    hbm_by_node: Counter[str] = Counter()
    for replica in replicas:
        hbm_by_node[replica["node"]] += replica.get("hbm_bytes") or 0
    for shard in shards:
        dram = shard["dram"]["capacity_bytes"]
        hbm = hbm_by_node[shard["node"]]
        if dram <= hbm:
            yield (
                f"The DRAM tier of node {shard['node'][:12]} ({size(dram)}) is no larger than its engines' own KV "
                f"cache ({size(hbm)}), so it adds almost no hits, and may not fit a long restore. Raise cache.dram."
            )
    # The drives of all nodes are one pool.
    drives = [shard["disk"]["capacity_bytes"] for shard in shards if shard["disk"]["capacity_bytes"]]
    if not drives:
        return
    disk = sum(drives) // min(copies, len(drives))
    above = {
        "the DRAM tier": sum(shard["dram"]["capacity_bytes"] for shard in shards),
        "the engines' own KV cache": hbm_by_node.total(),
    }
    largest = max(above, key=above.__getitem__)
    if disk <= above[largest]:
        yield (
            f"The disk tier holds {size(disk)}, no more than {largest} ({size(above[largest])}), "
            "so it adds hits only after a restart. Raise cache.disk."
        )


def device_warnings(replicas: Statuses, settings: Settings) -> Iterator[str]:
    """For a cluster that has GPUs now. `device: auto` was decided when the application was built."""
    on_cpu = {replica["model"] for replica in replicas if replica.get("on_gpu") is False}
    for model in settings.models:
        if model.device == "auto" and model.names[0] in on_cpu:
            yield (
                f"{model.names[0]} runs on the CPU, because the cluster had no GPU when it was deployed. "
                "Set `device: cuda`, and deploy again."
            )
