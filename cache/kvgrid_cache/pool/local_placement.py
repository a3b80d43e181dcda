"""SHIM: tests/support.py passes `[disk_tier]` to Store instead, and this file goes."""

from kvgrid_cache.disk.tier import DiskTier


def LocalPlacement(dram: object, disk: DiskTier) -> list[DiskTier]:  # SHIM
    return [disk]
