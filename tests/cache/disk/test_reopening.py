"""A shard serves before it has read its drive's headers."""

import asyncio
import errno
import secrets
import threading
from unittest.mock import Mock

import pytest

from kvgrid_cache.disk import format as disk_format
from kvgrid_cache.disk import recovery, tier
from kvgrid_cache.disk.passes import hottest_first, promote_ancestors
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.policy import allocator, extents
from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.shard.node import Shard, ShardConfig
from kvgrid_cache.shard.pins import Pin
from kvgrid_cache.types.epochs import tenant_scope
from kvgrid_cache.types.keys import tenant_tag
from tests.support import MIB, SIZE, eventually, get, keys_of, open_store, payload, put

OLD = keys_of("old", 8)
OTHER = keys_of("other", 8)
NEW = keys_of("new", 8)
SLOT_BYTES = SIZE + 4096
A = tenant_tag("a")


class Restarts:
    """Starts shards on one directory. Each reads no header until `finish`."""

    def __init__(self, directory, monkeypatch):
        self.directory = directory
        self.shard = None
        self._may_read = threading.Event()
        read_headers = SlotFile.read_headers
        monkeypatch.setattr(SlotFile, "read_headers", lambda *args: self._may_read.wait(30) and read_headers(*args))
        monkeypatch.setattr(tier, "_MAX_SLOTS_TO_WAIT_FOR", 0)
        monkeypatch.setattr(recovery, "_SLOTS_PER_BATCH", 3)
        monkeypatch.setattr(allocator, "CHUNKS_PER_STEP", 2)

    async def start(self, disk=MIB):
        await self.stop()
        self._may_read.clear()
        self.feed = EmbeddedFeed()
        config = ShardConfig(secrets.token_hex(), "node", (str(self.directory),), MIB, disk, 2)
        self.shard = Shard(config, self.feed, connect=None)
        await self.shard.serve({})
        return self.shard.store

    async def finish(self):
        self._may_read.set()
        await self.shard.store.disk.reopened.wait()

    async def stop(self):
        if self.shard:
            closing = asyncio.create_task(self.shard.close())
            await asyncio.sleep(0.01)  # so that it has stopped reopening before its threads may read
            self._may_read.set()
            await closing
            self.shard = None

    def copies_in_file(self, keys):
        content = (self.directory / "chunks.kvg").read_bytes()
        return sum(content.count(payload(key)[:64]) for key in keys)


@pytest.fixture
async def restarts(tmp_path, monkeypatch):
    """The drive holds OLD, of tenant a, and then OTHER."""
    store = open_store([tmp_path], disk=MIB)
    await put(store, OLD, tenant="a")
    await put(store, OTHER)
    await store.flush()
    await store.close()
    restarts = Restarts(tmp_path, monkeypatch)
    yield restarts
    await restarts.stop()


async def test_unread_chunks_are_misses_and_then_hit_and_reach_the_index(restarts):
    store = await restarts.start()
    assert restarts.shard.status()["disk"]["unread_slots"] == 16
    assert (await get(store, OLD)).offsets == []
    await restarts.shard.flush()
    await restarts.finish()
    assert restarts.shard.status()["disk"]["unread_slots"] == 0
    assert len((await get(store, OLD)).offsets) == 8
    mirror = Mirror(restarts.feed)
    following = asyncio.create_task(mirror.run())
    await eventually(lambda: all(map(mirror.holders, OTHER)))
    following.cancel()


async def test_no_write_lands_on_a_slot_that_is_still_to_be_read(restarts):
    store = await restarts.start()
    for number in range(8):
        await put(store, keys_of(number, 8))
        await store.flush()
    assert min(store.writes.written, store.writes.dropped) > 0
    await restarts.finish()
    assert [len((await get(store, keys)).offsets) for keys in (OLD, OTHER)] == [8, 8]


async def test_a_full_drive_evicts_no_head_whose_newer_tail_may_be_unread(restarts, monkeypatch):
    store = await restarts.start()
    await restarts.finish()
    await put(store, OLD + NEW[:4], tenant="a")
    await put(store, keys_of("filling", store.disk.capacity // SLOT_BYTES - 20))
    await store.flush()
    store = await restarts.start()
    promoted = []
    monkeypatch.setattr(tier, "promote_ancestors", lambda tables: wait_and_promote(promoted, tables))
    finishing = asyncio.create_task(restarts.finish())
    await eventually(lambda: store.disk.unread_slots == 0)
    await put(store, keys_of("early", 4))
    await store.flush()
    promoted.append(True)
    await finishing
    await put(store, keys_of("late", 4))
    await store.flush()
    assert [sum(key in store.disk for key in keys) for keys in (OLD, OTHER)] == [8, 4]


async def test_a_full_drive_drops_writes_while_it_reopens_and_makes_them_up_at_their_next_hit(restarts):
    store = await full_and_reopening(restarts)
    await put(store, NEW)
    await store.flush()
    assert (store.writes.written, store.writes.dropped) == (0, 8)
    await restarts.finish()
    assert len((await get(store, NEW)).offsets) == 8
    await store.flush()
    assert all(key in store.disk for key in NEW)


async def test_a_drive_reopens_on_a_full_file_system_and_goes_on_using_its_own_slots(restarts, monkeypatch):
    store = await full_and_reopening(restarts)
    monkeypatch.setattr(disk_format, "replace_file", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    await restarts.finish()
    await put(store, NEW)
    await store.flush()
    store = await restarts.start()
    await restarts.finish()
    assert [len((await get(store, keys)).offsets) for keys in (NEW, OTHER)] == [8, 8]


async def full_and_reopening(restarts):
    store = await restarts.start()
    await restarts.finish()
    await put(store, keys_of("filling", store.disk.capacity // SLOT_BYTES - 16))
    await store.flush()
    return await restarts.start()


def wait_and_promote(may_begin, tables):
    while not may_begin:
        yield
    yield from promote_ancestors(tables)


async def test_a_clear_holds_for_unread_chunks(restarts):
    store = await restarts.start()
    await restarts.shard.catch_up({"disk": 5})
    await put(store, NEW)
    await store.flush()
    await restarts.finish()
    assert set(store.disk) == set(NEW)


async def test_a_purge_hides_at_once_and_says_that_it_erases_later(restarts):
    store = await restarts.start()
    with pytest.raises(OSError, match="still reopening"):
        await restarts.shard.catch_up({tenant_scope(A): 5})
    await restarts.finish()
    assert set(store.disk) == set(OTHER)
    await restarts.shard.catch_up({})
    assert (restarts.copies_in_file(OLD), restarts.copies_in_file(OTHER)) == (0, 8)


@pytest.mark.parametrize("restarts_again", [False, True])
async def test_an_evicted_prompt_stays_away_and_can_be_stored_again(restarts, restarts_again):
    store = await restarts.start()
    await restarts.shard.forget(OLD[4:])
    if restarts_again:
        store = await restarts.start()
    await restarts.finish()
    assert set(store.disk) == {*OLD[:4], *OTHER}
    assert restarts.copies_in_file(OLD[4:]) == 0
    await put(store, OLD, tenant="a")
    await store.flush()
    store = await restarts.start()
    await restarts.finish()
    assert set(store.disk) == {*OLD, *OTHER}


async def test_a_chunk_that_is_stored_again_meanwhile_keeps_one_copy(restarts):
    store = await restarts.start()
    await put(store, OLD, tenant="a")
    await store.flush()
    offsets = [store.disk.find(key).slot.offset for key in OLD]
    assert restarts.copies_in_file(OLD) == 16
    await restarts.finish()
    assert restarts.copies_in_file(OLD) == 8
    assert [store.disk.find(key).slot.offset for key in OLD] == offsets
    assert store.disk.drives[0].table.ledger.held[A] == 8 * SLOT_BYTES


async def test_of_two_copies_from_earlier_runs_the_newer_is_kept(restarts):
    store = await restarts.start()
    await put(store, OLD, tenant="a")
    await store.flush()
    offsets = [store.disk.find(key).slot.offset for key in OLD]
    store = await restarts.start()
    await restarts.finish()
    assert [store.disk.find(key).slot.offset for key in OLD] == offsets
    assert (restarts.copies_in_file(OLD), store.disk.drives[0].table.in_use) == (8, 0)


async def test_a_pin_holds_for_unread_chunks(restarts):
    store = await restarts.start()
    await restarts.shard.set_pin("p", Pin(OLD, until=float(2**40)))
    await restarts.finish()
    for number in range(8):
        await put(store, keys_of(number, 8))
        await store.flush()
    assert [sum(key in store.disk for key in keys) for keys in (OLD, OTHER)] == [8, 0]


async def test_a_quota_holds_for_unread_chunks_and_takes_the_tail(restarts):
    store = await restarts.start()
    store.set_quotas({A: Quota(None, 3 * SLOT_BYTES)})
    await restarts.finish()
    await eventually(lambda: set(store.disk) == {*OLD[:3], *OTHER})


async def test_a_drain_waits_for_unread_chunks_and_takes_heads_and_new_prefixes_first(restarts):
    store = await restarts.start()
    spreading = asyncio.create_task(restarts.shard.spread())
    await store.flush()
    await asyncio.sleep(0.05)
    assert not spreading.done()
    await restarts.finish()
    await spreading
    table = store.disk.drives[0].table
    assert [table.slot_in(row).chunk.key for row in await hottest_first(table)] == OTHER + OLD


async def test_a_long_extent_of_an_earlier_release_opens_whole(stores, tmp_path, monkeypatch):
    store = await stores(disk=16 * MIB)
    await put(store, OLD)
    await store.flush()
    monkeypatch.setattr(extents, "_MAX_EXTENT_SLOTS", 5)
    store = await stores(disk=16 * MIB)
    await store.flush()
    assert [count for _, _, count in disk_format.load_manifest(tmp_path / "a").extents] == [5, 5, 2]
    assert len((await get(await stores(disk=16 * MIB), OLD)).offsets) == 8


async def test_a_purge_erases_the_gap_that_a_released_extent_has_left(stores, tmp_path):
    store = await stores(disk=MIB)
    await put(store, keys_of("secret", 48), tenant="a")
    await store.flush()
    store.advance_epochs({"disk": 1})
    await put(store, keys_of("large", 1), size=20 * 4096)
    await store.flush()
    path = tmp_path / "a" / "chunks.kvg"
    assert len(list(store.disk.drives[0].table.extents)) == 1
    assert payload(keys_of("secret", 48)[-1]) in path.read_bytes()
    store.advance_epochs({tenant_scope(A): 2})
    await store.disk.drives[0].save_clears()
    assert not any(payload(key)[:64] in path.read_bytes() for key in keys_of("secret", 48))
    assert len((await get(await stores(disk=MIB), keys_of("large", 1), size=20 * 4096)).offsets) == 1
