import shutil
from types import SimpleNamespace

import psutil
import pytest

from kvgrid_cache.disk.format import SLOT_FILE
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.shard import default_budgets
from kvgrid_cache.shard.default_budgets import default_disk, default_dram, require_memory, usable_memory
from kvgrid_cache.shard.node import Shard, ShardConfig, SizingHints
from kvgrid_cache.types.errors import SetupError
from tests.support import MIB, get, keys_of, put

GIB = 1 << 30


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sizes are in GiB. `cgroups` maps a file below /sys/fs/cgroup to its content."""

    def pretend(memory=128, available=None, shm=None, shm_free=None, drive_free=1000, own="", cgroups=None):
        shm = shm or memory / 2
        usage = {"/dev/shm": SimpleNamespace(total=int(shm * GIB), free=int((shm_free or shm) * GIB))}
        drive = SimpleNamespace(free=int(drive_free * GIB))
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage.get(path, drive))
        virtual = SimpleNamespace(total=memory * GIB, available=(available or memory) * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: virtual)
        monkeypatch.setattr(default_budgets, "OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(default_budgets, "CGROUP_ROOT", tmp_path / "cgroup")
        (tmp_path / "own").write_text(own)
        for name, content in (cgroups or {}).items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{content}\n")

    return pretend


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"memory": 128}, 56),
        ({"memory": 2048}, 896),
        ({"memory": 16}, 2),
        ({"memory": 4}, 1),
        ({"memory": 128, "shm": 16}, 14),
        ({"memory": 128, "shm_free": 10}, 8),
        ({"memory": 128, "available": 40}, 30),
        ({"memory": 128, "shm": 1 / 16}, 0.25),
        ({"memory": 2048, "own": "0::/\n", "cgroups": {"memory.max": 72 * GIB}}, 28),
        ({"memory": 2048, "own": "0::/\n", "cgroups": {"memory.max": "max", "memory.high": 72 * GIB}}, 28),
        ({"memory": 160, "available": 12}, 4),
    ],
)
def test_dram_is_sized_from_what_the_machine_can_spare(machine, sizes, expected):
    machine(**sizes)
    assert default_dram() == expected * GIB


@pytest.mark.parametrize(
    ("own", "cgroups"),
    [
        (
            "0::/jobs/one\n",
            {
                "jobs/one/memory.max": "max",
                "jobs/memory.max": 32 * GIB,
                "jobs/memory.current": 10 * GIB,
                "jobs/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {3 * GIB}",
            },
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/docker/not-mounted-here\n0::/\n",
            {
                "memory/other/memory.limit_in_bytes": GIB,
                "memory/memory.limit_in_bytes": 32 * GIB,
                "memory/memory.usage_in_bytes": 10 * GIB,
                "memory/memory.stat": f"total_active_file {GIB}\ntotal_inactive_file {3 * GIB}",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_limit_on_any_cgroup_above_counts_and_its_page_cache_is_free(machine, own, cgroups):
    machine(own=own, cgroups=cgroups)
    assert usable_memory() == (32 * GIB, 26 * GIB)


def test_a_restarted_shard_keeps_its_size_while_engines_still_hold_the_old_arena(machine):
    machine(shm_free=8)
    assert default_dram(last_arena_bytes=56 * GIB) == 56 * GIB


def test_shards_on_one_machine_and_directories_on_one_drive_share_it(machine, tmp_path):
    machine()
    assert default_dram(shards_on_machine=2) == 28 * GIB
    assert default_disk([tmp_path / "a"]) == default_disk([tmp_path / "a", tmp_path / "b"]) == 500 * GIB
    assert default_disk([tmp_path / "a"], shards_on_machine=2) == 250 * GIB


@pytest.mark.parametrize("scarce", [{"available": 40}, {"shm_free": 10}])
def test_shards_that_start_together_share_what_is_free(machine, scarce):
    machine(**scarce)
    assert 2 * default_dram(shards_on_machine=2) == default_dram()


def test_the_disk_budget_does_not_fall_as_the_cache_fills_the_drive(machine, tmp_path):
    machine(drive_free=12 / 1024)
    (tmp_path / SLOT_FILE).write_bytes(b"x" * 4 * MIB)
    assert default_disk([tmp_path]) == 8 * MIB


async def test_a_directory_loses_no_chunk_to_the_default_and_does_not_grow_on_a_full_drive(machine, stores, tmp_path):
    directories, keys = [tmp_path / "a", tmp_path / "b"], keys_of("prompt", 400)
    store = await stores("ab", dram=16 * MIB, disk=12 * MIB)
    await put(store, keys)
    await store.flush()
    machine(drive_free=0)
    budget = default_disk(directories)
    store = await stores("ab", dram=16 * MIB, disk=budget)
    assert len((await get(store, keys)).positions) == 400
    await put(store, keys_of("more", 400))
    await store.flush()
    assert default_disk(directories) == budget < 12 * MIB


@pytest.mark.parametrize(("given", "expected"), [((None, None), (256, 512)), ((MIB, 0), (1, 0))])
async def test_a_shard_sizes_only_the_tiers_that_its_config_leaves_open(machine, tmp_path, given, expected):
    machine(memory=2, drive_free=2)
    config = ShardConfig("app", "node", (str(tmp_path / "cache"),), *given, 1)
    shard = Shard(config, EmbeddedFeed(), lambda _: None, SizingHints(shards_on_machine=2))
    status = shard.status()
    await shard.close()
    assert tuple(round(status[tier]["capacity_bytes"] / MIB) for tier in ("dram", "disk")) == expected


def test_a_shard_reserves_no_arena_that_its_cgroup_would_kill_it_for(machine, tmp_path):
    machine(own="0::/pod/ray\n", cgroups={"pod/memory.max": 8 * GIB})
    config = ShardConfig("app", "node", (str(tmp_path / "cache"),), 8 * GIB, 0, 1)
    with pytest.raises(SetupError, match=r"needs 8.00 GiB, but only 7.60 GiB .* allows 8.00 GiB"):
        Shard(config, EmbeddedFeed(), lambda _: None)


def test_an_arena_leaves_room_for_processes_and_may_take_that_of_the_last(machine):
    machine(memory=100, available=25)
    require_memory(20 * GIB)
    require_memory(50 * GIB, held=30 * GIB)
    with pytest.raises(SetupError, match=r"only 16.00 GiB of memory is free beside 4.00 GiB for Ray"):
        require_memory(20 * GIB, for_processes=4 * GIB)
