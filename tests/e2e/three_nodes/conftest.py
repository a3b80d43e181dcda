"""One cluster of three hosts. These tests run in file order, and each file deploys over the one before."""

from pathlib import Path

import pytest

from tests.e2e.harness import ENGINE_FLAGS
from tests.e2e.network import can_make_hosts
from tests.e2e.ray_cluster import RayCluster

DISK_BYTES = 32 << 20
CHUNK_BYTES = 256 << 10


@pytest.fixture(scope="package")
def files_before(plain):
    return set(Path("/dev/shm").iterdir())


@pytest.fixture(scope="package")
def cluster(files_before, tmp_path_factory):
    if not can_make_hosts():
        pytest.skip("network namespaces need root and iproute2")
    cluster = RayCluster()
    try:
        cluster.add_node("a", role="engine")
        cluster.add_node("b", role="engine")
        yield cluster
    finally:
        cluster.close(keep_logs_in=tmp_path_factory.mktemp("ray-logs"))


@pytest.fixture(scope="package")
def arguments(cluster, tiny_model):
    flags = [*ENGINE_FLAGS, "--async-scheduling"]  # as on a GPU
    model = {"model": tiny_model, "replicas": 2, "node_selector": {"role": "engine"}, "engine_args": flags}
    model["max_replicas_per_node"] = 1
    cache = {"dirs": cluster.directory / "cache", "dram": "16MiB", "disk": DISK_BYTES, "restore": "always"}
    return {"models": [model], "cache": cache | {"restore_deadline_s": 3}, "redis_url": cluster.redis_url}


def by_node(cluster, kind):
    """The replicas or shards of /cache/status, by node name."""
    names = {node: name for name, node in cluster.node_ids().items()}
    return {names.get(part["node"]): part for part in cluster.status()[kind]}
