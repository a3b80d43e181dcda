import asyncio

import pytest

from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.shard.pins import PINS_FILE, Pin, Pins
from kvgrid_cache.types.epochs import model_scope, tenant_scope
from kvgrid_cache.types.keys import tenant_tag
from kvgrid_cache.types.protocol import Shortfall
from tests.support import MIB, SIZE, get, keys_of, payload, put

A, B = tenant_tag("a"), tenant_tag("b")
QUIET, PINNED = keys_of("quiet", 16), keys_of("pinned", 8)


async def churn(store, bytes_, tenant="default"):
    for number in range(bytes_ // (8 * SIZE)):
        await put(store, keys_of(f"{store.dram.evictions} {store.epoch} {id(store)} {number}", 8), tenant=tenant)
        await store.writes.drain()


def bytes_on_disk(tmp_path, keys):
    content = (tmp_path / "a" / "chunks.kvg").read_bytes()
    return sum(payload(key)[:64] in content for key in keys)


@pytest.mark.parametrize("limited", [True, False])
async def test_a_quota_keeps_one_tenant_from_flushing_another(stores, limited):
    store = await stores(disk=2 * MIB)
    store.set_quotas({A: Quota(MIB // 2, MIB)} if limited else {})
    await put(store, QUIET, tenant="b")
    await churn(store, 6 * MIB, "a")
    assert [sum(key in tier for key in QUIET) for tier in (store.dram.published, store.disk)] == [16 * limited] * 2
    assert (store.dram.ledger.held[A] <= MIB // 2, store.disk.drives[0].table.ledger.held[A] <= MIB) == (limited,) * 2


async def test_a_restore_stops_at_the_quota_and_a_lowered_quota_takes_tails_first(stores):
    store = await stores()
    await put(store, QUIET, tenant="a")
    await store.flush()
    store.set_quotas({A: Quota(4 * SIZE, None)})
    assert list(store.dram.published) == QUIET[:4]
    staged = await get(store, QUIET, tenant=A)
    assert (len(staged.offsets), staged.shortfall, store.dram.in_use) == (4, Shortfall.QUOTA, 0)


@pytest.mark.parametrize("away", [False, True], ids=["running", "down at the time"])
async def test_a_purge_erases_a_tenants_bytes_and_nobody_elses(stores, tmp_path, away):
    store, secret = await stores(), keys_of("secret", 12)
    await put(store, secret, tenant="a")
    await put(store, QUIET, tenant="b")
    await store.flush()
    store.disk.drives[0].table.discard(store.disk.find(secret[-1])[1])  # evicted, and not yet overwritten
    assert bytes_on_disk(tmp_path, secret) == 12
    store = await stores() if away else store
    store.advance_epochs({tenant_scope(A): 5})
    await store.disk.drives[0].save_clears()
    assert (bytes_on_disk(tmp_path, secret), (await get(store, secret)).offsets) == (0, [])
    await put(store, secret[:2], tenant="a")
    await store.flush()
    store = await stores()
    assert [len((await get(store, keys)).offsets) for keys in (secret, QUIET)] == [2, 16]


async def test_a_purge_also_erases_what_was_being_written(stores, tmp_path):
    store = await stores()
    await put(store, QUIET, tenant="a")
    await asyncio.sleep(0)
    assert store.disk.drives[0].table.in_use
    store.advance_epochs({tenant_scope(A): 5})
    await store.disk.drives[0].save_clears()
    await store.flush()
    assert (bytes_on_disk(tmp_path, QUIET), list(store.disk), store.disk.drives[0].table.in_use) == (0, [], 0)


async def test_evicted_prompts_and_models_do_not_return_with_a_restart(stores):
    store = await stores()
    await put(store, QUIET)
    await put(store, PINNED)
    assert await store.forget(QUIET[4:]) == 12
    store = await stores()
    assert set(store.disk) == {*QUIET[:4], *PINNED}
    store.advance_epochs({model_scope(b"another!"): 5})
    assert len(set(store.disk)) == 12
    store.advance_epochs({model_scope(bytes(8)): 6})
    await store.disk.drives[0].save_clears()
    assert not list((await stores()).disk)


def pins_of(store, tmp_path, clock):
    return Pins([store.dram, store.disk.drives[0].table], tmp_path / "a", lambda: clock[0])


async def test_a_pinned_prefix_survives_ten_times_the_capacity_and_a_restart_and_expires_on_time(stores, tmp_path):
    store, clock = await stores(disk=MIB), [0.0]
    pins = pins_of(store, tmp_path, clock)
    pins.set("p", Pin(PINNED, until=60))
    pins.save()
    await put(store, PINNED)
    await churn(store, 10 * MIB)
    assert all(key in store.dram.published for key in PINNED)
    await store.flush()
    store = await stores(disk=MIB)
    pins = pins_of(store, tmp_path, clock)
    for clock[0], left in ((59.9, 8), (60, 0)):
        pins.expire()
        await churn(store, MIB)
        assert sum(key in store.disk for key in PINNED) == left


async def test_ending_one_pin_leaves_the_head_that_another_shares(stores, tmp_path):
    store = await stores(disk=MIB)
    pins = pins_of(store, tmp_path, [0])
    await put(store, PINNED)
    pins.set("long", Pin(PINNED, 60))
    pins.set("short", Pin(PINNED[:3], 60))
    pins.set("long", None)
    await churn(store, 2 * MIB)
    assert len((await get(store, PINNED)).offsets) == 3


async def test_pins_get_half_of_a_tier_and_never_stop_a_restore(stores, tmp_path):
    store, many, other = await stores(), keys_of("many", 60), keys_of("other", 64)
    for keys in (other, many):
        await put(store, keys)
        await store.flush()
    pins_of(store, tmp_path, [0]).set("p", Pin(many, 60))
    assert [key for key in many if store.dram.published[key].pinned] == many[:32]
    assert len((await get(store, other)).offsets) == 64
    assert store.dram.pinned_bytes == 0


async def test_a_damaged_pins_file_pins_nothing(stores, tmp_path):
    store = await stores()
    (tmp_path / "a" / PINS_FILE).write_bytes(b'{"p": {"keys": \xff')
    assert pins_of(store, tmp_path, [0]).by_name == {}


async def test_a_prompt_half_as_long_again_as_the_cache_reuses_most_of_it(stores):
    store, long = await stores(disk=0), keys_of("long", 96)
    await put(store, long)
    assert len((await get(store, long)).offsets) >= 0.8 * MIB / SIZE


async def test_a_purge_that_is_learnt_after_a_newer_one_is_erased_too(stores, tmp_path):
    store = await stores()
    await put(store, QUIET, tenant="b")
    await store.flush()
    for epochs in ({tenant_scope(A): 100}, {tenant_scope(B): 50}):
        store.advance_epochs(epochs)
        await store.disk.drives[0].save_clears()
    assert bytes_on_disk(tmp_path, QUIET) == 0


async def test_a_tenant_with_no_disk_quota_stays_in_dram_and_drops_nothing(stores):
    store = await stores()
    store.set_quotas({A: Quota(None, 0)})
    await put(store, QUIET, tenant="a")
    assert len((await get(store, QUIET)).offsets) == 16
    await store.flush()
    assert (list(store.disk), store.writes.dropped) == ([], 0)
