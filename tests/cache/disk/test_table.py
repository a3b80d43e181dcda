"""Random operations on both slot tables, beside a plain model and beside each other."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from kvgrid_cache.disk import key_index
from kvgrid_cache.disk import table as drive_table
from kvgrid_cache.disk.column import Column
from kvgrid_cache.disk.table import DriveTable
from kvgrid_cache.policy import allocator, slots
from kvgrid_cache.policy.allocator import Chore
from kvgrid_cache.policy.eviction import rank_of
from kvgrid_cache.policy.slots import SlotTable
from kvgrid_cache.types.chunk import Chunk
from kvgrid_cache.types.keys import NO_PARENT, split_keys
from tests.support import keys_of

PAGE = 4096
TENANTS = [bytes([number]) * 8 for number in range(3)]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """Makes a table of a few dozen chunks split its buckets and do its chores in many steps."""
    monkeypatch.setattr(key_index, "_BUCKETS_PER_SPLIT", 4)
    monkeypatch.setattr(drive_table, "_SLOTS_PER_SWEEP", 4)
    monkeypatch.setattr(allocator, "CHUNKS_PER_STEP", 4)
    monkeypatch.setattr(slots, "CHUNKS_PER_STEP", 4)


def table_of(kind, pages, listed):
    """`listed` follows the table's changes, as the index does."""

    def note(key, held):
        assert (key in listed) != held
        listed.add(key) if held else listed.remove(key)

    if kind is SlotTable:
        return SlotTable(0, pages * PAGE, note)
    return DriveTable(0, pages * PAGE, note, lambda keys, held: [note(key, held) for key in split_keys(keys)])


def chunks_of(count, sizes=(1,)):
    """Each has its own depth, so that no two ranks are equal."""
    rng = random.Random(0)
    return [
        Chunk(key, NO_PARENT, depth, rng.choice(sizes) * PAGE, rng.choice(TENANTS), bytes(8), rng.randrange(2))
        for depth, key in enumerate(keys_of("table", count))
    ]


def store(table, chunk, used_at):
    if table.touch(chunk.key, used_at):
        return
    if slot := table.allocate(chunk.size, rank_of(used_at, chunk.depth), chunk.tenant):
        slot.checksum = chunk.depth
        assert table.publish(slot, chunk, used_at)
        table.release(slot)


def finish(table, *chores):
    for chore in chores:
        while table.work(chore):
            pass


class Model:
    """A table with one slot size, written the slow and obvious way."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.chunks = {}
        self.used_at = {}
        self.limits = {}
        self.to_pin = []
        self.in_use = set()

    def coldest(self, tenant=None):
        ranks = [
            (rank_of(self.used_at[key], chunk.depth), key)
            for key, chunk in self.chunks.items()
            if key not in self.in_use and key not in self.to_pin and tenant in (None, chunk.tenant)
        ]
        return min(ranks, default=(float("inf"), None))

    def evict(self, below, tenant=None):
        rank, key = self.coldest(tenant)
        return rank < below and self.chunks.pop(key)

    def held(self, tenant):
        return PAGE * sum(chunk.tenant == tenant for chunk in self.chunks.values())

    def fit(self, tenant, size, below):
        while self.held(tenant) + size > self.limits.get(tenant, float("inf")):
            if not self.evict(below, tenant):
                return False
        return True

    def store(self, chunk, used_at):
        rank = rank_of(used_at, chunk.depth)
        if chunk.key in self.chunks:
            self.used_at[chunk.key] = max(used_at, self.used_at[chunk.key])
        elif self.fit(chunk.tenant, PAGE, rank) and (len(self.chunks) < self.capacity or self.evict(rank)):
            self.chunks[chunk.key] = chunk
            self.used_at[chunk.key] = used_at


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [SlotTable, DriveTable])
def test_a_table_keeps_the_chunks_that_a_plain_model_keeps(kind, seed):
    rng = random.Random(seed)
    listed = set()
    table = table_of(kind, 40, listed)
    model = Model(40)
    chunks = chunks_of(90)
    acquired = {}
    for step in range(800):
        chunk = rng.choice(chunks)
        action = rng.choices(("store", "use", "discard", "clear", "quota", "pin"), (85, 8, 3, 1, 1, 2))[0]
        if action == "store":
            used_at = step // 10 + rng.randrange(5)
            store(table, chunk, used_at)
            model.store(chunk, used_at)
        elif action == "use" and len(acquired) > 3:
            table.release(acquired.popitem()[1])
        elif action == "use" and chunk.key in model.chunks and chunk.key not in acquired:
            acquired[chunk.key] = table.published[chunk.key]
            table.acquire(acquired[chunk.key])
        elif action == "discard" and chunk.key in model.chunks and chunk.key not in acquired:
            table.discard(table.published[chunk.key])
            del model.chunks[chunk.key]
        elif action == "clear":
            table.discard_all(lambda other, tenant=chunk.tenant: other.tenant == tenant)
            model.chunks = {key: other for key, other in model.chunks.items() if other.tenant != chunk.tenant}
            assert set(table.published) == set(model.chunks)
            while acquired:
                table.release(acquired.popitem()[1])
        elif action == "quota":
            limits = {tenant: rng.randrange(3, 25) * PAGE for tenant in rng.sample(TENANTS, 2)}
            table.set_quotas(limits)
            model.limits = limits
            for tenant in limits:
                model.fit(tenant, 0, float("inf"))
        elif action == "pin":
            model.to_pin = [other.key for other in rng.sample(chunks, 12)]
            table.pin(model.to_pin)
        finish(table, *Chore)
        model.in_use = set(acquired)
        assert listed == set(model.chunks)
        if step % 20 == 0:
            found = {key: (slot.chunk, slot.used_at, slot.checksum) for key, slot in table.published.items()}
            assert found == {key: (held, model.used_at[key], held.depth) for key, held in model.chunks.items()}
            assert +table.ledger.held == +Counter({tenant: model.held(tenant) for tenant in TENANTS})
            assert table.pinned_bytes == PAGE * len(model.chunks.keys() & model.to_pin)
            assert (table.used_bytes, table.in_use) == (PAGE * len(model.chunks), len(acquired))
    assert table.evictions > 50


def test_both_tables_pass_the_same_extents_between_sizes():
    rng = random.Random(0)
    tables = [table_of(kind, 640, set()) for kind in (SlotTable, DriveTable)]
    chunks = chunks_of(600, sizes=(1, 1, 2, 3, 14))
    for step in range(1500):
        chunk = rng.choice(chunks)
        for table in tables:
            store(table, chunk, step // 5)
        if step % 100 == 0:
            pinned = [other.key for other in rng.sample(chunks, 10)]
            for table in tables:
                table.pin(pinned)
                finish(table, Chore.PIN)
    small, large = ({key: slot.offset for key, slot in table.published.items()} for table in tables)
    assert small == large
    assert tables[1].extents.changes > 150


@pytest.mark.parametrize("kind", [SlotTable, DriveTable])
def test_while_chores_are_under_way_no_cleared_chunk_is_found_and_no_slot_is_lost(kind):
    rng = random.Random(0)
    listed = set()
    table = table_of(kind, 256, listed)
    chunks = chunks_of(200, sizes=(1, 1, 2, 9))
    cleared = set()
    for step in range(1500):
        chunk = rng.choice(chunks)
        assert chunk.key not in cleared or chunk.key not in table.published
        store(table, chunk, step)
        cleared.discard(chunk.key)
        if step % 60 == 0:
            table.discard_all(lambda other, tenant=chunk.tenant: other.tenant == tenant)
            cleared |= {other.key for other in chunks if other.tenant == chunk.tenant}
            table.set_quotas({rng.choice(TENANTS): rng.randrange(20, 90) * PAGE})
            table.pin([other.key for other in rng.sample(chunks, 20)])
        if step % 5 == 0:
            table.work(rng.choice(list(Chore)))
    finish(table, *Chore)
    assert listed == set(table.published)
    taken = [slot.offset for slot in table.published.values()]
    free = [extent.offsets[position] for extent in table.extents for position in extent.free]
    assert sorted(taken + free) == [offset for extent in table.extents for offset in extent.offsets]
    assert all(first.end <= second.start for first, second in itertools.pairwise(table.extents))
    assert table.used_bytes == table.ledger.held.total() == sum(slot.chunk.size for slot in table.published.values())
    assert table.pinned_bytes == sum(slot.chunk.size for slot in table.published.values() if slot.pinned)


def test_the_index_finds_what_a_dict_finds_while_it_grows():
    rng = random.Random(0)
    keys = [b"", *keys_of("index", 600)]
    columns = Column("B", 32), Column("I")
    for column in columns:
        column.reserve(len(keys))
    columns[0].array[1 : len(keys)] = keys[1:]
    index = key_index.KeyIndex(*columns)
    held = set()
    for step in range(60):
        rows = set(rng.sample(range(1, len(keys)), 30))
        adding = step % 3 > 0
        rows = rows - held if adding else rows & held
        if step % 2:
            (index.add_many if adding else index.remove_many)(np.array(list(rows), np.uint32))
        else:
            for row in rows:
                (index.add if adding else index.remove)(row, keys[row])
        held ^= rows
        expected = [row if row in held else 0 for row in range(1, len(keys))]
        assert index.find_many(np.array(keys[1:], "V32")).tolist() == expected
    assert [index.find(key) for key in keys[1:]] == expected
