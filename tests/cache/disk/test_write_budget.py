from kvgrid_cache.disk.write_budget import WriteBudget
from tests.support import MIB, SIZE, chunk_of, get, keys_of, put


def test_it_starts_with_an_hours_allowance_and_saves_up_to_a_days():
    now = [0.0]
    budget = WriteBudget(2400, lambda: now[0])

    def spend():
        spent = 0
        while budget.admit(10):
            budget.spend(10)
            spent += 10
        return spent

    assert spend() == 100
    now[0] += 2 * 3600
    assert spend() == 200
    now[0] += 7 * 86_400
    assert spend() == 2400


async def test_a_write_that_the_drive_turns_down_costs_nothing(stores):
    store, keys = await stores(disk=MIB, daily_writes=24 * 2 * MIB), keys_of("a", 200)
    for depth in range(len(keys)):  # the drive fills, and then has nothing that ranks below a deeper chunk
        await store.disk.write(chunk_of(keys, depth), 1, store.dram.arena.view(0, SIZE))
    assert (keys[0] in store.disk, keys[-1] in store.disk, store.disk.write_budget.refused) == (True, False, 0)


async def test_over_budget_a_prefix_stays_in_dram_and_its_head_reaches_the_disk(stores):
    store, keys = await stores(daily_writes=24 * 3 * (SIZE + 4096) + 4096), keys_of("a", 8)
    await put(store, keys)
    await store.flush()
    assert (store.writes.dropped, store.disk.write_budget.refused) == (5, 5)
    assert len((await get(store, keys)).offsets) == 8
    assert len((await get(await stores(), keys)).offsets) == 3
