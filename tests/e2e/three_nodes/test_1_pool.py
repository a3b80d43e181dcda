import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.chaos import Chaos
from tests.e2e.faults import all_faults, gateways, injected, paused
from tests.e2e.harness import BIN, assert_same, hits, tiers, tokens
from tests.e2e.three_nodes.conftest import CHUNK_BYTES, DISK_BYTES, by_node
from tests.e2e.traffic import Traffic, make_prompts
from tests.support import disk_usage, wait_for

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def deployed(cluster, arguments):
    """Two nodes with a replica each, and a third with only a shard, which joins while they serve."""
    cluster.deploy(**arguments, gateways=2)
    cluster.ready().add_node("store")
    wait_for(lambda: len(cluster.status()["shards"]) == 3)


@pytest.fixture
def pool(cluster, deployed):
    cluster.assert_idle()
    cluster.clear("hbm", "dram", "disk")
    yield cluster
    cluster.assert_idle()


@pytest.fixture
def replicas(pool):
    return {node: replica["id"] for node, replica in by_node(pool, "replicas").items()}


def test_a_prefix_computed_on_one_node_is_restored_on_another(pool, replicas, plain):
    prompt = tokens(3900)
    pool.complete(prompt, replicas["a"])
    pool.flush()
    stored = {node: shard["disk"]["chunks"] for node, shard in by_node(pool, "shards").items()}
    assert sum(stored.values()) == 15
    for cleared in (("hbm",), ("hbm", "dram")):
        pool.clear(*cleared)
        answer = pool.complete(prompt, replicas["b"])
        assert answer["kvgrid"]["cached"] == tiers(disk=256 * stored["b"], remote=256 * (15 - stored["b"]))
        assert_same(answer, plain.uncached(prompt))
    pool.flush()
    shards = by_node(pool, "shards")
    assert {node: shard["disk"]["chunks"] for node, shard in shards.items()} == stored
    assert {peer["transport"] for peer in shards["b"]["peers"] if peer["bytes_fetched"]} == {"tcp"}


@pytest.mark.parametrize("at_once", [1, 8], ids=["paced", "saturated"])
@pytest.mark.parametrize("named", [False, True], ids=["by prefix", "by session id"])
def test_a_shared_preamble_is_spread_by_two_gateways_and_second_turns_stay_warm(pool, at_once, named):
    preamble = tokens(520)
    chats = {str(tokens(2)): preamble + tokens(150) for _ in range(24)}

    def turn(session):
        return pool.complete(chats[session], session=session if named else None)["kvgrid"]

    with ThreadPoolExecutor(at_once) as clients:
        first = list(clients.map(turn, chats))
        for chat in chats.values():
            chat += tokens(30)
        second = list(clients.map(turn, chats))
    assert max(Counter(answer["replica"] for answer in first + second).values()) <= 1.5 * 24
    assert sum(answer["cached"]["hbm"] >= 656 for answer in second) >= 20


@pytest.mark.long
def test_one_replica_keeps_a_working_set_far_larger_than_its_nodes_disk(pool, replicas):
    prompts = [tokens(2049, seed) for seed in range(int(2.5 * DISK_BYTES / (8 * CHUNK_BYTES)))]
    for prompt in prompts:
        pool.complete(prompt, replicas["a"], max_tokens=1)
    pool.flush()
    cached = Counter()
    for prompt in prompts:
        cached.update(pool.complete(prompt, replicas["a"], max_tokens=1)["kvgrid"]["cached"])
    assert cached.total() >= 0.9 * sum(map(len, prompts))
    assert cached["remote"] > cached["disk"] > 0
    assert all(disk_usage(pool.directory / "cache" / node) <= DISK_BYTES for node in pool.hosts)
    assert not list(pool.directory.glob("**/ray_spilled_objects*/*"))


def test_a_frozen_holder_costs_a_recompute_and_hits_return(pool, replicas, plain):
    prompt = tokens(3900)
    pool.complete(prompt, replicas["a"])
    pool.clear("hbm", "dram")
    shards = by_node(pool, "shards")
    frozen = [p for host in pool.hosts.values() for p in host.processes() if p.pid == shards["store"]["pid"]]
    frozen[0].suspend()
    try:
        answer = pool.complete(prompt, replicas["b"])
    finally:
        frozen[0].resume()
    assert answer["kvgrid"].get("shortfall") == ("deadline" if shards["store"]["disk"]["chunks"] else None)
    assert_same(answer, plain.uncached(prompt))
    wait_for(lambda: pool.flush()["indexed"])
    pool.clear("hbm", "dram")
    assert sum(pool.complete(prompt, replicas["b"])["kvgrid"]["cached"].values()) == 3840


def test_a_router_that_raises_costs_neither_a_request_nor_its_hit(pool, plain):
    prompt = tokens(1300)
    pool.complete(prompt)
    pool.clear("hbm", "dram")
    with injected(pool, "router", *gateways(pool)):
        assert pool.http.post("/cache/explain", json={"request": {"prompt": prompt}}).is_server_error
        answer = pool.complete(prompt)
    assert hits(answer) == 1280
    assert_same(answer, plain.uncached(prompt))


ASK_UNTIL_IDLE = """
import sys, time
from ray import serve
from kvgrid_router.serve_adapter import Preference

status, prefer = serve.get_deployment_handle("Replica-tiny", "kvgrid").status, Preference([sys.argv[1]], strict=True)
for _ in range(2):
    time.sleep(1)
    while status.remote(prefer=prefer).result(timeout_s=15)["requests_running"]:
        time.sleep(0.2)
"""


def test_a_frozen_gateway_does_not_stall_the_replica_that_streams_to_it(pool, replicas):
    body, frozen = {"prompt": tokens(20), "max_tokens": 300, "ignore_eos": True, "stream": True}, gateways(pool)
    with pool.http.stream("POST", "/v1/completions", json=body, headers={"x-kvgrid-replica": replicas["a"]}) as stream:
        with paused(*frozen):
            asked = pool.run(BIN / "python", "-c", ASK_UNTIL_IDLE, replicas["a"], timeout=60)
        assert asked.returncode == 0, asked.stderr
        assert stream.read().endswith(b"[DONE]\n\n")


def test_over_slow_links_the_front_is_computed_while_the_tail_arrives(pool, replicas, plain):
    prompt, replica = tokens(3900), replicas["b"]
    for cold in (tokens(3900), tokens(3900), prompt):
        pool.complete(cold, replica)
    pool.clear("hbm", "dram")
    # Each peer's third of the prefix then takes about as long as computing all of it, on a machine of any speed.
    chunks_per_s = by_node(pool, "replicas")["b"]["prefill_tokens_per_s"] / 256 / 3.3 / 3
    bits_per_s = round(8 * CHUNK_BYTES * max(3, chunks_per_s))
    with pool.hosts["a"].sending_at(bits_per_s), pool.hosts["store"].sending_at(bits_per_s):
        for _ in range(8):  # until the shard has learnt the new speed
            pool.complete(prompt, replica)
            pool.clear("hbm", "dram")
            answer = pool.complete(prompt, replica, restore="auto")
            pool.clear("hbm", "dram")
            if answer["kvgrid"].get("shortfall") == "split":
                break
    cached = answer["kvgrid"]["cached"]
    assert (answer["kvgrid"].get("shortfall"), cached["hbm"], cached["dram"]) == ("split", 0, 0)
    assert 0 < sum(cached.values()) < 3840
    assert_same(answer, plain.uncached(prompt))


def test_a_drained_node_leaves_without_a_miss_and_returns_with_its_identity_and_its_drain(pool, replicas, plain):
    prompts = [tokens(3900) for _ in range(3)]
    for prompt in prompts:
        pool.complete(prompt, replicas["a"])
    pool.clear("hbm", "dram")
    before = by_node(pool, "shards")["store"]
    unknown = pool.run(BIN / "kvgrid", "cache", "drain", "nowhere")
    assert (unknown.returncode, before["node"][:12] in unknown.stderr) == (1, True)
    drained = pool.run(BIN / "kvgrid", "cache", "drain", before["node"][:12])
    assert f"Moved {before['disk']['chunks']} chunks." in drained.stdout
    pool.hosts["store"].power_off()
    try:
        for prompt in prompts:
            answer = pool.complete(prompt, replicas["b"])
            assert sum(answer["kvgrid"]["cached"].values()) == 3840, answer["kvgrid"]
            assert_same(answer, plain.uncached(prompt))
    finally:
        pool.add_node("store")  # or every later test would wait for it
    wait_for(lambda: not pool.busy() and by_node(pool, "shards").get("store"))
    after = by_node(pool, "shards")["store"]
    undone = pool.run(BIN / "kvgrid", "cache", "drain", after["node"][:12], "--undo")
    assert (after["id"], after["disk"]["chunks"], after["draining"]) == (before["id"], before["disk"]["chunks"], True)
    assert (undone.returncode, by_node(pool, "shards")["store"]["draining"]) == (0, False)


def test_under_load_and_faults_every_request_succeeds_and_hits_return(pool, plain):
    """The short form of the soak, without the faults after which an engine must start again."""
    brief = ("shard killed", "Redis restarted", "Redis emptied", "network cut", "drive corrupt", "drive full")
    traffic = Traffic(pool, make_prompts(plain, 30, seed=1), seed=1, cancelled_share=0.2)
    chaos = Chaos(pool, traffic)
    with traffic.running(clients=3):
        for fault in all_faults(pool, random.Random(1)):
            if fault.name in brief:
                pool.clear("hbm", "dram", *["disk"] * (fault.name == "drive full"))  # so that the drives have work
                chaos.suffer([fault], hold_s=1)
            # A cancelled request can be the only one to meet the corrupt chunks, and it reports nothing.
            while fault.name == "drive corrupt" and not traffic.tokens["corrupt"] and chaos.faults[fault.name] < 5:
                pool.clear("hbm", "dram")
                chaos.suffer([fault], hold_s=2)
    chaos.assert_unharmed(plain)
    assert len(chaos.faults) == 6
    assert min(traffic.outcomes["right"], traffic.outcomes["cancelled"]) > 0
    assert min(traffic.tokens["remote"], traffic.tokens["corrupt"]) > 0
