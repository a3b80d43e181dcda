"""Rebuilds a drive's slot table from its record headers. Payloads are verified later, when they are read."""

from concurrent.futures import ThreadPoolExecutor

from kvgrid_cache.disk.format import Manifest, Record, slot_bytes_for, unpack_record
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.policy.extents import Extent
from kvgrid_cache.policy.slots import Slot, SlotTable
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.epochs import cleared_by


def recover(file: SlotFile, manifest: Manifest, table: SlotTable, threads: int) -> int:
    """Fills `table`, and returns the highest sequence number seen."""
    is_cleared = cleared_by(manifest.epochs, Tier.DISK)

    def records_by_offset(extent: Extent) -> dict[int, Record]:
        records = {}
        for offset in extent.offsets:
            try:
                record = unpack_record(file.read_header(offset), manifest.salt, offset)
            except OSError:
                continue
            if record is None or is_cleared(record.chunk):
                continue
            # A header can be left over from when this place belonged to another slot size.
            if slot_bytes_for(record.chunk) == extent.slot_bytes:
                records[offset] = record
        return records

    extents = []
    for start, slot_bytes, count in manifest.extents:
        if extent := table.extents.restore(start, slot_bytes, count):
            extents.append(extent)

    found: list[tuple[Record, Slot]] = []
    with ThreadPoolExecutor(threads) as pool:
        for extent, records in zip(extents, pool.map(records_by_offset, extents), strict=True):
            for offset, slot in table.restore(extent, set(records)).items():
                found.append((records[offset], slot))

    # Prefer the newest copy: a chunk is rewritten when its older copy was corrupt.
    found.sort(key=lambda pair: pair[0].sequence, reverse=True)
    for record, slot in found:
        slot.checksum = record.checksum
        table.publish(slot, record.chunk, record.used_at)
    for _, slot in found:
        table.release(slot)
    return max((record.sequence for record, _ in found), default=0)


def promote_ancestors(tables: list[SlotTable]) -> None:
    """Hits are not written to disk, so a recovered chunk takes the last use of its newest descendant."""
    slots = [slot for table in tables for slot in table.published.values()]
    slots.sort(key=lambda slot: slot.chunk.depth if slot.chunk else 0, reverse=True)
    for slot in slots:
        assert slot.chunk is not None
        for table in tables:
            table.touch(slot.chunk.parent, slot.used_at)
