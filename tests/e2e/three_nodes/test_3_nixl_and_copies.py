from pathlib import Path

import pytest

from tests.e2e.harness import assert_same, tiers, tokens
from tests.e2e.three_nodes.conftest import by_node
from tests.support import wait_for

pytestmark = pytest.mark.e2e


def shard_processes(cluster):
    found = [process for host in cluster.hosts.values() for process in host.processes()]
    return [process for process in found if process.name().startswith(("ray::CacheShard", "ray::ShardSup"))]


def test_the_shards_and_all_shared_memory_end_with_the_application(cluster, files_before):
    assert len(shard_processes(cluster)) == 4
    cluster.delete()
    wait_for(lambda: not shard_processes(cluster))
    wait_for(lambda: set(Path("/dev/shm").iterdir()) <= files_before)


@pytest.mark.long
def test_several_nodes_without_redis_are_a_clear_error(cluster, arguments):
    never_started = arguments["models"][0] | {"autoscaling": {"min_replicas": 0, "initial_replicas": 0}}
    cluster.deploy(models=[never_started], cache=arguments["cache"])
    try:
        assert "The cache would span 3 nodes, which needs Redis" in cluster.failure()
    finally:
        cluster.delete()


@pytest.fixture(scope="module")
def pool(cluster, arguments):
    cluster.deploy(**arguments | {"cache": arguments["cache"] | {"transport": "nixl", "copies": 2}})
    cluster.ready().assert_idle()
    cluster.clear("hbm", "dram", "disk")
    return cluster


@pytest.mark.long
def test_a_prefix_is_restored_on_another_node_by_nixl(pool, plain):
    prompt, replicas = tokens(3900, seed=1), by_node(pool, "replicas")
    pool.complete(prompt, replicas["a"]["id"])
    pool.clear("hbm", "dram")
    stored = {node: shard["disk"]["chunks"] for node, shard in by_node(pool, "shards").items()}
    assert sum(stored.values()) == 2 * 15
    reader = min(replicas, key=stored.get)
    answer = pool.complete(prompt, replicas[reader]["id"])
    assert answer["kvgrid"]["cached"] == tiers(disk=256 * stored[reader], remote=256 * (15 - stored[reader]))
    assert_same(answer, plain.uncached(prompt))
    assert {peer["transport"] for peer in by_node(pool, "shards")[reader]["peers"] if peer["bytes_fetched"]} == {"nixl"}
    pool.assert_idle()


@pytest.mark.long
def test_killing_a_node_under_two_copies_loses_no_hit(pool, plain):
    prompts, replicas = [tokens(3900) for _ in range(3)], by_node(pool, "replicas")
    for prompt in prompts:
        pool.complete(prompt, replicas["b"]["id"])
    pool.clear("hbm", "dram")
    pool.hosts["b"].power_off()
    for prompt in prompts:
        answer = pool.complete(prompt)
        assert (answer["kvgrid"]["replica"], sum(answer["kvgrid"]["cached"].values())) == (replicas["a"]["id"], 3840)
        assert_same(answer, plain.uncached(prompt))
