"""One tenant's flood of reads or writes, and another tenant's few."""

import asyncio

import pytest

from kvgrid_cache.policy.shares import RecentUse
from kvgrid_cache.shard import write_behind
from kvgrid_cache.shard.fair_gate import FairGate
from kvgrid_cache.shard.staging import MAX_READS
from kvgrid_cache.types.keys import tenant_tag
from tests.support import SIZE, eventually, get, keys_of, put

FLOOD = tenant_tag("flood")
LIGHT = tenant_tag("light")
FLOOD_KEYS = keys_of("flood", 100)
LIGHT_KEYS = keys_of("light", 4)


class SlowDrive:
    """Begins every read at once, and ends one for each `release` of `permits`, in their order of arrival."""

    def __init__(self, disk):
        self.begun = []
        self.permits = asyncio.Semaphore(0)
        self._read = disk.read
        disk.read = self.read

    async def read(self, key, *arguments):
        self.begun.append(key)
        await self.permits.acquire()
        return await self._read(key, *arguments)

    async def end(self, reads):
        begun = len(self.begun)
        for _ in range(reads):
            self.permits.release()
        await eventually(lambda: len(self.begun) == begun + reads)


@pytest.fixture
async def store(stores):
    store = await stores(dram=200 * SIZE, disk=512 * SIZE)
    await put(store, FLOOD_KEYS, tenant="flood")
    await put(store, LIGHT_KEYS, tenant="light")
    await store.flush()
    store.dram.discard_all()
    return store


@pytest.mark.parametrize("pipelined", [False, True], ids=["reads that are due", "reading ahead"])
async def test_a_restore_passes_the_reads_that_a_flood_has_queued(store, pipelined):
    drive = SlowDrive(store.disk)
    await get(store, keys_of("new", 1), tenant=LIGHT)
    restores = [asyncio.create_task(get(store, FLOOD_KEYS, tenant=FLOOD, pipelined=pipelined))]
    await eventually(lambda: len(drive.begun) == MAX_READS)
    restores.append(asyncio.create_task(get(store, LIGHT_KEYS, tenant=LIGHT, pipelined=pipelined)))
    await eventually(lambda: restores[1].done() or store.stager.is_loading(LIGHT_KEYS[-1]))
    await drive.end(4)
    assert drive.begun[MAX_READS:] == LIGHT_KEYS
    for _ in FLOOD_KEYS:
        drive.permits.release()
    await asyncio.gather(*restores)


async def test_a_tenant_that_is_alone_begins_all_its_reads_at_once(store):
    drive = SlowDrive(store.disk)
    restore = asyncio.create_task(get(store, FLOOD_KEYS, tenant=FLOOD))
    await eventually(lambda: len(drive.begun) == len(FLOOD_KEYS))
    restore.cancel()


async def test_a_stalled_drive_drops_the_writes_of_the_tenant_that_has_most(stores, monkeypatch):
    monkeypatch.setattr(write_behind, "_SHED_AFTER_S", 0)
    store = await stores(dram=16 * SIZE)
    thaw = asyncio.Event()
    persist = store.disk.persist

    async def persist_when_thawed(*arguments):
        await thaw.wait()
        return await persist(*arguments)

    monkeypatch.setattr(store.disk, "persist", persist_when_thawed)
    await put(store, FLOOD_KEYS[:12], tenant="flood")
    await put(store, LIGHT_KEYS[:3], tenant="light")
    store.writes.shed()
    await eventually(lambda: store.writes.dropped == 7)
    thaw.set()
    await store.flush()
    assert all(key in store.disk for key in FLOOD_KEYS[:5] + LIGHT_KEYS[:3])


async def test_a_gate_loses_no_place_to_a_waiter_that_is_cancelled_before_or_at_its_turn():
    gate = FairGate(1, RecentUse())

    async def enter():
        async with gate.hold(FLOOD, SIZE):
            pass

    async with gate.hold(LIGHT):
        before, at_its_turn, last = (asyncio.create_task(enter()) for _ in range(3))
        await asyncio.sleep(0)
        before.cancel()
    at_its_turn.cancel()
    await asyncio.wait_for(last, 20)
    await enter()
    assert not gate.waiting_bytes
