import os
from contextlib import closing
from pathlib import Path

import pytest

from kvgrid_cache.dram import pages
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.dram.pages import HUGE_PAGE_BYTES

SIZE = 3 * HUGE_PAGE_BYTES + 4096


def mapping_at(address):
    """The kernel's description of it, or an empty string."""
    return Path("/proc/self/smaps").read_text().partition(f"\n{address:x}-")[2].partition("VmFlags")[0]


@pytest.mark.parametrize("advice", [pages._MADV_COLLAPSE, 999], ids=["this kernel", "one that cannot collapse"])
def test_an_arena_has_all_its_pages_and_an_engine_sees_the_same_bytes(monkeypatch, advice):
    monkeypatch.setattr(pages, "_MADV_COLLAPSE", advice)
    content = os.urandom(SIZE)
    with closing(Arena.create(SIZE)) as shards, closing(Arena.attach(shards.ref, engine=1)) as engines:
        assert Path(shards.ref.path).stat().st_blocks * 512 >= SIZE
        assert shards.address % HUGE_PAGE_BYTES == engines.address % HUGE_PAGE_BYTES == 0
        shards.view(0, SIZE)[:] = content
        assert engines.view(0, SIZE) == content


def test_an_engine_cannot_be_fenced_off_until_its_last_view_is_gone():
    with closing(Arena.create(SIZE)) as shards:
        engines = Arena.attach(shards.ref, engine=1)
        view = engines.view(0, 4096)
        engines.close()
        assert not shards.fence(1)
        del view
        assert shards.fence(1)


def test_an_arena_is_mapped_in_huge_pages():
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    release = tuple(map(int, os.uname().release.split(".")[:2]))
    if release < (6, 1) or not setting.exists() or "[deny]" in setting.read_text():
        pytest.skip("this kernel makes no huge pages of shared memory")
    with closing(Arena.create(SIZE)) as arena:
        arena.view(0, SIZE)[:] = bytes(SIZE)
        assert int(mapping_at(arena.address).partition("ShmemPmdMapped:")[2].split()[0]) > 0
