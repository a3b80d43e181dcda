"""Finds out whether a changed `cache.dram` fits this machine, while the old arena is still there."""

import shutil

from kvgrid_cache.dram.arena import SHARED_MEMORY_DIR, require_shared_memory
from kvgrid_cache.shard.default_budgets import require_memory


def require_room_for_change(dram: int, dram_before: int | None, shards: int) -> None:
    """Raises `SetupError` unless each of this machine's `shards` could have `dram` bytes in place of what it has."""
    if dram_before is not None and dram <= dram_before:
        return
    held = shutil.disk_usage(SHARED_MEMORY_DIR).used  # the old arenas take no more than this
    if dram_before is not None:
        held = min(held, dram_before * shards)
    require_shared_memory(dram * shards, held)
    require_memory(dram * shards, held=held)
