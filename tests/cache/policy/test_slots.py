import random

from kvgrid_cache.policy.eviction import rank_of
from kvgrid_cache.policy.slots import SlotTable
from tests.support import chunk_of, keys_of

PAGE = 4096


def table_of(pages):
    return SlotTable(0, pages * PAGE, lambda *_: None)


def fill(table, keys, used_at, pages=1):
    for depth in range(len(keys)):
        if slot := table.allocate(pages * PAGE, rank_of(used_at, depth)):
            table.publish(slot, chunk_of(keys, depth, pages * PAGE), used_at)
            table.release(slot)


def held(table, keys):
    return [key in table.published for key in keys]


def test_a_prefix_loses_its_tail_before_its_head():
    table, old = table_of(6), keys_of("old", 6)
    fill(table, old, used_at=1)
    fill(table, keys_of("new", 2), used_at=2)
    assert held(table, old) == [True] * 4 + [False] * 2


def test_a_prefix_longer_than_the_budget_keeps_its_head():
    table, keys = table_of(10), keys_of("long", 15)
    fill(table, keys, used_at=1)
    assert held(table, keys) == [True] * 10 + [False] * 5


def test_a_used_prefix_outlives_a_newer_unused_one():
    table, used, unused = table_of(4), keys_of("used", 2), keys_of("unused", 2)
    fill(table, used, 1)
    fill(table, unused, 2)
    for key in used:
        table.touch(key, 3)
    fill(table, keys_of("new", 2), 4)
    assert (held(table, used), held(table, unused)) == ([True, True], [False, False])


def test_a_slot_in_use_is_not_reused_even_after_it_is_discarded():
    table, keys = table_of(1), keys_of("p", 1)
    fill(table, keys, 1)
    slot = table.published[keys[0]]
    table.acquire(slot)
    table.discard(slot)
    assert table.allocate(PAGE) is None
    table.release(slot)
    assert table.allocate(PAGE).offset == slot.offset


def test_an_idle_model_hands_its_whole_budget_to_one_with_larger_chunks():
    table, large = table_of(640), keys_of("large", 25)
    fill(table, keys_of("small", 640), 1)
    fill(table, large, 2, pages=25)
    assert sum(held(table, large)) >= 24


def test_two_busy_models_both_keep_their_hot_prefixes():
    table, hot = table_of(2048), {pages: keys_of(pages, 20) for pages in (1, 3)}
    for pages, keys in hot.items():
        fill(table, keys, 1, pages)
    misses = 0
    for now in range(2, 600):
        pages = (1, 3)[now % 2]
        misses += sum(table.touch(key, now) is None for key in hot[pages])
        fill(table, keys_of(f"churn {now}", 10), now, pages)
    assert table.evictions > 1000
    assert misses == 0


def test_slots_of_mixed_sizes_never_overlap_or_leave_the_budget():
    rng, table, in_use = random.Random(1), table_of(300), []
    for now in range(3000):
        if slot := table.allocate(rng.choice((1, 2, 7, 40)) * PAGE):
            table.publish(slot, chunk_of(keys_of(now, 1), 0), now)
            in_use.append(slot)
        while len(in_use) > 3:
            table.release(in_use.pop(rng.randrange(len(in_use))))
        spans = sorted((slot.offset, slot.offset + slot.extent.slot_bytes) for slot in table.published.values())
        assert all(end <= start for (_, end), (start, _) in zip(spans, [*spans[1:], (300 * PAGE, 0)], strict=True))
        assert all(table.is_published(slot) for slot in in_use)
