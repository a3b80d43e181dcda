"""`make soak`. KVGRID_SOAK_MINUTES and KVGRID_SOAK_SEED change its length and its order of faults."""

import os
import random
import shutil
import time
from collections import defaultdict
from statistics import median

import psutil
import pytest

from tests.e2e.chaos import Chaos
from tests.e2e.faults import all_faults, gateways
from tests.e2e.harness import ENGINE_FLAGS
from tests.e2e.ray_cluster import RayCluster
from tests.e2e.three_nodes.conftest import by_node
from tests.support import disk_usage, wait_for

MINUTES, SEED = float(os.environ.get("KVGRID_SOAK_MINUTES", 30)), int(os.environ.get("KVGRID_SOAK_SEED", 0))
DISK_BYTES, LEAST_FAULTS = 24 << 20, round(1.4 * MINUTES)
pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(120 * MINUTES + 1200)]


@pytest.fixture
def cluster(tiny_model, tmp_path):
    cluster = RayCluster()
    try:
        for name in "ab":
            cluster.add_node(name, role="engine")
        model = {"model": tiny_model, "replicas": 2, "max_replicas_per_node": 1, "node_selector": {"role": "engine"}}
        cache = {"dirs": cluster.directory / "cache", "dram": "16MiB", "disk": DISK_BYTES, "restore_deadline_s": 3}
        models = [model | {"engine_args": ENGINE_FLAGS}]
        cluster.deploy(models=models, cache=cache, gateways=2, redis_url=cluster.redis_url)
        cluster.ready()
        while (first := gateways(cluster)[0]) in cluster.hosts["b"].processes():  # Serve has put both on that node
            first.kill()
            wait_for(lambda: first not in gateways(cluster) and len(gateways(cluster)) == 2, 120)
            wait_for(lambda: cluster.application()["status"] == "RUNNING", 120)
        cluster.add_node("store")
        wait_for(lambda: len(cluster.status()["shards"]) == 3)
        yield cluster
    finally:
        cluster.close(keep_logs_in=tmp_path / "ray-logs")


def survivors(cluster):
    """The processes that no fault kills, and whose memory therefore has the whole run to grow."""
    replica = psutil.Process(by_node(cluster, "replicas")["a"]["pid"])
    on_head = {process.name(): process for process in cluster.head.processes()}
    return {
        "shard": psutil.Process(by_node(cluster, "shards")["a"]["pid"]),
        "replica": replica,
        "engine": next(child for child in replica.children() if "EngineCore" in child.name()),
        "gateway": gateways(cluster)[0],
        "supervisor": next(process for name, process in on_head.items() if name.startswith("ray::ShardSup")),
        "Serve's proxy": next(process for name, process in on_head.items() if name.startswith("ray::ProxyActor")),
    }


def sizes(cluster, processes):
    memory = {name: process.memory_info() for name, process in processes.items()}
    return {name: info.rss - info.shared for name, info in memory.items()} | {
        "Redis": cluster.ask_redis("INFO", "memory")["used_memory"],
        "fullest disk": max(disk_usage(cluster.directory / "cache" / node) for node in cluster.hosts),
        "/dev/shm": shutil.disk_usage("/dev/shm").used,
    }


def test_soak(cluster, plain):
    rng, processes, samples = random.Random(SEED), survivors(cluster), defaultdict(list)
    chaos, faults, due = Chaos(cluster, plain, prompts=200, seed=SEED), all_faults(cluster, rng), []
    began = time.monotonic()
    with chaos.under_load(clients=4):
        while time.monotonic() < began + 60 * MINUTES or chaos.faults.total() < LEAST_FAULTS:
            due = due or rng.sample(faults, len(faults))
            time.sleep(3)
            chaos.suffer(due.pop(), at_least_s=5)
            for name, size in sizes(cluster, processes).items():
                samples[name].append(size / 2**20)
    print(f"{(time.monotonic() - began) / 60:.1f} minutes, {chaos.counts.total()} requests: {dict(chaos.counts)}")
    print(f"slowest {chaos.slowest_s:.1f} s; tokens {dict(chaos.tokens)}")
    print(f"{chaos.faults.total()} faults: {dict(chaos.faults)}")
    quarters = {
        name: [median(series[n * len(series) // 4 : (n + 1) * len(series) // 4]) for n in range(4)]
        for name, series in samples.items()
    }
    for name, values in quarters.items():
        print(f"{name}, MiB by quarter: {', '.join(f'{value:.1f}' for value in values)}")
    chaos.assert_unharmed()
    assert max(samples["fullest disk"]) <= DISK_BYTES / 2**20
    assert not list(cluster.directory.glob("**/ray_spilled_objects*/*"))
    assert not [name for name, values in quarters.items() if values[3] > 1.1 * values[1] + 1]
