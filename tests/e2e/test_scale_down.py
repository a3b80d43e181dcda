"""Ray's real autoscaler removes the nodes that kvgrid has drained, and kvgrid returns to one that it leaves."""

import pytest

from tests.e2e.autoscaled_cluster import AutoscaledCluster
from tests.e2e.harness import BIN, ENGINE_FLAGS, assert_same, hits, tokens
from tests.e2e.network import can_make_hosts
from tests.support import wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(1200)]

OTHERS_ARRIVE = """
from ray.autoscaler.sdk import request_resources

@ray.remote(num_cpus=0, resources={"job": 1})
class Training:
    pass

request_resources(bundles=[{"reserved": 1}])
ray.get(Training.options(name="training", lifetime="detached").remote().__ray_ready__.remote())
"""
JOB_ENDS = "ray.kill(ray.get_actor('training'))"


@pytest.fixture
def cluster(tmp_path_factory):
    if not can_make_hosts():
        pytest.skip("network namespaces need root and iproute2")
    cluster = AutoscaledCluster()
    try:
        role = {"role": "engine"}
        cluster.start_head(role, {"engine": role, "job": {}, "reserved": {}}, idle_timeout_s=6)
        yield cluster
    finally:
        cluster.close(keep_logs_in=tmp_path_factory.mktemp("ray-logs"))


def deploy(cluster, model, replicas):
    model = {"model": model, "device": "cpu", "threads": 1, "replicas": replicas, "engine_args": ENGINE_FLAGS}
    model |= {"node_selector": {"role": "engine"}, "max_replicas_per_node": 1}
    cache = {"dirs": cluster.directory / "cache", "dram": "16MiB", "disk": "32MiB", "restore": "always"}
    cache["scale_down"] = {"idle_s": 10, "wait_s": 30}
    cluster.deploy(models=[model], cache=cache, redis_url=cluster.redis_url)


def test_idle_nodes_are_released_and_their_chunks_still_hit(cluster, tiny_model):
    deploy(cluster, tiny_model, replicas=2)  # the head has room for one, so the autoscaler starts a node
    cluster.drive(OTHERS_ARRIVE)
    cluster.ready()
    node = cluster.node_ids()

    def by_name(kind):
        entries = {entry["node"]: entry for entry in cluster.status()[kind]}
        return {name: entries[node_id] for name, node_id in node.items() if node_id in entries}

    def note(name):
        return "{state}: {detail}".format_map(by_name("nodes").get(name, {"state": "", "detail": ""}))

    # Ray does not show that a request for resources holds this node, so it is released once and gets its shard back.
    wait_for(lambda: "did not take the group reserved below 1" in note("reserved"), 180, pause_s=1)
    wait_for(lambda: not cluster.status()["degraded"], pause_s=1)
    assert (note("job"), set(by_name("nodes"))) == ("kept: it runs Training", {"job", "reserved"})

    prompts = [tokens(2100, seed) for seed in range(4)]
    computed = [cluster.complete(prompt, by_name("replicas")["engine"]["id"]) for prompt in prompts]
    pin = cluster.post("/cache/pin", {"request": {"prompt": prompts[0]}, "ttl": "1h"})["pin"]
    cluster.clear("hbm", "dram")
    before = by_name("shards")
    assert sum(shard["disk"]["chunks"] for shard in before.values()) == 32
    assert before["engine"]["disk"]["chunks"] and before["job"]["disk"]["chunks"]

    deploy(cluster, tiny_model, replicas=1)
    cluster.drive(JOB_ENDS)
    wait_for(lambda: set(cluster.node_ids()) == {"head", "reserved"}, 240, pause_s=1)
    cluster.ready()
    wait_for(lambda: note("engine").startswith("gone") and note("job").startswith("gone"), pause_s=1)
    shown = " ".join(cluster.run(BIN / "kvgrid", "status").stdout.split())
    assert "All is well" in shown and "is gone:" in shown
    assert all(note(name).endswith("none was left behind") for name in ("engine", "job"))

    cluster.clear("hbm", "dram")
    for prompt, reference in zip(prompts, computed, strict=True):
        answer = cluster.complete(prompt)
        assert (hits(reference), hits(answer), answer["kvgrid"]["cached"]["hbm"]) == (0, 2048, 0)
        assert_same(answer, reference)
    after = by_name("shards")
    assert (after["reserved"]["pid"], after["reserved"]["draining"]) == (before["reserved"]["pid"], False)
    assert sum(shard["disk"]["kept_bytes"] for shard in after.values()) >= cluster.status()["pin_details"][pin]["bytes"]

    # An operator's drain, and the end of a pin, go through the same shards.
    drained = cluster.post("/cache/drain", {"node": after["reserved"]["id"]})
    assert (drained["moved"], drained["not_moved"]) == (after["reserved"]["disk"]["chunks"], 0)
    wait_for(lambda: note("reserved").startswith("drained"))
    assert not cluster.post("/cache/drain", {"node": after["reserved"]["id"], "undo": True})["draining"]
    cluster.post("/cache/unpin", {"pin": pin})
    assert (by_name("shards")["reserved"]["draining"], cluster.status()["pins"]) == (False, {})
    assert cluster.http.post("/cache/unpin", json={"pin": pin}).status_code == 404
    assert cluster.post("/cache/evict", {"request": {"prompt": prompts[0]}})["chunks"] >= 8
    cluster.assert_idle()
