import asyncio

from kvgrid_cache.types.protocol import Shortfall
from tests.support import SIZE, chunk_of, get, keys_of, payload

KEYS = keys_of("tier", 1)


def buffer_in(store):
    buffer = store.dram.arena.view(0, SIZE)
    buffer[:] = payload(KEYS[0])
    return buffer


async def test_a_known_checksum_is_stored_as_it_is_so_bytes_that_changed_since_are_a_miss(stores):
    store = await stores()
    assert await store.disk.write(chunk_of(KEYS, 0), 1, buffer_in(store), checksum=123)
    assert (await get(store, KEYS)).shortfall == Shortfall.CORRUPT


async def test_a_chunk_that_was_written_twice_at_once_does_not_return_after_it_is_evicted_for_good(stores):
    store = await stores()
    await asyncio.gather(*(store.disk.write(chunk_of(KEYS, 0), 1, buffer_in(store)) for _ in range(2)))
    assert await store.forget(KEYS) == 1
    assert list((await stores()).disk) == []
