"""The `warnings` of /cache/status: what works, but is slower or hits less than its operator will expect."""

from collections import Counter
from collections.abc import Iterator

from kvgrid.config.settings import Settings
from kvgrid.gateway.pool_split import short_node_id
from kvgrid.replica.status import ReplicaStatus
from kvgrid.units import size
from kvgrid_cache.types.status import ShardStatus


def tier_warnings(replicas: list[ReplicaStatus], shards: list[ShardStatus], copies: int) -> Iterator[str]:
    """Every chunk is written through all tiers, so a tier that is no larger than one above it holds the same chunks."""
    hbm_by_node: Counter[str] = Counter()
    for replica in replicas:
        nodes = replica.get("nodes") or [replica["node"]]
        for node in nodes:
            hbm_by_node[node] += (replica.get("hbm_bytes") or 0) // len(nodes)
    for shard in shards:
        dram = shard["dram"]["capacity_bytes"]
        hbm = hbm_by_node[shard["node"]]
        if dram <= hbm:
            yield (
                f"The DRAM tier of node {short_node_id(shard['node'])} ({size(dram)}) is no larger than its engines' "
                f"own KV cache ({size(hbm)}), so it adds almost no hits, and may not fit a long restore. "
                "Raise cache.dram."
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
    largest = max(above, key=lambda name: above[name])
    if disk <= above[largest]:
        yield (
            f"The disk tier holds {size(disk)}, no more than {largest} ({size(above[largest])}), "
            "so it adds hits only after a restart. Raise cache.disk."
        )


def drain_warnings(shards: list[ShardStatus]) -> Iterator[str]:
    """A drain outlasts a restart, after which the other nodes may be missing."""
    disks = [shard for shard in shards if shard["disk"]["capacity_bytes"]]
    if disks and all(shard["draining"] for shard in disks):
        node = short_node_id(disks[0]["node"])
        yield f"Every disk is drained, so new chunks reach none. Run `kvgrid cache drain {node} --undo`."


def transport_warnings(shards: list[ShardStatus]) -> Iterator[str]:
    """One line for each shard that has had to fall back, however many of its peers that concerns."""
    for shard in shards:
        errors = [peer["transport_error"] for peer in shard["peers"] if peer["transport_error"]]
        if errors:
            yield (
                f"Node {short_node_id(shard['node'])} cannot use its fastest transport to {len(errors)} other node(s): "
                f"{errors[0]}. Open the nodes' ports to each other, or set cache.transport."
            )


def device_warnings(replicas: list[ReplicaStatus], settings: Settings) -> Iterator[str]:
    """Names the models that `device: auto` left on the CPU. Show these only if the cluster has since got a GPU."""
    on_cpu = {replica["model"] for replica in replicas if replica.get("on_gpu") is False}
    for model in settings.models:
        if model.device == "auto" and model.names[0] in on_cpu:
            yield (
                f"{model.names[0]} runs on the CPU, because the cluster had no GPU when it was deployed. "
                "Set `device: cuda`, and deploy again."
            )


def gateway_warnings(gateway_nodes: list[str | None], replicas: list[ReplicaStatus]) -> Iterator[str]:
    """Serve never moves a gateway, so those that started while the cluster had one node stay there."""
    machines = {replica["address"] for replica in replicas}
    if len(gateway_nodes) > 1 and len(set(gateway_nodes)) == 1 and len(machines) > 1:
        yield (
            f"All {len(gateway_nodes)} gateways run on node {short_node_id(str(gateway_nodes[0]))}, so its loss would "
            "stop every request until Serve has started others. Raise `gateways` by 2 to use other nodes too."
        )
