import shutil
from types import SimpleNamespace

import pytest

from kvgrid.cluster.dram_check import require_room_for_change
from kvgrid_cache.shard import default_budgets
from kvgrid_cache.shard.default_budgets import Memory
from kvgrid_cache.types.errors import SetupError

GIB = 1 << 30


@pytest.mark.parametrize("before", [30 * GIB, None])
def test_a_new_budget_may_take_the_old_arena_and_what_is_free(monkeypatch, before):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(used=30 * GIB, free=50 * GIB))
    monkeypatch.setattr(default_budgets, "usable_memory", lambda: Memory(100 * GIB, 25 * GIB))
    require_room_for_change(50 * GIB, before, shards=1)
    with pytest.raises(SetupError, match=r"only 50.00 GiB of memory"):
        require_room_for_change(51 * GIB, before, shards=1)
    with pytest.raises(SetupError, match=r"/dev/shm has 80.00 GiB"):
        require_room_for_change(41 * GIB, before, shards=2)
