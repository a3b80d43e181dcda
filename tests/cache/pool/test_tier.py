import asyncio
from collections import Counter

import pytest

from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.errors import SetupError
from tests.support import MIB, eventually, get, keys_of, put

KEYS = keys_of("prefix", 40)


@pytest.fixture
def impatient(monkeypatch):
    for name in (
        "shard.mover.REPAIR_AFTER_S",
        "shard.mover._WATCH_S",
        "shard.mover.AVOID_PEER_S",
        "pool.peer.AVOID_PEER_S",
    ):
        monkeypatch.setattr(f"kvgrid_cache.{name}", 0.02)
    monkeypatch.setattr("kvgrid_cache.pool.tier.SILENCE_S", 0)


def copies(pool):
    return Counter(key for keys in pool.on_disk().values() for key in keys)


@pytest.mark.parametrize("wanted", [1, 2])
async def test_one_nodes_chunks_are_spread_over_all_disks(pool, wanted):
    a, *_ = await pool.start("a", "b", "c", copies=wanted)
    await put(a, KEYS)
    await pool.settle()
    assert copies(pool) == dict.fromkeys(KEYS, wanted)
    assert all(pool.on_disk().values())


async def test_a_working_set_larger_than_any_disk_is_held_whole(pool):
    a, *_ = await pool.start("a", "b", "c", disk=2 * MIB)
    prefixes = [keys_of(name, 20) for name in range(11)]
    for keys in prefixes:
        await put(a, keys)
        await a.flush()
    await pool.empty_dram()
    assert sum([len((await get(a, keys)).offsets) for keys in prefixes]) == 220 > 2 * len(pool.on_disk()["a"])


async def test_a_prefix_that_hits_in_dram_stays_on_the_other_nodes_disk(pool):
    (a,) = await pool.start("a", disk=0)
    await pool.start("b", disk=MIB)
    hot, cold = keys_of("hot", 10), keys_of("cold", 10)
    for keys in (hot, cold):
        await put(a, keys)
    for name in range(8):
        await pool.settle()
        await get(a, hot)
        await put(a, keys_of(name, 10))
    await pool.settle()
    assert pool.on_disk()["b"] & {*hot, *cold} == set(hot)
    assert a.writes.written == 100


async def test_chunks_stay_on_the_local_disk_when_their_home_cannot_be_reached(pool):
    a, _ = await pool.start("a", "b")

    async def cut(node, method):
        raise ConnectionError("cut")

    pool.before_call = cut
    await put(a, KEYS)
    await a.flush()
    assert (pool.on_disk()["a"], a.writes.dropped) == (set(KEYS), 0)


async def test_a_drained_node_can_go_without_a_miss(pool):
    a, *_ = await pool.start("a", "b", "c")
    await put(a, KEYS)
    await pool.empty_dram()
    held, later = pool.on_disk()["b"], keys_of("later", 20)
    await pool.shards["b"].set_draining(True)
    await put(a, later)
    await pool.settle()
    assert await pool.shards["b"].spread() == {"moved": len(held), "not_moved": 0}
    assert pool.on_disk()["b"] == held
    await pool.stop("b")
    await pool.empty_dram()
    assert [len((await get(a, keys)).offsets) for keys in (KEYS, later)] == [40, 20]


async def test_a_drained_node_is_not_asked_for_what_another_node_holds(pool):
    """The index still lists it for some seconds after it stops, and a call to it would hang."""
    a, *_ = await pool.start("a", "b", "c")
    await put(a, KEYS)
    await pool.empty_dram()
    await pool.shards["b"].set_draining(True)
    await pool.settle()
    await pool.shards["b"].spread()
    await pool.empty_dram()
    (reader,) = await pool.start("reader", disk=0)
    await pool.settle()
    asked = set()

    async def note(node, method):
        if method == "begin_fetch":
            asked.add(node)

    pool.before_call = note
    assert len((await get(reader, KEYS)).offsets) == 40
    assert asked == {"a", "c"}


async def test_the_only_disk_cannot_be_drained(pool):
    await pool.start("a")
    await pool.start("b", disk=0)
    with pytest.raises(SetupError, match="No other node has a disk"):
        await pool.shards["a"].set_draining(True)


async def test_a_drain_outlasts_a_failed_call_and_admits_what_found_no_place(pool, impatient):
    a, _ = await pool.start("a", "b")
    await put(a, KEYS)
    await pool.settle()
    held, failures = len(pool.on_disk()["a"]), [ConnectionError("once")]
    await pool.shards["a"].set_draining(True)

    async def fail_once(node, method):
        if failures:
            raise failures.pop()

    pool.before_call = fail_once
    assert await pool.shards["a"].spread() == {"moved": held, "not_moved": 0}
    await pool.stop("b")
    await eventually(lambda: not pool.shards["a"].pool.tier.home_nodes)
    assert await pool.shards["a"].spread() == {"moved": 0, "not_moved": held}


async def test_writes_that_reach_no_disk_count_as_dropped_and_wait_for_one_timeout_at_most(pool):
    (a,) = await pool.start("a", disk=0)
    await pool.start("b")
    calls = []

    async def cut(node, method):
        calls.append(method)
        raise ConnectionError("cut")

    pool.before_call = cut
    for keys in (KEYS, keys_of("later", 10)):
        await put(a, keys)
        await a.flush()
    assert (a.writes.written, a.writes.dropped) == (0, 50)
    assert len(calls) <= 4


async def test_a_dead_holder_that_is_still_indexed_does_not_stop_a_rewrite(pool, monkeypatch):
    monkeypatch.setattr("kvgrid_cache.pool.tier.SILENCE_S", 0)
    a, _ = await pool.start("a", "b")
    await put(a, KEYS)
    await pool.empty_dram()

    async def cut(node, method):
        raise ConnectionError("cut")

    pool.before_call = cut
    await get(a, KEYS)
    await put(a, KEYS)
    await a.flush()
    assert pool.on_disk()["a"] == set(KEYS)


@pytest.mark.parametrize("spare", ["already there", "joins later"])
async def test_two_copies_survive_a_lost_node_and_are_made_two_again(pool, impatient, spare):
    a, *_ = await pool.start(*("abc" if spare == "already there" else "ab"), copies=2)
    await put(a, KEYS)
    await pool.empty_dram()
    await pool.stop("b")
    if spare == "joins later":
        await eventually(lambda: pool.shards["a"].pool.tier.home_nodes == {"a"})
        await asyncio.sleep(0.1)
        await pool.start("c", copies=2)
    await eventually(lambda: copies(pool) == dict.fromkeys(KEYS, 2))
    assert len((await get(a, KEYS)).offsets) == 40


async def claim_falsely(pool, node, keys):
    """Makes the index say what colliding fingerprints would make it say."""
    for key in keys:
        pool.shards[node]._publisher.note(Tier.DISK, key, True)
    await pool.settle()


@pytest.mark.parametrize("refusing", [[], ["b"], ["b", "c"]], ids=["it takes them", "another does", "none does"])
async def test_a_drain_loses_no_chunk_that_the_index_wrongly_shows_on_another_disk(pool, impatient, refusing):
    (a,) = await pool.start("a")
    await put(a, KEYS[:5])
    await pool.empty_dram()
    await pool.start("b", "c")
    await claim_falsely(pool, "b", KEYS[:5])
    for node in refusing:
        pool.shards[node].store.disk.admit_write = lambda chunk: False
    await pool.shards["a"].set_draining(True)
    not_moved = (await pool.shards["a"].spread())["not_moved"]
    await pool.stop("a")
    assert (not_moved, copies(pool)) == ((5, {}) if "c" in refusing else (0, dict.fromkeys(KEYS[:5], 1)))


async def test_a_chunk_that_the_index_wrongly_shows_is_a_miss(pool):
    a, _ = await pool.start("a", "b")
    await put(a, KEYS[:3])
    await claim_falsely(pool, "b", KEYS[3:5])
    assert len((await get(a, KEYS[:5])).offsets) == 3


async def test_a_conversation_stays_on_four_disks_whichever_nodes_compute_its_turns(pool):
    stores = await pool.start(*"abcdefgh", dram=MIB, disk=MIB)
    for turn, store in enumerate(stores, start=1):
        await put(store, KEYS[: 5 * turn])
        await store.flush()
        await pool.settle()
    assert copies(pool) == dict.fromkeys(KEYS, 1)
    assert 1 < sum(map(bool, pool.on_disk().values())) <= 4


async def test_no_copy_is_made_of_what_a_reopening_node_has_yet_to_find(pool, impatient, monkeypatch):
    monkeypatch.setattr("kvgrid_cache.pool.tier._REOPENING_POLL_S", 0.001)
    monkeypatch.setattr("kvgrid_cache.shard.mover.REPAIR_AFTER_S", 600)
    a, b = await pool.start("a", "b", copies=2)
    await put(a, KEYS[:10])
    await pool.start("c", copies=2)
    b.disk.reopened.clear()
    pool.shards["b"]._publisher.note_many(Tier.DISK, b"".join(KEYS[:10]), False)
    await pool.shards["a"].pool.wait_for([await pool.shards["b"]._publisher.sync()])
    repair = asyncio.create_task(pool.shards["a"].spread())
    await pool.shards["c"]._publisher.sync()
    pool.shards["b"]._publisher.note_many(Tier.DISK, b"".join(KEYS[:10]), True)
    b.disk.reopened.set()
    await pool.shards["b"]._publisher.sync()
    assert (await repair)["not_moved"] == 0
    assert copies(pool) == dict.fromkeys(KEYS[:10], 2)
