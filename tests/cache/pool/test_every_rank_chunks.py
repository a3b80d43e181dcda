"""Chunks with every rank's copy of the same KV, as release f25a8d7 stored them, serve engines that want one copy."""

import os

import pytest

from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.keys import NO_PARENT, twin_key
from kvgrid_cache.types.protocol import Shortfall
from tests.support import eventually, keys_of, payload, put, stage_request

RANKS = 4
COPY_BYTES = 5000
SHARED = Groups(shared_by=RANKS)
RELEASED_KEYS = keys_of("prefix", 6)
KEYS = [twin_key(key) for key in RELEASED_KEYS]


async def released_store(stores, size=RANKS * COPY_BYTES):
    store = await stores()
    await put(store, RELEASED_KEYS, size)
    await store.flush()
    return await stores()


async def restore(store, **options):
    """Checks that each hit is the first rank's part of the released chunk, and returns the shard's answer."""
    staged, slots = await store.stage(stage_request(KEYS, COPY_BYTES, groups=SHARED, **options))
    for position, slot in zip(staged.positions, slots, strict=True):
        first_rank = payload(RELEASED_KEYS[position], RANKS * COPY_BYTES)[:COPY_BYTES]
        assert bytes(store.dram.buffer(slot)[:COPY_BYTES]) == first_rank
    store.stager.release(slots)
    return staged


def test_one_copy_has_the_twin_of_the_released_key():
    released = Groups().chunk_keys(bytes(32), [b"hash"])
    (key,) = SHARED.chunk_keys(bytes(32), [b"hash"])
    assert [key] != released == [twin_key(key)]


async def test_a_released_chunk_hits_and_is_then_kept_as_one_copy(stores):
    store = await released_store(stores)
    staged = await restore(store)
    assert (staged.tiers, len(staged.offsets)) == ([Tier.DISK] * 6, 6)
    assert [store.dram.published[key].chunk.parent for key in KEYS] == [NO_PARENT, *KEYS[:-1]]
    await store.flush()
    store = await stores()
    assert len((await restore(store)).offsets) == 6
    assert store.disk.meter.totals.bytes == 6 * COPY_BYTES
    await eventually(lambda: store.dram.in_use == 0)


@pytest.mark.parametrize("size", [COPY_BYTES, 2 * COPY_BYTES, RANKS * COPY_BYTES + 8])
async def test_a_twin_of_another_size_is_no_hit(stores, size):
    staged = await restore(await released_store(stores, size))
    assert (staged.offsets, staged.shortfall) == ([], Shortfall.LOST)


async def test_damage_to_another_ranks_copy_ends_the_hit(stores):
    store = await released_store(stores)
    drive, slot = store.disk.find(RELEASED_KEYS[2])
    with drive.file.path.open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", slot.offset + 4096 + 3 * COPY_BYTES)
    staged = await restore(store)
    assert (len(staged.offsets), staged.shortfall) == (2, Shortfall.CORRUPT)


async def test_evicting_a_prompt_removes_its_released_chunks_too(stores):
    store = await released_store(stores)
    assert await store.forget(KEYS[3:]) == 3
    assert (await restore(store)).tiers == [Tier.DISK] * 3 + [None] * 3


async def test_a_released_chunk_stays_recent_while_its_prefix_hits_in_hbm(stores):
    store = await released_store(stores)
    staged = await restore(store, first=6)
    assert {store.disk.find(key).slot.used_at for key in RELEASED_KEYS} == {staged.used_at}


@pytest.mark.parametrize("transport", ["ray", pytest.param("nixl", marks=pytest.mark.e2e)])
async def test_a_released_chunk_hits_from_another_node(pool, transport):
    (holder,) = await pool.start("holder", transport=transport)
    await put(holder, RELEASED_KEYS, RANKS * COPY_BYTES)
    (reader,) = await pool.start("reader", disk=0, transport=transport)
    staged = await restore(reader)
    assert (staged.tiers, len(staged.offsets)) == ([Tier.REMOTE] * 6, 6)
    assert [peer["transport"] for peer in pool.shards["reader"].status()["peers"]] == [transport]
    await pool.settle()
    assert set(holder.disk) == {*RELEASED_KEYS, *KEYS}
    await eventually(pool.idle)
