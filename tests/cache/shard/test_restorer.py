"""The shard's side of pipelined restores."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from kvgrid_cache.shard import restorer
from kvgrid_cache.shard.restorer import RestoreId
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.errors import CorruptChunk
from kvgrid_cache.types.protocol import Grant, Shortfall, StagePiece
from tests.support import SIZE, chunk_of, eventually, get, keys_of, put, stage_request

PREFIXES = [keys_of(name, 4) for name in "abc"]
KEYS = PREFIXES[0]


@pytest.fixture
async def store(stores):
    """Its arena has 16 slots, and its drive has `PREFIXES`."""
    store = await stores(dram=16 * SIZE)
    for keys in PREFIXES:
        await put(store, keys)
    await store.flush()
    store.dram.discard_all()
    return store


async def begin(store, keys):
    return await get(store, keys, pipelined=True)


async def take(store, staged, positions, deadline_s=20):
    piece, slots = await store.restorer.stage_piece(StagePiece(1, staged.lease, positions, deadline_s, is_due=True))
    store.stager.release(slots)
    return piece


async def test_the_first_answer_leases_only_the_leading_chunks_that_are_in_the_arena(store):
    await get(store, [KEYS[0]])
    await get(store, [KEYS[2]])
    staged, slots = await store.stage(stage_request(KEYS, pipelined=True), engines=2)
    store.stager.release(slots)
    pipeline = staged.pipeline
    assert (staged.positions, pipeline.plan.end, pipeline.window, pipeline.ahead) == ([0], 4, 4, 2)


async def test_a_prompt_with_nothing_cached_opens_no_restore(store):
    assert not (await begin(store, keys_of("new", 4))).needs_release
    assert len(store.restorer) == 0


async def test_reading_ahead_holds_no_slot_fills_half_the_arena_and_goes_on_when_a_turn_comes(store):
    first, _, _ = [await begin(store, keys) for keys in PREFIXES]
    await eventually(lambda: len(store.dram.published) == 8 and not store.dram.in_use)
    assert set(store.dram.published) == {*PREFIXES[0], *PREFIXES[1]}
    assert (await take(store, first, [0, 1])).tiers == [Tier.DRAM] * 2
    await eventually(lambda: len(store.dram.published) == 12)


async def test_reading_ahead_evicts_nothing_of_a_later_request(store):
    later = keys_of("later", 16)
    await put(store, later)
    await store.flush()
    for key in later:
        store.dram.touch(key, 1 << 62)
    staged = await begin(store, KEYS)
    await get(store, later)
    assert set(store.dram.published) == set(later)
    assert (await take(store, staged, [0, 1])).tiers == [Tier.DISK] * 2


async def test_damage_that_reading_ahead_found_is_still_the_reason_when_the_turn_comes(store, monkeypatch):
    async def read_and_drop(key, *_):
        await store.disk.forget([key])
        raise CorruptChunk("damaged by the test")

    monkeypatch.setattr(store.disk, "read", read_and_drop)
    staged = await begin(store, KEYS)
    await eventually(lambda: len(store.stager.corrupt) == 4)
    assert (await take(store, staged, [0, 1])).shortfall is Shortfall.CORRUPT


async def test_a_queue_waits_only_once_for_a_dead_drive_and_a_new_request_tries_it_again(store, monkeypatch):
    monkeypatch.setattr(restorer, "_MIN_STALL_S", 0)
    with monkeypatch.context() as patch:
        patch.setattr(store.disk, "read", lambda *_: asyncio.Event().wait())
        first, second = [await begin(store, keys) for keys in PREFIXES[:2]]
        assert (await take(store, first, [0], deadline_s=0.01)).shortfall is Shortfall.DEADLINE
        assert (await take(store, second, [0], deadline_s=3600)).shortfall is Shortfall.DEADLINE
    assert (await take(store, await begin(store, PREFIXES[2]), [0])).shortfall is None


@pytest.mark.parametrize("cause", ["its end", "a clear"])
async def test_a_restore_gets_nothing_after(store, cause):
    staged = await begin(store, KEYS)
    await eventually(lambda: len(store.dram.published) == 4)
    if cause == "its end":
        store.restorer.end(RestoreId(0, staged.lease))
    else:
        store.advance_epochs({"dram": 5, "disk": 5})
    piece = await take(store, staged, [0])
    assert (piece.offsets, piece.shortfall) == ([], Shortfall.LOST)


async def test_an_evicted_prompt_is_not_read_ahead_from_a_tier_that_still_has_it(store, monkeypatch):
    monkeypatch.setattr(store.lower_tiers, "forget", AsyncMock())
    first, _, _ = [await begin(store, keys) for keys in PREFIXES]
    await store.forget(PREFIXES[2])
    await take(store, first, [0, 1, 2, 3])
    await get(store, PREFIXES[1])
    assert store.disk.meter.backlog_bytes == 0
    assert set(store.dram.published) == {*PREFIXES[0], *PREFIXES[1]}


async def test_paced_slots_come_only_as_the_drive_takes_their_chunks(store):
    paced = Grant(16, SIZE, needed=16, used_at=1, paced=True)
    slots = await store.grant(paced)
    assert len(slots) == 6
    keys = keys_of("long", 2)
    for depth in range(2):
        store.commit(slots[depth], chunk_of(keys, depth), used_at=1)
    await store.flush()
    assert len(await store.grant(paced)) == 2
