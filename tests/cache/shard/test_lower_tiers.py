"""A store with one more tier below its disk, whose lookup waits for I/O."""

import asyncio

import pytest

from kvgrid_cache.disk.format import payload_checksum
from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.ghosts import Ghosts
from kvgrid_cache.policy.lower_tier import VerifiedChunk
from kvgrid_cache.shard.store import Store
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.rates import Meter
from tests.support import MIB, get, keys_of, put

KEYS = keys_of("prefix", 6)


class Bucket:
    """A LowerTier and its Source. A lookup lasts until the test sets `answering`."""

    name = "bucket"
    tier = Tier.REMOTE

    def __init__(self):
        self.meter = Meter()
        self.objects = {}
        self.asked_for = []
        self.answering = asyncio.Event()
        self.answering.set()

    async def lookup(self, keys):
        self.asked_for = list(keys)
        found = self.objects.keys() & self.asked_for
        await self.answering.wait()
        return lambda key, tried: self if key in found and self.name not in tried else None

    async def read(self, key, size, buffer):
        chunk, content = self.objects[key]
        buffer[:] = content
        return VerifiedChunk(chunk, payload_checksum(buffer[:size]))

    def needs_write(self, key):
        return key not in self.objects

    async def persist(self, slot, buffer):
        self.objects[slot.chunk.key] = slot.chunk, bytes(buffer)
        return True

    def touch(self, key, used_at): ...

    def set_epochs(self, epochs): ...

    def close(self): ...


@pytest.fixture
def bucket():
    return Bucket()


@pytest.fixture
async def store(tmp_path, bucket):
    """It holds KEYS in every tier."""
    dram = DramTier(Arena.create(MIB), lambda *_: None)
    disk = DiskTier([tmp_path], MIB, threads=1, on_change=lambda *_: None)
    store = Store(dram, disk, [disk, bucket], Ghosts())
    await put(store, KEYS)
    await store.flush()
    yield store
    await store.close()


async def get_while(store, bucket, action):
    """Runs `action` while the request's lookup waits for the bucket."""
    bucket.answering.clear()
    request = asyncio.create_task(get(store, KEYS))
    await asyncio.sleep(0)
    action()
    bucket.answering.set()
    return await request


async def test_a_tier_is_asked_only_for_what_the_nearer_ones_lack(store, bucket):
    store.dram.discard_all(lambda chunk: chunk.depth >= 2)
    await store.disk.forget(KEYS[4:])
    staged = await get(store, KEYS)
    assert bucket.asked_for == KEYS[4:]
    assert staged.tiers == [Tier.DRAM] * 2 + [Tier.DISK] * 2 + [Tier.REMOTE] * 2
    assert len(staged.offsets) == len(KEYS)


async def test_a_chunk_that_the_arena_evicts_during_the_lookup_is_read_from_disk(store, bucket):
    staged = await get_while(store, bucket, store.dram.discard_all)
    assert staged.tiers == [Tier.DISK] * len(KEYS)
    assert len(staged.offsets) == len(KEYS)


async def test_a_request_keeps_the_epoch_of_its_arrival_through_a_clear_during_the_lookup(store, bucket):
    staged = await get_while(store, bucket, lambda: store.advance_epochs({"dram": 5, "disk": 5}))
    assert staged.epoch == 0
    assert staged.offsets == []
