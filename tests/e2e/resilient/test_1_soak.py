"""The soak: one test for each seed, one after another on one cluster. docs/reliability.md describes it.

KVGRID_SOAK_SEEDS chooses the seeds. KVGRID_SOAK_REQUESTS and KVGRID_SOAK_FAULTS are the least that each must have.
"""

import os
import random
import shutil
import time
from collections import defaultdict
from statistics import median

import numpy
import psutil
import pytest

from tests.e2e.chaos import Chaos, wait_until_well
from tests.e2e.faults import all_faults, engine_of, gateways
from tests.e2e.resilient.conftest import (
    CHUNK_TOKENS,
    DISK_BYTES,
    SHARED_BYTES,
    TENANT_KEYS,
    VOCABULARY,
)
from tests.e2e.three_nodes.conftest import by_node
from tests.e2e.traffic import Traffic, make_prompts
from tests.shared_support import sizes_in
from tests.support import disk_usage, wait_for

SEEDS = [int(seed) for seed in os.environ.get("KVGRID_SOAK_SEEDS", "0,1,2").split(",")]
REQUESTS = int(os.environ.get("KVGRID_SOAK_REQUESTS", 16_700))
FAULTS = int(os.environ.get("KVGRID_SOAK_FAULTS", 51))
pytestmark = [pytest.mark.e2e, pytest.mark.long, pytest.mark.timeout(1200 + REQUESTS // 10 + 30 * FAULTS)]

CLIENTS = 32
PROMPTS = 600
"""They have about 1,300 chunks. The disks together hold under 700 and the DRAM under 600, so the shared tier hits."""
MIB = 1 << 20
LANES = (
    (
        *("shard killed", "shard paused", "drive full", "drive read-only", "drive slow", "drive corrupt"),
        *("shared tier corrupt", "shared chunks deleted"),
    ),
    (
        *("Redis paused", "Redis emptied", "Redis restarted", "Redis failed over", "Redis demoted"),
        *("supervisor killed", "network slowed"),
    ),
    ("replica paused", "engine paused", "gateway paused", "router raising", "node paused", "network cut"),
)
"""Each round has one fault of each lane."""
ENGINE_LOSSES = ("engine killed", "replica killed", "engine node restarted")
"""An engine takes minutes to start, so each seed has one of these."""


def plan_rounds(seed, rng):
    """The names of each round's faults. A loss that takes long to recover from is the first of its round."""

    def shuffled_again_and_again(lane):
        while True:
            yield from rng.sample(lane, len(lane))

    lanes = [shuffled_again_and_again(lane) for lane in LANES]
    # Redis fails over while the head is away, when nothing that Ray does can help.
    rounds = [["head restarted", next(lanes[0]), "Redis failed over"]]
    loss = ENGINE_LOSSES[seed % len(ENGINE_LOSSES)]
    rounds.append([loss, next(lanes[0]) if loss == "engine node restarted" else "gateway killed", next(lanes[1])])
    while len(rounds) * len(LANES) < FAULTS:
        rounds.append(rng.sample([next(lane) for lane in lanes], len(LANES)))
    rng.shuffle(rounds)
    return rounds


def faults_named(names, cluster, rng):
    down = {"head restarted": "head", "engine node restarted": cluster.exposed}.get(names[0])
    faults = {fault.name: fault for fault in all_faults(cluster, rng, cluster.exposed, "head", down)}
    return [faults[name] for name in names]


def change_config(cluster, rng):
    """Changes what running processes must apply. It returns before they have."""
    cluster.routing = rng.choice(("cache_aware", "cache_aware", "least_loaded", "round_robin"))
    cluster.model["max_ongoing_requests"] = rng.choice((None, 12, 64))
    cluster.tenants["acme"] |= {"dram": rng.choice((None, "2MiB")), "disk": rng.choice((None, "3MiB"))}
    cluster.tenants["globex"] |= {"priority": rng.choice((0, 1))}
    cluster.deploy_config()


def replace_shards_and_gateways(cluster, chaos):
    old = set(gateways(cluster)) | {psutil.Process(shard["pid"]) for shard in cluster.status()["shards"]}
    cluster.cache["io_threads"] = cluster.cache.get("io_threads", 8) + 1
    cluster.deploy_config()
    wait_for(lambda: not any(process.is_running() for process in old), 400, pause_s=1)
    wait_until_well(cluster, chaos.findings, "after a change that replaces the shards and the gateways")


def read_from_shared_tier(cluster):
    return by_node(cluster, "shards")[cluster.spared]["shared"]["read"]["bytes"]


class Gauges:
    """Follows what could leak. Its processes are those that no fault kills, which have the whole run to grow."""

    def __init__(self, cluster):
        self._cluster = cluster
        on_node = cluster.hosts[cluster.spared].processes()
        replica = psutil.Process(by_node(cluster, "replicas")[cluster.spared]["pid"])
        self._processes = {
            "shard": psutil.Process(by_node(cluster, "shards")[cluster.spared]["pid"]),
            "replica": replica,
            "engine": engine_of(replica),
            "gateway": min(set(gateways(cluster)) & set(on_node), key=psutil.Process.create_time),
        }
        self._samples = defaultdict(list)

    def sample(self):
        cluster = self._cluster
        for name, process in self._processes.items():
            memory = process.memory_info()
            self._samples[f"{name}, MiB"].append((memory.rss - memory.shared) / MIB)
            self._samples[f"{name}, open files"].append(process.num_fds())
        self._samples["Redis, MiB"].append(cluster.ask_redis("INFO", "memory")["used_memory"] / MIB)
        self._samples["/dev/shm, MiB"].append(shutil.disk_usage("/dev/shm").used / MIB)
        for node in cluster.hosts:
            assert disk_usage(cluster.directory / "cache" / node) <= DISK_BYTES

    def by_quarter(self):
        return {
            name: [median(quarter) for quarter in numpy.array_split(numpy.repeat(series, 4), 4)]
            for name, series in self._samples.items()
        }

    def leaks(self):
        """The first quarter is for warming up. Connections come and go with the load, so open files get more slack."""
        quarters = self.by_quarter()
        slack = {name: 2 if name.endswith("MiB") else 2 * CLIENTS for name in quarters}
        slack["Redis, MiB"] = 8  # each owner's log grows to 16,384 keys before it is rewritten, and faults empty it
        return {name: values for name, values in quarters.items() if values[3] > 1.1 * values[1] + slack[name]}


def print_summary(seed, minutes, traffic, chaos, changes, gauges):
    print(f"\nSeed {seed}, {minutes:.1f} minutes")
    print(f"  {traffic.sent} requests: {dict(traffic.outcomes)}. The slowest took {traffic.slowest_s:.1f} s.")
    print(f"  Prompt tokens: {dict(+traffic.tokens)}")
    print(f"  {chaos.faults.total()} faults: {dict(chaos.faults.most_common())}")
    print(f"  Rounds by faults at once: {dict(chaos.overlap)}. {chaos.requests_under_faults} requests met a round.")
    print(f"  {changes} config changes")
    for name, values in gauges.by_quarter().items():
        print(f"  {name}, by quarter: {', '.join(f'{value:.1f}' for value in values)}")


@pytest.mark.parametrize("seed", SEEDS)
def test_soak(servers, seed):
    cluster, plain = servers
    began = time.monotonic()
    rng = random.Random(seed)
    cluster.choose_spared_node()
    rounds = plan_rounds(seed, rng)
    # Most prompts are two tenants'. The rest are the admin's, who leaves it to the shard whether to restore.
    headers = [{"authorization": f"Bearer {key}"} for key in TENANT_KEYS.values()] * 2 + [{"x-kvgrid-restore": "auto"}]
    prompts = make_prompts(plain, PROMPTS, seed, CHUNK_TOKENS, VOCABULARY)
    traffic = Traffic(cluster, prompts, seed, cancelled_share=0.1, headers=headers)
    chaos = Chaos(cluster, traffic)
    gauges = Gauges(cluster)
    changes = 0
    shared_bytes_before = read_from_shared_tier(cluster)
    check = chaos.findings.checking

    with traffic.running(CLIENTS):
        for number, names in enumerate(rounds):
            traffic.wait_until_sent(REQUESTS * (number + 0.5) / (len(rounds) + 1))
            if number % 4 == 1 and "head restarted" not in names:
                with check("a config change"):
                    change_config(cluster, rng)
                    changes += 1
            hold_s = 20 if "head restarted" in names else 4
            chaos.suffer(faults_named(names, cluster, rng), hold_s, names[0] in ("head restarted", *ENGINE_LOSSES))
            with check("the gateways follow the config"):
                wait_for(cluster.follows_config, 120, pause_s=1)
            with check("the spared processes live, and the disks keep their budgets"):
                gauges.sample()
        with check("the shared tier serves hits"):
            shared_bytes = read_from_shared_tier(cluster) - shared_bytes_before
            print(f"{shared_bytes / MIB:.0f} MiB came from the shared tier to the spared node. They count as remote.")
            assert shared_bytes > 0
        if seed % 3 == 1:
            with check("a change that replaces the shards and the gateways"), traffic.eased():
                replace_shards_and_gateways(cluster, chaos)
                changes += 1
        traffic.wait_until_sent(REQUESTS)

    print_summary(seed, (time.monotonic() - began) / 60, traffic, chaos, changes, gauges)
    with check("every tier serves hits"):
        assert min(traffic.tokens[tier] for tier in ("hbm", "dram", "disk", "remote")) > 0
    with check("the shared tier keeps its budget"):
        assert sum(sizes_in(cluster.directory / "shared").values()) <= SHARED_BYTES
    with check("Ray spills nothing"):
        assert not list(cluster.directory.glob("**/ray_spilled_objects*/*"))
    with check("nothing leaks"):
        assert not gauges.leaks()
    chaos.assert_unharmed(plain, CHUNK_TOKENS, VOCABULARY)
