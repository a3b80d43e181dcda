import asyncio
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.feed import GatewayInfo, Load, ReplicaInfo, ShardInfo, Update
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.policy.restore_costs import split_overhead_s
from kvgrid_cache.policy.restore_plan import plan_restore
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Router
from kvgrid_router.routers import Routers
from tests.support import keys_of

CHUNK_BYTES = 32 << 20
REPLICA = ReplicaInfo(PrefillCost(4e-5, 30000), load_rate=50e9)
PREAMBLE = keys_of("preamble", 8)
DOCUMENT = keys_of("document", 100)


class Cluster:
    """Replica `a` on node `A`, and so on, with an index that the test fills."""

    def __init__(self, replicas="ab", policy="cache_aware"):
        self.feed = EmbeddedFeed()
        self.versions = Counter()
        self.infos = {}
        self.mirror = Mirror(self.feed)
        self.router = Router(policy, self.mirror, LoadBook(), always_restore=False)
        self.candidates = [Candidate(name, name.upper()) for name in replicas]

    async def start(self, disk_rate=3e9, remote_rate=1e9):
        for replica, node in self.candidates:
            await self.publish(replica, REPLICA)
            await self.publish(node, ShardInfo(node, node, 1, {"disk": disk_rate, "remote": remote_rate}))
        return self

    async def publish(self, owner, info=None, **tiers):
        self.versions[owner] += 1
        self.infos[owner] = info or self.infos[owner]
        added = {Tier(tier): b"".join(keys) for tier, keys in tiers.items()}
        await self.feed.append(Update(owner, 1, self.versions[owner], self.infos[owner], added))
        await self.mirror.step()

    def send(self, prompt):
        decision = self.router.decide(prompt, self.candidates)
        return self.router.book(prompt, decision, decision.ranking[0])

    async def serve(self, prompt, booking=None):
        booking = booking or self.send(prompt)
        if prompt.keys:
            await self.publish(booking.replica, hbm=prompt.keys)
            await self.publish(booking.replica.upper(), dram=prompt.keys)
        self.router.loads.finished(booking)
        return booking.replica


def prompt_of(keys, tail=(), session=None):
    """Each key doubles as its chunk's last block hash, and `tail` is the blocks after the last chunk."""
    blocks = [block for key in keys for block in (*keys_of(key, 15), key)]
    return Prompt(256 * len(keys) + 16 * len(tail) + 5, keys, 256, CHUNK_BYTES, [*blocks, *tail], session)


@pytest.mark.parametrize(
    ("on_a", "on_b"), [("hbm", "dram"), ("dram", "disk"), ("disk", None)], ids=["hbm", "dram", "local disk"]
)
@pytest.mark.parametrize("order", ["ab", "ba"])
async def test_the_nearer_tier_wins(on_a, on_b, order):
    cluster = await Cluster(order).start(disk_rate=10e9)
    await cluster.publish("a" if on_a == "hbm" else "A", **{on_a: DOCUMENT})
    await cluster.publish("B", **({on_b: DOCUMENT} if on_b else {}))
    assert cluster.send(prompt_of(DOCUMENT)).replica == "a"


@pytest.mark.parametrize(("disk_rate", "winner"), [(20e9, "a"), (0.1e9, "b")])
async def test_measured_rates_decide_between_a_disk_and_a_short_hbm_hit(disk_rate, winner):
    cluster = await Cluster().start(disk_rate=disk_rate, remote_rate=0.1e9)
    await cluster.publish("A", disk=DOCUMENT)
    await cluster.publish("b", hbm=DOCUMENT[:30])
    assert cluster.send(prompt_of(DOCUMENT)).replica == winner


async def test_a_queue_at_another_gateway_outweighs_a_hit():
    cluster = await Cluster().start()
    await cluster.publish("a", hbm=DOCUMENT)
    await cluster.publish("other", GatewayInfo({"a": Load(queued_s=30, active=5)}))
    assert cluster.send(prompt_of(DOCUMENT)).replica == "b"


async def test_a_burst_of_cold_prompts_is_spread_before_any_replica_reports():
    cluster = await Cluster("abcd").start()
    assert Counter(cluster.send(prompt_of(keys_of(n, 10))).replica for n in range(8)) == dict.fromkeys("abcd", 2)


async def test_requests_for_one_cold_prefix_wait_for_the_replica_that_computes_it():
    cluster = await Cluster().start()
    assert len({cluster.send(prompt_of(DOCUMENT, keys_of(n, 2))).replica for n in range(8)}) == 1


@pytest.mark.parametrize("own_chunks", [0, 2])
@pytest.mark.parametrize("sessions", [False, True])
@pytest.mark.parametrize("at_once", [1, 8])
async def test_a_shared_preamble_is_spread_and_second_turns_stay_warm(own_chunks, sessions, at_once):
    cluster = await Cluster("abcd").start()
    homes = []
    turns = [
        prompt_of([*PREAMBLE, *keys_of(n, own_chunks)], keys_of(f"tail {n}", 2), str(n) if sessions else None)
        for n in range(48)
    ]
    for start in range(0, 48, at_once):
        bookings = [(turn, cluster.send(turn)) for turn in turns[start : start + at_once]]
        homes += [await cluster.serve(turn, booking) for turn, booking in bookings]
    assert max(Counter(homes).values()) <= 1.5 * 48 / 4
    for n, turn in enumerate(turns):
        second = prompt_of(turn.keys, keys_of(f"tail {n}", 5), turn.session)
        assert await cluster.serve(second) == homes[n]


async def test_a_chat_shorter_than_a_chunk_stays_on_its_replica():
    cluster = await Cluster().start()
    assert len({await cluster.serve(prompt_of([], keys_of("chat", blocks))) for blocks in range(1, 12)}) == 1


async def test_a_replica_that_once_measured_slow_is_not_starved():
    cluster = await Cluster().start()
    await cluster.publish("b", ReplicaInfo(PrefillCost(4e-4, 30000), load_rate=1e9))
    assert Counter([await cluster.serve(prompt_of(keys_of(n, 4))) for n in range(8)]) == {"a": 4, "b": 4}


@pytest.mark.parametrize("session", [None, "named"])
async def test_a_gateway_knows_where_another_sent_a_short_chat(session):
    cluster = await Cluster("abcd").start()
    one, other = (Routers(name, cluster.feed, "cache_aware", always_restore=False) for name in ("one", "other"))
    cluster.router = one.add("model")
    second_router = other.add("model")
    home = await cluster.serve(prompt_of([], keys_of("chat", 3), session))
    publishing = asyncio.create_task(one.publisher.run())
    await one.publisher.sync()
    publishing.cancel()
    await other.mirror.step()
    next_turn = prompt_of([], keys_of("edited" if session else "chat", 5), session)
    assert second_router.decide(next_turn, cluster.candidates).ranking[0] == home


async def test_a_short_queue_does_not_outweigh_the_blocks_after_the_last_chunk():
    cluster = await Cluster().start()
    await cluster.publish("b", hbm=PREAMBLE)
    await cluster.publish("a", hbm=PREAMBLE)
    home = await cluster.serve(prompt_of(PREAMBLE, keys_of("tail", 14)))
    await cluster.publish("other", GatewayInfo({home: Load(queued_s=0.006, active=1)}))
    assert cluster.send(prompt_of(PREAMBLE, keys_of("tail", 15))).replica == home


async def test_a_new_replica_gets_work():
    cluster = await Cluster("a").start()
    for n in range(10):
        await cluster.serve(prompt_of(PREAMBLE, keys_of(n, 2)))
    cluster.candidates.append(Candidate("new", "A"))
    assert cluster.send(prompt_of(PREAMBLE, keys_of("next", 2))).replica == "new"


async def test_a_replica_that_was_idle_does_not_then_take_everything():
    cluster = await Cluster().start()
    for _ in range(100):
        cluster.router.loads.finished(cluster.router.loads.book("a", 0, ()))
    assert Counter([await cluster.serve(prompt_of(keys_of(n, 2))) for n in range(24)])["a"] >= 10


@pytest.mark.parametrize("policy", ["round_robin", "least_loaded"])
async def test_the_baselines_ignore_the_cache(policy):
    cluster = await Cluster(policy=policy).start()
    await cluster.publish("a", hbm=DOCUMENT)
    assert Counter(cluster.send(prompt_of(DOCUMENT)).replica for _ in range(6)) == {"a": 3, "b": 3}


def test_finished_work_leaves_no_trace():
    now = [0.0]
    loads = LoadBook(clock=lambda: now[0])
    loads.finished(loads.book("a", 1.5, DOCUMENT))
    now[0] += 3600
    assert (loads.own(), loads.computing) == ({}, {})


async def test_a_decision_names_its_reason_and_one_that_does_not_count_leaves_no_trace():
    cluster = await Cluster().start()
    await cluster.publish("b", hbm=PREAMBLE)
    prompt = Prompt(9 * 256, [*PREAMBLE, DOCUMENT[0]], 256, CHUNK_BYTES)
    previews = [cluster.router.decide(prompt, cluster.candidates, counts=False) for _ in range(5)]
    assert {(decision.ranking[0], decision.reason) for decision in previews} == {("b", "soonest")}
    assert [cluster.router.decide(prompt, cluster.candidates).reason for _ in range(3)][-1] == "spreading_prefix"


async def test_a_silent_replica_is_passed_over_unless_all_are():
    cluster = await Cluster().start()
    silent = Candidate("c", "C")
    assert cluster.router.heard_from([silent, *cluster.candidates]) == cluster.candidates
    assert cluster.router.heard_from([silent]) == [silent]


def estimates(cluster, prompt):
    return cluster.router.decide(prompt, cluster.candidates, counts=False).forecast.estimates


@pytest.mark.parametrize("active", [0, 1, 5])
@pytest.mark.parametrize("disk_rate", [0.2e9, 1e9, 3e9, 40e9])
async def test_a_restore_is_predicted_as_the_shard_would_plan_it(disk_rate, active):
    cluster = await Cluster("a").start(disk_rate=disk_rate)
    await cluster.publish("a", hbm=DOCUMENT[:10])
    await cluster.publish("A", disk=DOCUMENT)
    await cluster.publish("other", GatewayInfo({"a": Load(active=active)}))
    (estimate,) = estimates(cluster, replace(prompt_of(DOCUMENT), may_split=True))

    def compute_s(chunks):
        return REPLICA.prefill.seconds(2560, 2560 + 256 * chunks)

    overhead_s, meter = split_overhead_s(REPLICA.prefill), SimpleNamespace(rate=disk_rate, backlog_bytes=0)
    plan = plan_restore([("disk", CHUNK_BYTES)] * 90, {"disk": meter}, compute_s, active, overhead_s)
    read_s = (plan.end - plan.start) * CHUNK_BYTES / disk_rate
    front_s = compute_s(plan.start) + overhead_s if plan.start else 0
    assert estimate.restore_s == pytest.approx(max(front_s, read_s) + compute_s(90) - compute_s(plan.end), rel=0.05)


@pytest.mark.parametrize(("may_split", "winner"), [(True, "a"), (False, "b")])
async def test_a_split_restore_can_beat_a_queue_that_a_plain_one_cannot(may_split, winner):
    cluster = await Cluster().start(disk_rate=2.5e9)
    await cluster.publish("A", disk=DOCUMENT)
    await cluster.publish("b", hbm=DOCUMENT)
    await cluster.publish("other", GatewayInfo({"b": Load(queued_s=1, active=1)}))
    assert cluster.send(replace(prompt_of(DOCUMENT), may_split=may_split)).replica == winner


@pytest.mark.parametrize("sent_by", ["this gateway", "another gateway"])
async def test_a_restore_waits_behind_those_of_its_nodes_other_replicas_and_a_hit_does_not(sent_by):
    cluster, other_document = await Cluster().start(disk_rate=10e9), keys_of("other", 100)
    cluster.candidates += [Candidate("a2", "A"), Candidate("a3", "A")]
    for node in "AB":
        await cluster.publish(node, disk=DOCUMENT + other_document)
    await cluster.publish("a3", REPLICA, hbm=DOCUMENT)
    sender = Routers("other", cluster.feed, "cache_aware", always_restore=False)
    sender.mirror = cluster.mirror
    router = cluster.router if sent_by == "this gateway" else sender.add("model")
    booking = router.book(prompt_of(other_document), router.decide(prompt_of(other_document), cluster.candidates), "a")
    await cluster.publish("other", sender._info())
    alone_s = 100 * CHUNK_BYTES / 10e9
    waits = [estimate.restore_s / alone_s for estimate in estimates(cluster, prompt_of(DOCUMENT))]
    assert waits == pytest.approx([2, 1, 2, 0])
    router.loads.prefilled(booking)
    await cluster.publish("other", sender._info())
    assert estimates(cluster, prompt_of(DOCUMENT))[2].restore_s == pytest.approx(alone_s)


@pytest.mark.parametrize("known_from", ["the index", "an earlier request"])
async def test_what_no_node_holds_is_read_from_the_shared_tier_by_the_nodes_that_have_one(known_from):
    cluster = await Cluster("abc").start()
    await cluster.publish("B", ShardInfo("B", "B", 1, {"shared": 10e9}))
    recompute_s = REPLICA.prefill.seconds(0, 256 * 100)
    assert [estimate.restore_s for estimate in estimates(cluster, prompt_of(DOCUMENT))] == [0, 0, 0]
    if known_from == "the index":
        await cluster.publish("c", hbm=DOCUMENT[-2:])
    else:
        cluster.router.loads.finished(cluster.send(prompt_of(DOCUMENT)))
    restores_s = [estimate.restore_s for estimate in estimates(cluster, prompt_of(DOCUMENT + PREAMBLE))]
    assert restores_s == pytest.approx([recompute_s, 100 * CHUNK_BYTES / 10e9, recompute_s])
    assert cluster.send(prompt_of(DOCUMENT + PREAMBLE)).replica == "b"


async def test_a_model_that_bypasses_the_cache_gets_nothing_from_the_shared_tier():
    cluster = await Cluster().start()
    await cluster.publish("B", ShardInfo("B", "B", 1, {"shared": 10e9}))
    await cluster.publish("a", hbm=DOCUMENT)
    _, on_b = estimates(cluster, replace(prompt_of(DOCUMENT), chunk_bytes=0))
    assert on_b.restore_s == pytest.approx(REPLICA.prefill.seconds(0, 256 * 100))


async def test_chunks_are_counted_by_source_from_each_replicas_own_hbm_hit():
    rng, keys = random.Random(0), keys_of("longest without samples", 63)
    cluster = await Cluster("abcdef").start(disk_rate=1e12, remote_rate=1e12)
    held = {node: {tier: set(rng.sample(keys, 25)) for tier in ("dram", "disk")} for node in "ABCDEF"}
    held["A"]["disk"] = set(keys)
    hits = dict(zip("abcdef", (0, 1, 7, 8, 62, 63), strict=True))
    for replica, node in cluster.candidates:
        await cluster.publish(node, **held[node])
        await cluster.publish(replica, hbm=keys[: hits[replica]] + keys[hits[replica] + 1 :])
    for estimate in estimates(cluster, prompt_of(keys)):
        to_read = set(keys[hits[estimate.replica] :]) - held[estimate.node]["dram"]
        expected = [len(to_read & held[estimate.node]["disk"]), len(to_read - held[estimate.node]["disk"]), 0]
        assert estimate.hbm_chunks == hits[estimate.replica]
        assert [seconds * 1e12 / CHUNK_BYTES for seconds in estimate.reads_s] == pytest.approx(expected)


async def test_new_speeds_and_a_gateway_that_leaves_change_the_next_decision():
    cluster = await Cluster().start(disk_rate=10e9)
    for node in "AB":
        await cluster.publish(node, disk=DOCUMENT)
    await cluster.publish("other", GatewayInfo({"b": Load(queued_s=30, active=5)}))
    assert cluster.router.decide(prompt_of(DOCUMENT), cluster.candidates, counts=False).ranking[0] == "a"
    await cluster.publish("A", ShardInfo("A", "A", 1, {"disk": 1e9}))
    await cluster.mirror.apply(Update("other", 1, 2, info=None))
    assert cluster.send(prompt_of(DOCUMENT)).replica == "b"


@pytest.mark.parametrize("cached", [0, 1, 63, 64, 1237, 3999, 4000])
async def test_the_end_of_a_long_prefix_is_exact_and_a_shorter_hit_is_near(cached):
    cluster, keys = await Cluster().start(), keys_of("book", 4000)
    await cluster.publish("a", hbm=keys[:cached])
    await cluster.publish("b", hbm=keys[: cached // 3])
    forecast = cluster.router.decide(Prompt(256 * 4000 + 5, keys, 256, CHUNK_BYTES), cluster.candidates).forecast
    assert forecast.cached_chunks == forecast.estimate_for("a").hbm_chunks == cached
    assert 0 <= cached // 3 - forecast.estimate_for("b").hbm_chunks <= 4000 / 62


async def test_the_samples_of_a_long_prefix_show_its_sources_and_a_lost_node():
    cluster, keys = await Cluster().start(), keys_of("book", 1000)
    await cluster.publish("A", disk=keys[:400])
    await cluster.publish("B", disk=keys[400:800] + keys[800::2])
    forecast = cluster.router.decide(Prompt(256 * 1000 + 5, keys, 256, CHUNK_BYTES), cluster.candidates).forecast
    assert forecast.cached_chunks == pytest.approx(800, abs=32)
    disk_s, remote_s, shared_s = forecast.estimate_for("a").reads_s
    assert (disk_s * 3e9 / CHUNK_BYTES, remote_s * 1e9 / CHUNK_BYTES, shared_s) == pytest.approx(
        (400, 400, 0), rel=0.08
    )
