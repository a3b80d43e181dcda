"""Describes a node's tiers for the shard's status."""

from collections import Counter
from collections.abc import Sequence

from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.policy.allocator import Allocator
from kvgrid_cache.types.status import DiskStatus, TierStatus


def tier_status(tables: Sequence[Allocator]) -> TierStatus:
    bytes_by_tenant: Counter[bytes] = Counter()
    for table in tables:
        bytes_by_tenant += table.ledger.held
    return {
        "capacity_bytes": sum(table.capacity for table in tables),
        "used_bytes": sum(table.used_bytes for table in tables),
        "chunks": sum(len(table.published) for table in tables),
        "kept_bytes": sum(table.pinned_bytes for table in tables),
        "by_tenant": {tag.hex(): held for tag, held in bytes_by_tenant.items()},
        "evictions": sum(table.evictions for table in tables),
    }


def disk_status(disk: DiskTier) -> DiskStatus:
    last_corrupt_at = max((drive.corrupt_at for drive in disk.drives), default=0.0)
    return {
        **tier_status([drive.table for drive in disk.drives]),
        "unread_slots": disk.unread_slots,
        "direct_io": all(drive.file.direct for drive in disk.drives),
        "corrupt_chunks": sum(drive.corrupt for drive in disk.drives),
        "last_corrupt_at": last_corrupt_at or None,
        "writes_over_budget": disk.write_budget.refused,
        "read_bytes_per_s": disk.meter.rate,
    }
