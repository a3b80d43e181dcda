import asyncio

import pytest

from kvgrid_cache.shard.pins import Pin
from kvgrid_cache.types.errors import SetupError
from tests.support import MIB, eventually, keys_of, put

PINNED = keys_of("pinned", 4)


async def test_an_old_pinned_prefix_moves_first_and_onto_a_disk_full_of_newer_chunks(pool):
    (a,) = await pool.start("a")
    for keys in (PINNED, keys_of("recent", 30)):
        await put(a, keys)
    await pool.shards["a"].set_pin("p", Pin(PINNED, until=float(2**40)))
    await pool.settle()
    await pool.stop("a")
    (b,) = await pool.start("b", disk=MIB)
    await put(b, keys_of("newest", 60))
    await pool.settle()
    await pool.start("a")
    await pool.shards["a"].set_draining(True)
    calls = []

    async def only_one_batch(node, method):
        calls.append(method)
        if method == "adopt" and calls.count("adopt") > 1:
            await asyncio.Event().wait()

    pool.before_call = only_one_batch
    spreading = asyncio.create_task(pool.shards["a"].spread())
    await eventually(lambda: PINNED[0] in b.disk)
    await pool.shards["a"].set_draining(False)
    with pytest.raises(SetupError, match="stopped before it had ended"):
        await spreading


async def test_a_draining_shard_does_not_vouch_for_a_chunk_that_it_holds(pool):
    a, *_ = await pool.start("a", "b", copies=2)
    await put(a, PINNED)
    await pool.settle()
    chunk = a.disk.find(PINNED[0]).slot.chunk
    await pool.shards["b"].set_draining(True)
    assert await pool.shards["b"].mover.adopt("a", [(chunk, 1)], {}) == [False]


async def test_a_drain_that_can_reach_no_disk_is_not_finished(pool):
    (a,) = await pool.start("a")
    await put(a, PINNED)
    await pool.settle()
    report = pool.shards["a"].check_in(is_leaving=True, may_leave=()).drain
    assert (report.left, report.finished, report.blocked) == (4, False, True)
    await pool.start("b")
    await eventually(lambda: pool.shards["a"].check_in(is_leaving=True, may_leave=()).drain.finished)
    assert pool.on_disk()["b"] == set(PINNED)


async def test_a_drain_counts_the_chunks_that_are_on_no_disk(pool):
    (a,) = await pool.start("a", disk=0)
    for keys in (PINNED, keys_of("other", 2)):
        await put(a, keys)
    await pool.shards["a"].set_pin("p", Pin(PINNED, until=float(2**40)))
    await eventually(lambda: pool.shards["a"].check_in(is_leaving=True, may_leave=()).drain.finished)
    report = pool.shards["a"].check_in(is_leaving=True, may_leave=()).drain
    assert (report.only_in_dram, report.pinned_only_in_dram) == (6, 4)
