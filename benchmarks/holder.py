"""Two nodes: one has the engine, and the other the only disk. The link between them is a tier of any speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import snapshot_download

from tests.e2e.ray_cluster import RayCluster
from tests.support import wait_for


@contextmanager
def engine_and_holder(model: str, **cache: Any) -> Iterator[Any]:
    snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])  # the hosts have no way out
    cluster = RayCluster()
    try:
        cluster.add_node("engine", role="engine", **{"kvgrid/disk": "0"})
        cache |= {"dirs": cluster.directory / "cache", "dram": "1GiB", "disk": "16GiB"}
        models = [{"model": model, "node_selector": {"role": "engine"}}]
        cluster.deploy(models=models, cache=cache, redis_url=cluster.redis_url)
        cluster.ready().add_node("holder")  # now, so that the gateway is not placed behind the slow link
        wait_for(lambda: len(cluster.status()["shards"]) == 2 and not cluster.busy() and cluster.flush()["indexed"])
        yield cluster
    finally:
        cluster.close()
