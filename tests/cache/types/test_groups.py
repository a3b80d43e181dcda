import pytest

from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.keys import chunk_key
from kvgrid_cache.types.rates import PrefillCost
from tests.support import MIB, SIZE, get, keys_of, put

HYBRID = Groups((2, None))
KEYS = keys_of("hybrid", 2 * 10)
FULL = KEYS[1::2]


def windows(*depths):
    return [KEYS[2 * depth] for depth in depths]


@pytest.mark.parametrize(
    ("full", "window", "first", "limit", "matched_length"),
    [
        (10, (2, 3, 7, 8), 0, 10, 9),
        (10, (2, 3, 7, 8), 0, 8, 4),
        (6, (2, 3, 7, 8), 0, 10, 4),
        (10, (3, 8), 0, 10, 0),
        (10, (0,), 0, 10, 1),
        (10, (3, 8), 8, 10, 9),
        (10, (), 10, 9, 10),
    ],
)
def test_a_hit_ends_where_the_full_groups_are_unbroken_and_a_whole_window_is_held(
    full, window, first, limit, matched_length
):
    held = {*FULL[:full], *windows(*window)}
    assert HYBRID.matched_length([key in held or None for key in KEYS], first, limit) == matched_length


def test_positions_run_by_depth_and_then_by_group():
    groups = Groups((2, None, 1))
    places = [(depth, group) for depth in range(2) for group in groups.numbers]
    assert [groups.position(*place) for place in places] == list(range(groups.chunks_in(2)))
    assert [(groups.depth_of(position), groups.group_of(position)) for position in range(6)] == places
    assert [groups.parent_of(position) for position in range(6)] == [None, None, None, 0, 1, 2]
    assert groups.depths_in(range(7)) == 2
    hashes = [b"first", b"second"]
    assert groups.chunk_keys(b"model", hashes) == [chunk_key(b"model", hashes[depth], group) for depth, group in places]


def test_a_model_with_only_a_recurrent_state_needs_one_chunk():
    state = Groups((1,))
    assert (state.matched_length([None, True, None], 0, 3), state.needed(0, 2), state.restorable(512, 256)) == (
        2,
        [1],
        1,
    )


async def test_only_the_newest_window_is_leased_and_marked_as_used(stores):
    store = await stores()
    await put(store, [*FULL, *windows(2, 3, 7, 8)])
    staged = await get(store, KEYS, groups=HYBRID)
    assert {KEYS[position] for position in staged.positions} == {*FULL[:9], *windows(7, 8)}
    assert {key for key, slot in store.dram.published.items() if slot.used_at < staged.used_at} == {*windows(2, 3)}


async def test_a_prefix_too_long_for_the_arena_is_planned_to_its_last_window(stores):
    store = await stores()
    await put(store, [*FULL, *windows(2, 3, 7, 8)])
    await store.flush()
    staged = await get(await stores(dram=10 * SIZE, disk=4 * MIB), KEYS, groups=HYBRID, pipelined=True)
    assert (staged.pipeline.plan.end, staged.shortfall) == (9, None)


async def test_from_a_slow_disk_a_hybrids_prefix_is_restored_whole_or_not_at_all(stores):
    store = await stores()
    await put(store, [*FULL, *windows(8, 9)])
    await store.flush()
    counts = set()
    for seconds_per_token in (1e-9, 1e-7, 1e-6, 1e-5, 1.0):
        await get(store, KEYS, groups=HYBRID)
        store.dram.discard_all()
        await get(store, FULL[:3])
        staged = await get(store, KEYS, groups=HYBRID, prefill=PrefillCost(seconds_per_token, 10**6))
        counts.add(len(staged.offsets) if len(staged.offsets) > 3 else 0)  # what is in DRAM costs nothing to lease
    assert counts == {0, 12}
