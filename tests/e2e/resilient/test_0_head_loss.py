"""With Ray's fault tolerance on, the workers serve and hit while the head is away, and its return restarts nothing."""

import random
import time
from collections import Counter

import pytest

from tests.e2e.chaos import wait_until_well
from tests.e2e.faults import gateways
from tests.e2e.findings import Findings
from tests.e2e.harness import assert_same, hits
from tests.e2e.resilient.conftest import CHUNK_TOKENS, TENANT_KEYS, VOCABULARY
from tests.e2e.three_nodes.conftest import by_node
from tests.e2e.traffic import random_ids
from tests.e2e.usage import usage_of
from tests.support import wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(1500)]
AWAY_S = 75
"""Longer than Ray's own calls to the head wait, and than its default for a worker to give up."""
CHUNKS = 8


def processes_on_workers(cluster):
    workers = [process for name in "ab" for process in cluster.hosts[name].processes()]
    pids = {part["pid"] for kind in ("shards", "replicas") for part in cluster.status()[kind]}
    pids |= {gateway.pid for gateway in gateways(cluster)}
    return pids & {process.pid for process in workers}


def test_the_workers_serve_and_hit_without_the_head(servers):
    cluster, plain = servers
    rng = random.Random(0)
    used = Counter()
    findings = Findings()
    check = findings.checking
    first, second = (by_node(cluster, "replicas")[node]["id"] for node in "ab")
    before = processes_on_workers(cluster)

    def complete(prompt, replica):
        answer = cluster.complete(prompt, replica, headers={"x-kvgrid-tenant": "acme"})
        assert_same(answer, plain.uncached(prompt))
        used.update(requests=1, prompt_tokens=len(prompt), cached_tokens=hits(answer))
        return answer["kvgrid"]["cached"]

    def assert_hits_here_and_there():
        prompt = random_ids(rng, CHUNKS * CHUNK_TOKENS + 5, VOCABULARY)
        assert not any(complete(prompt, first).values())
        assert complete(prompt, first)["hbm"] == CHUNKS * CHUNK_TOKENS
        time.sleep(3)  # for the chunks to reach the index
        cached = complete(prompt, second)
        assert sum(cached.values()) == CHUNKS * CHUNK_TOKENS, cached
        return cached["remote"]

    def status_with(key):
        return cluster.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}).status_code

    def fetched_from_peers():
        return sum(peer["bytes_fetched"] for shard in cluster.status()["shards"] for peer in shard.get("peers", ()))

    # So far no chunk has been stored, and so no shard has had to call another.
    for replica in (first, second) * 3:
        complete(random_ids(rng, 10, VOCABULARY), replica)
    wait_for(lambda: usage_of(cluster)["acme"]["requests"] == used["requests"])

    cluster.head.power_off()
    with cluster.network.cut_off(cluster.head):
        back_at = time.monotonic() + AWAY_S
        remote_tokens = []
        while time.monotonic() < back_at:
            with check("hits without the head"):
                remote_tokens.append(assert_hits_here_and_there())
            with check("health and keys without the head"):
                assert cluster.healthy()
                assert [status_with(TENANT_KEYS["globex"]), status_with("wrong")] == [200, 401]
            time.sleep(1)
        print(f"Remote tokens of each prompt without the head: {remote_tokens}", flush=True)
        with check("hits from a peer without the head"):
            assert sum(remote_tokens) > 0
            assert fetched_from_peers() > 0  # and not from the shared tier alone, whose hits count as remote too
        with check("the status without the head"):
            degraded = cluster.status()["degraded"]
            assert {"supervisor", "usage"} <= {line.partition(":")[0] for line in degraded}, degraded
        with check("the usage without the head"):
            assert cluster.http.get("/cache/usage").status_code == 503

    cluster.restart_node("head")
    wait_until_well(cluster, findings, "after the head's return")
    with check("hits after the head's return"):
        assert "pid" in by_node(cluster, "shards")["head"]
        assert_hits_here_and_there()
    with check("a config change after the head's return"):
        cluster.deploy_config()
        wait_for(cluster.follows_config, 120, pause_s=1)
        assert not cluster.failure()
    with check("nothing on the workers has restarted"):
        assert before <= processes_on_workers(cluster)
    with check("the usage is exact"):
        wait_for(lambda: usage_of(cluster)["acme"]["requests"] >= used["requests"])
        counted = usage_of(cluster)["acme"]
        assert {name: counted[name] for name in used} == used
    with check("a clear after the head's return"):
        assert not cluster.clear("hbm", "dram", "disk")["unreachable"]
        cluster.assert_idle()
    findings.assert_none()
