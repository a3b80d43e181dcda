import asyncio
import errno
import fcntl
import os
import threading
from pathlib import Path

import pytest

from kvgrid_cache.disk import slot_file
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.shard import write_behind
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.protocol import Grant, Shortfall
from kvgrid_cache.types.rates import PrefillCost
from tests.support import MIB, SIZE, chunk_of, disk_usage, eventually, get, keys_of, open_store, put, stage_request

KEYS = keys_of("prefix", 8)


@pytest.fixture
def frozen_drive(monkeypatch):
    """Makes the named SlotFile method block until the returned event is set."""
    thaw = threading.Event()

    def freeze(method, passing=0):
        original, passes = getattr(SlotFile, method), threading.Semaphore(passing)

        def blocked(*arguments):
            passes.acquire(blocking=False) or thaw.wait(30)
            return original(*arguments)

        monkeypatch.setattr(SlotFile, method, blocked)
        return thaw

    yield freeze
    thaw.set()


async def on_disk_only(stores, keys=KEYS, **options):
    store = await stores(**options)
    await put(store, keys)
    await store.flush()
    return await stores(**options)


async def test_a_prefix_hits_in_dram_and_after_a_restart_on_disk(stores):
    store = await stores()
    await put(store, KEYS)
    assert (await get(store, KEYS)).tiers == [Tier.DRAM] * 8
    await store.flush()
    store = await stores()
    staged = await get(store, KEYS)
    assert (staged.tiers, len(staged.offsets)) == ([Tier.DISK] * 8, 8)
    await eventually(lambda: store.dram.in_use == 0)


async def test_chunks_are_striped_and_survive_a_reordering_of_the_drives(stores):
    keys = keys_of("wide", 40)
    store = await on_disk_only(stores, keys, directories=("a", "b"))
    assert all(len(drive.table.published) >= 10 for drive in store.disk.drives)
    store = await stores(directories=("c", "b", "a"))
    assert len((await get(store, keys)).offsets) == 40


@pytest.mark.parametrize("depth", [0, 4, 7])
async def test_a_flipped_bit_ends_the_hit_there_and_is_mended_by_the_next_store(stores, depth):
    store = await on_disk_only(stores)
    drive, slot = store.disk.find(KEYS[depth])
    with drive.file.path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, slot.offset + 5000)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), slot.offset + 5000)
    staged = await get(store, KEYS)
    assert (len(staged.offsets), staged.shortfall) == (depth, Shortfall.CORRUPT)
    assert drive.corrupt == 1
    await put(store, KEYS)
    await store.flush()
    assert len((await get(await stores(), KEYS)).offsets) == 8


async def test_a_truncated_slot_file_is_a_miss(stores):
    store = await on_disk_only(stores)
    os.truncate(store.disk.drives[0].file.path, 4096)
    assert (await get(store, KEYS)).offsets == []


async def test_a_prefix_larger_than_the_arena_is_restored_as_far_as_it_fits(stores):
    await on_disk_only(stores)
    staged = await get(await stores(dram=5 * SIZE), KEYS)
    assert (len(staged.offsets), staged.shortfall) == (5, Shortfall.ARENA_FULL)


async def test_requests_take_turns_for_room_rather_than_starve_each_other(stores):
    store = await stores()
    prefixes = [keys_of(name, 6) for name in "abc"]
    for keys in prefixes:
        await put(store, keys)
    await store.flush()
    store = await stores(dram=8 * SIZE)
    results = await asyncio.gather(*(get(store, keys) for keys in prefixes))
    assert [len(staged.offsets) for staged in results] == [6, 6, 6]


async def test_requests_for_the_same_chunks_share_one_read(stores):
    store = await on_disk_only(stores)
    results = await asyncio.gather(get(store, KEYS), get(store, KEYS))
    assert results[0].offsets == results[1].offsets
    assert store.disk.meter.totals.bytes == 8 * SIZE


async def test_at_the_deadline_a_slot_that_is_still_being_read_into_stays_out_of_use(stores, frozen_drive):
    store = await on_disk_only(stores)
    assert len((await get(store, KEYS[:2])).offsets) == 2
    thaw = frozen_drive("read_payload")
    staged = await get(store, KEYS, deadline_s=0.2)
    assert (len(staged.offsets), staged.shortfall) == (2, Shortfall.DEADLINE)
    await eventually(lambda: store.dram.in_use == 4)  # one per I/O thread; the queued reads were withdrawn
    thaw.set()
    await eventually(lambda: store.dram.in_use == 0)


async def test_a_source_measured_as_slow_is_passed_over_for_recomputing(stores, frozen_drive):
    store = await on_disk_only(stores)
    thaw = frozen_drive("read_payload")
    await get(store, KEYS, deadline_s=0.5)
    await eventually(lambda: store.disk.meter.rate)
    staged = await get(store, KEYS, prefill=PrefillCost(1e-4, 10**6))
    thaw.set()
    assert (staged.offsets, staged.shortfall) == ([], Shortfall.CHEAPER_TO_RECOMPUTE)


async def test_a_stalled_drive_costs_counted_writes_and_at_most_half_the_arena(stores, frozen_drive, monkeypatch):
    monkeypatch.setattr(write_behind, "_SHED_AFTER_S", 0)
    store = await stores(dram=8 * SIZE)
    thaw = frozen_drive("write")
    await put(store, KEYS)
    store.writes.shed()
    await eventually(lambda: store.writes.dropped == 4)
    assert len(await store.grant(Grant(8, SIZE, 8, 0))) == 4
    thaw.set()
    await store.flush()
    assert [key in store.disk for key in KEYS] == [True] * 4 + [False] * 4


async def test_a_full_drive_only_drops_writes_and_they_are_made_up_on_the_next_hit(stores, monkeypatch):
    store = await stores()

    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", no_space)
        await put(store, KEYS)
        await store.flush()
    assert (store.writes.dropped, store.disk.drives[0].error) == (8, "No space left on device")
    assert len((await get(store, KEYS)).offsets) == 8
    await store.flush()
    assert all(key in store.disk for key in KEYS)


async def test_a_clear_lasts_through_a_restart_and_voids_stores_of_earlier_requests(stores):
    store = await on_disk_only(stores)
    late = keys_of("late", 1)
    staged, _ = await store.stage(stage_request(late))
    (slot,) = await store.grant(Grant(1, SIZE, 1, 0))
    store.advance_epochs({"dram": 5, "disk": 5})
    store.commit(slot, chunk_of(late, 0, epoch=staged.epoch), staged.used_at)
    assert (await get(store, late)).tiers == [None]
    await put(store, keys_of("after", 1))
    await store.flush()
    store = await stores()
    assert (await get(store, KEYS)).tiers == [None] * 8
    assert (await get(store, keys_of("after", 1))).tiers == [Tier.DISK]


async def test_a_clear_spares_what_was_read_back_after_an_earlier_clear_of_dram(stores):
    store = await on_disk_only(stores)
    store.advance_epochs({"dram": 5})
    await get(store, KEYS)
    store.advance_epochs({"disk": 6})
    assert (await get(store, KEYS)).tiers == [Tier.DRAM] * 8


async def test_a_write_under_way_during_a_clear_does_not_reappear(stores, frozen_drive):
    store = await stores()
    thaw = frozen_drive("write")
    await put(store, KEYS)
    store.advance_epochs({"dram": 5, "disk": 5})
    thaw.set()
    await store.flush()
    assert list(store.disk) == list((await stores()).disk) == []


async def test_after_a_restart_a_head_is_as_recent_as_its_newest_tail(stores):
    store = await stores(disk=MIB)
    await put(store, KEYS[:2])
    await put(store, keys_of("other", 8))
    await put(store, KEYS)
    await store.flush()
    store = await stores(disk=MIB)
    await put(store, keys_of("new", store.disk.capacity // (SIZE + 4096) - 12))
    await store.flush()
    assert all(key in store.disk for key in KEYS)
    assert sum(key in store.disk for key in keys_of("other", 8)) == 4


async def test_a_smaller_budget_takes_effect_at_start_up(stores, tmp_path):
    keys = keys_of("many", 150)
    await on_disk_only(stores, keys)
    store = await stores(disk=MIB)
    assert disk_usage(tmp_path / "a") <= MIB
    assert len((await get(store, keys)).offsets) >= 40


async def test_a_file_system_without_fallocate_takes_every_write(stores, monkeypatch):
    monkeypatch.setattr(slot_file, "_fallocate", lambda *_: -1)
    monkeypatch.delattr(os, "posix_fallocate")
    monkeypatch.setattr("kvgrid_cache.dram.pages.reserve", os.ftruncate)
    store = await on_disk_only(stores)
    assert (len((await get(store, KEYS)).offsets), store.disk.drives[0].problems()) == (8, [])


async def test_a_budget_beyond_the_largest_file_is_reported_and_old_chunks_make_room(stores, tmp_path, monkeypatch):
    lseek = os.lseek
    monkeypatch.setattr(os, "lseek", lambda fd, offset, how: lseek(fd, offset if offset <= MIB else -1, how))
    store = await stores(disk=30 * 10**12)
    for name in range(20):
        await put(store, keys_of(name, 8))
        await store.flush()
    assert all(key in store.disk for key in keys_of(19, 8))
    assert store.disk.capacity == MIB - 4096 >= (tmp_path / "a/chunks.kvg").stat().st_size - 4096
    (problem,) = store.disk.drives[0].problems()
    assert "Name more folders on this drive in cache.dirs" in problem


async def test_a_file_system_without_direct_io_falls_back_to_buffered(stores, monkeypatch):
    original = fcntl.fcntl

    def refuse_direct(fd, command, argument=0):
        if command == fcntl.F_SETFL and argument & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return original(fd, command, argument)

    monkeypatch.setattr(fcntl, "fcntl", refuse_direct)
    store = await on_disk_only(stores)
    assert not store.disk.drives[0].file.direct
    assert len((await get(store, KEYS)).offsets) == 8


async def test_a_directory_serves_one_shard_and_only_its_owner(stores, tmp_path):
    await stores()
    with pytest.raises(SetupError, match="in use by another kvgrid shard"):
        open_store([tmp_path / "a"])
    assert all(path.stat().st_mode & 0o077 == 0 for path in [tmp_path / "a", *(tmp_path / "a").iterdir()])


async def test_a_shard_of_another_machine_is_refused_and_changes_nothing(stores, tmp_path, monkeypatch):
    """Over NFS, each machine has its own lock on a directory."""
    store = await on_disk_only(stores)
    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda fd, how: Path(f"/proc/self/fd/{fd}").is_dir() or flock(fd, how))
    with pytest.raises(SetupError, match="in use by another kvgrid shard"):
        open_store([tmp_path / "a"], disk=64 << 10)
    assert len((await get(store, KEYS)).offsets) == 8


def test_too_little_shared_memory_names_the_fix():
    with pytest.raises(SetupError, match=r"/dev/shm has .* free.*--dram"):
        Arena.create(1 << 50)


async def test_a_chunk_whose_read_was_given_up_is_not_replaced_by_the_next(stores, frozen_drive):
    store, keys = await stores(dram=3 * SIZE), KEYS[:3]
    await put(store, keys)
    await store.flush()
    store.dram.discard(store.dram.published[keys[1]])
    frozen_drive("read_payload")
    assert (await get(store, keys, deadline_s=0.1)).shortfall == Shortfall.DEADLINE
    store.dram.acquire(store.dram.published[keys[2]])
    assert len((await get(store, keys, deadline_s=0.1)).offsets) == 1


async def test_a_drive_that_missed_a_clear_learns_of_it_from_the_others(stores):
    store = await stores(("a", "b"))
    store.advance_epochs({"disk": 1})
    await put(store, KEYS)
    await store.flush()
    store = await stores(("b",))
    store.advance_epochs({"disk": 5})
    await store.flush()
    store = await stores(("a", "b"))
    assert (store.epochs, list(store.disk)) == ({"disk": 5}, [])
