import random

import numpy as np
import pytest

from kvgrid_cache.index.holder_table import HolderTable


class Checked:
    """A table of 16 rows, beside the plain sets that it must agree with."""

    def __init__(self, seed, keys):
        self.rng = random.Random(seed)
        self.table = HolderTable(row_bits=4, small_table_pairs=20)
        self.keys = [self.rng.getrandbits(64) for _ in range(keys)]
        self.keys[-2:] = [self.keys[0] ^ 1, self.keys[0] ^ 1 << 16]  # each shares a row and half a cell with another
        self.held = {self.table.new_holder(): set() for _ in range(12)}

    def change(self, count, share_added):
        holders = list(self.held)
        popular = self.keys[:3]
        changes = [
            (self.rng.choice(self.rng.choice([popular, self.keys, self.keys])), self.rng.choice(holders))
            for _ in range(count)
        ]
        held = [self.rng.random() < share_added for _ in changes]
        for (key, holder), is_held in zip(changes, held, strict=True):
            (self.held[holder].add if is_held else self.held[holder].discard)(key)
        keys, holders = zip(*changes, strict=True)
        self.table.change(np.array(keys, np.uint64), np.array(holders, np.uint16), np.array(held))

    def replace_a_holder(self):
        holder = self.rng.choice(list(self.held))
        del self.held[holder]
        self.table.retire(holder)
        self.held[self.table.new_holder()] = set()

    def check(self):
        masks = [sum(1 << holder for holder, keys in self.held.items() if key in keys) for key in self.keys]
        assert [self.table.mask_of(key) for key in self.keys] == masks
        columns = self.table.bits_of_all(np.array(self.keys, np.uint64), len(masks) + 1).T
        assert [int.from_bytes(column.tobytes(), "little") for column in columns] == [*masks, 0]


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr("kvgrid_cache.index.rows._CELLS_PER_STEP", 64)
    monkeypatch.setattr("kvgrid_cache.index.holder_table._OVERFLOW_KEYS_PER_STEP", 16)
    monkeypatch.setattr("kvgrid_cache.index.holder_table._MIN_RETIRED_HOLDERS", 4)


def test_the_table_is_right_between_any_two_steps_of_growing_and_tidying(short_steps):
    checked = Checked(0, keys=100)
    for step in range(150):
        checked.change(25, share_added=1 if step % 3 == 0 else 0.7)
        if step > 40 and step % 2:
            checked.replace_a_holder()
        checked.table.upkeep()
        checked.check()
    assert checked.table._rows.width > 16
    assert max(checked.held) < 50  # 67 holders were made, so numbers were used again


def test_a_holder_leaves_with_no_upkeep_and_its_successor_takes_its_room():
    table, rng = HolderTable(row_bits=6, small_table_pairs=100), np.random.default_rng(0)
    widths = []
    for _ in range(5):
        holder, keys = table.new_holder(), rng.integers(0, 1 << 64, 5000, np.uint64)
        for part in np.split(keys, 10):
            table.change(part, np.full(500, holder, np.uint16), np.ones(500, np.bool_))
            while table.upkeep():
                pass
        assert table.bits_of_all(keys, 5000).all()
        assert (table.distinct_keys(), len(table._overflow.masks) < 100) == (5000, True)
        widths.append(table._rows.width)
        table.retire(holder)
        assert not table.upkeep()
        assert (table.bits_of_all(keys, 5000).any(), table.distinct_keys()) == (False, 0)
    assert len(set(widths)) == 1


def test_a_key_counts_once_however_many_hold_it():
    checked = Checked(0, keys=200)
    checked.change(600, share_added=1)
    while checked.table.upkeep():
        pass
    assert checked.table.distinct_keys() == len(set().union(*checked.held.values()))
