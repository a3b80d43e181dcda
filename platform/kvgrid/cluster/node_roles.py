"""Why a node must keep its shard, going by its labels and its work."""

from collections.abc import Mapping

from kvgrid.cluster.autoscaler import ManagedNode
from kvgrid.cluster.ray_cluster import RayNode
from kvgrid.cluster.ray_compat import head_node_resources, serve_replica_class
from kvgrid.cluster.running import REPLICA_NAME_PREFIX
from kvgrid.config.settings import DISK_LABEL, DRAM_LABEL, STORAGE_LABEL

_FOLLOWER_CLASS = "EngineFollower"
_SHOWN_ACTORS = 3


def is_head(node: RayNode) -> bool:
    return head_node_resources().keys() <= node["Resources"].keys()


def runs_engine(node: ManagedNode, app: str) -> bool:
    """Also while the replica is starting or stopping, and on the other nodes of an engine that spans several."""
    replica = serve_replica_class(app, REPLICA_NAME_PREFIX)
    return any(name == _FOLLOWER_CLASS or name.startswith(replica) for name in node.actors)


def storage_reason(labels: Mapping[str, str], selector: Mapping[str, str]) -> str | None:
    """Why a node that is not the head is meant for storage, if it is."""
    marked = labels.get(STORAGE_LABEL)
    if marked is not None:
        if marked.lower() == "false":
            return None
        if marked.lower() == "true":
            return f"it has the label {STORAGE_LABEL}=true"
        return f"its label {STORAGE_LABEL} is {marked!r}, which is neither true nor false"
    way_out = f"The label {STORAGE_LABEL}=false would let it go"
    for label in (DISK_LABEL, DRAM_LABEL):
        if label in labels:
            return f"its label {label} marks it for storage. {way_out}"
    if selector:
        return f"cache.node_selector selects it for storage. {way_out}"
    return None


def other_work(node: ManagedNode) -> str | None:
    """What would keep the node from the autoscaler even without its shard."""
    if node.actors:
        names = sorted(set(node.actors))
        more = " and more" if len(names) > _SHOWN_ACTORS else ""
        return f"it runs {', '.join(names[:_SHOWN_ACTORS])}{more}"
    if node.uses_resources:
        return "a task or a placement group uses its resources"
    return None
