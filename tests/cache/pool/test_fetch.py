import asyncio
import sys

import pytest

from kvgrid_cache.pool.nixl_transport import NixlTransport
from kvgrid_cache.pool.transport import RayTransport, TransportError
from kvgrid_cache.shard import fetch_server
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.protocol import Shortfall
from kvgrid_cache.types.rates import PrefillCost
from tests.support import MIB, SIZE, eventually, get, keys_of, put

KEYS = keys_of("prefix", 24)


def peers(pool, node):
    return {peer["node"]: peer for peer in pool.shards[node].status()["peers"]}


async def held_by_others(pool, holders=("a",), **options):
    """Returns a store with no disk, whose peers hold KEYS."""
    first, *_ = await pool.start(*holders, **options)
    await put(first, KEYS)
    (reader,) = await pool.start("reader", disk=0, **options)
    return reader


@pytest.mark.parametrize("transport", ["tcp", "ray", "nixl"])
@pytest.mark.parametrize("source", ["dram", "disk"])
async def test_a_prefix_is_fetched_from_several_peers_and_not_written_again(pool, transport, source):
    a, _ = await pool.start("a", "b", transport=transport)
    await put(a, KEYS)
    (c,) = await pool.start("c", transport=transport)
    if source == "disk":
        await pool.empty_dram()
    before = pool.on_disk()
    staged = await get(c, KEYS)
    assert (staged.tiers, len(staged.offsets)) == ([Tier.REMOTE] * 24, 24)
    assert (await get(c, KEYS)).tiers == [Tier.DRAM] * 24
    await pool.settle()
    assert pool.on_disk() == before
    used = {node: peer["transport"] for node, peer in peers(pool, "c").items() if peer["bytes_fetched"]}
    assert used == dict.fromkeys("ab", transport)
    await eventually(pool.idle)


async def test_requests_for_the_same_chunks_share_one_fetch(pool):
    reader = await held_by_others(pool)
    answers = await asyncio.gather(*(get(reader, KEYS[:count]) for count in (24, 24, 10)))
    assert [len(staged.offsets) for staged in answers] == [24, 24, 10]
    assert peers(pool, "reader")["a"]["bytes_fetched"] == 24 * SIZE


async def test_ray_objects_in_flight_are_bounded(pool, monkeypatch):
    reader = await held_by_others(pool, transport="ray", in_flight_bytes=8 * SIZE)
    receive, chunks = RayTransport.receive, []

    async def watch(*arguments):
        await asyncio.sleep(0.01)
        chunks.append(pool.shards["a"].store.stager.leased)
        await receive(*arguments)

    monkeypatch.setattr(RayTransport, "receive", watch)
    assert len((await get(reader, KEYS)).offsets) == 24
    assert 1 < max(chunks) <= 8


async def test_bytes_damaged_on_the_way_are_a_miss(pool, monkeypatch):
    reader = await held_by_others(pool, transport="ray")
    receive = RayTransport.receive

    async def damage(transport, node, offer, chunks, fetches):
        await receive(transport, node, offer, chunks, fetches)
        for fetch in fetches:
            if fetch.key == KEYS[5]:
                fetch.buffer[100] ^= 1

    monkeypatch.setattr(RayTransport, "receive", damage)
    staged = await get(reader, KEYS)
    assert (len(staged.offsets), staged.shortfall) == (5, Shortfall.CORRUPT)
    assert peers(pool, "reader")["a"]["corrupt_chunks"] == 1
    await eventually(pool.idle)


async def test_another_copy_is_read_when_a_holder_has_died_unnoticed(pool):
    reader = await held_by_others(pool, ("a", "b"), copies=2)

    async def cut(node, method):
        if node == "a":
            raise ConnectionError("cut")

    pool.before_call = cut
    assert len((await get(reader, KEYS)).offsets) == 24


async def test_a_frozen_holder_costs_one_deadline_and_is_used_again_when_it_wakes(pool, monkeypatch):
    monkeypatch.setattr("kvgrid_cache.shard.restore_planner._PROBE_INTERVAL_S", 0)
    reader = await held_by_others(pool)
    await get(reader, KEYS[:4])
    await eventually(pool.idle)
    awake, prefill = asyncio.Event(), PrefillCost(1e-2, 1 << 30)
    pool.before_call = lambda node, method: awake.wait()
    for shortfall in (Shortfall.DEADLINE, Shortfall.CHEAPER_TO_RECOMPUTE):
        await eventually(pool.idle)
        staged = await get(reader, KEYS, deadline_s=0.5, prefill=prefill)
        assert (len(staged.offsets), staged.shortfall) == (4, shortfall)
    awake.set()
    await eventually(lambda: pool.idle() and KEYS[4] in reader.dram.published)
    assert len((await get(reader, KEYS, prefill=prefill)).offsets) == 24


async def test_a_reply_that_comes_after_the_deadline_leaves_the_reused_slots_alone(pool):
    (a,) = await pool.start("a")
    await put(a, KEYS)
    (reader,) = await pool.start("reader", dram=28 * SIZE, disk=0)
    awake, own = asyncio.Event(), keys_of("own", 28)
    pool.before_call = lambda node, method: awake.wait()
    assert (await get(reader, KEYS, deadline_s=0.05)).shortfall == Shortfall.DEADLINE
    await eventually(lambda: not reader.dram.in_use)
    await put(reader, own)
    awake.set()
    await pool.settle()
    await eventually(pool.idle)
    assert (await get(reader, own)).tiers == [Tier.DRAM] * 28


async def test_a_fetch_that_is_never_finished_expires(pool, monkeypatch):
    await held_by_others(pool)
    await pool.shards["a"].fetch_server.begin(fetch_server.FetchRequest([(KEYS[0], SIZE)], {}, "ray", None))
    assert not pool.idle()
    monkeypatch.setattr(fetch_server, "PEER_TIMEOUT_S", 0)
    await eventually(pool.idle)


async def test_two_nodes_that_fill_their_arenas_from_each_other_both_get_their_prefixes(pool):
    a, b = await pool.start("a", "b", dram=32 * SIZE)
    prefixes = keys_of("one", 28), keys_of("two", 28)
    for store, keys in zip((a, b), prefixes, strict=True):
        await put(store, keys)
        await pool.empty_dram()
    answers = await asyncio.gather(get(b, prefixes[0]), get(a, prefixes[1]))
    assert [len(staged.offsets) for staged in answers] == [28, 28]


async def test_a_holder_that_missed_a_clear_serves_nothing_from_before_it(pool):
    reader = await held_by_others(pool)
    reader.advance_epochs({"dram": 5, "disk": 5})
    assert (await get(reader, KEYS)).offsets == []
    assert pool.on_disk()["a"] == set()


async def test_auto_falls_back_when_nixl_fails_and_says_so(pool, monkeypatch):
    reader = await held_by_others(pool, transport="auto")
    await get(reader, KEYS[:4])
    assert peers(pool, "reader")["a"]["transport"] == "nixl"

    async def fail(*_):
        raise TransportError("no route")

    monkeypatch.setattr(NixlTransport, "receive", fail)
    assert len((await get(reader, KEYS)).offsets) == 24
    peer = peers(pool, "reader")["a"]
    assert (peer["transport"], peer["transport_error"]) == ("tcp", "no route")


async def test_nixl_reconnects_to_a_restarted_peer(pool):
    reader = await held_by_others(pool, transport="nixl")
    await get(reader, KEYS[:4])
    await eventually(pool.idle)  # a last call that found the peer stopped would make the reader avoid it
    await pool.stop("a")
    await pool.start("a", transport="nixl")
    assert len((await get(reader, KEYS)).offsets) == 24


async def test_without_nixl_auto_uses_tcp_and_nixl_is_an_error(pool, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(SetupError, match="`rdma` extra"):
        await pool.start("a", transport="nixl", disk=MIB)
    await pool.start("a", transport="auto")
    assert pool.shards["a"].status()["transports"] == ["tcp", "ray"]


async def test_a_chunk_that_the_peer_lacks_does_not_widen_the_window(pool):
    await held_by_others(pool)
    peer = pool.shards["reader"].pool.peers.peer("a")
    assert await peer.read(keys_of("absent", 1)[0], SIZE, memoryview(bytearray(SIZE))) is None
    assert peer._read_window.meter.totals.bytes == 0
