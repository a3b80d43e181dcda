"""Rebuilds a drive's slot table from its record headers. Payloads are verified later, when they are read."""

from concurrent.futures import ThreadPoolExecutor

from kvgrid_cache.disk.format import Manifest, Record, unpack_record
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.policy.extents import Extent
from kvgrid_cache.policy.slots import SlotTable
from kvgrid_cache.types.chunk import PAGE_BYTES, Tier, page_aligned
from kvgrid_cache.types.epochs import cleared_by


def recover(file: SlotFile, manifest: Manifest, table: SlotTable, threads: int) -> int:
    """Fills `table`, and returns the highest sequence number seen."""
    is_cleared = cleared_by(manifest.epochs, Tier.DISK)

    def scan(extent: Extent) -> dict[int, Record]:
        found = {}
        for offset in extent.offsets:
            try:
                record = unpack_record(file.read_header(offset), manifest.salt, offset)
            except OSError:
                continue
            # A header can be left over from when this place belonged to another slot size.
            fits = record is not None and PAGE_BYTES + page_aligned(record.chunk.size) == extent.slot_bytes
            if record is not None and fits and not is_cleared(record.chunk):
                found[offset] = record
        return found

    extents = [extent for row in manifest.extents if (extent := table.extents.restore(*row))]
    with ThreadPoolExecutor(threads) as pool:
        found = [
            (records[offset], slot)
            for extent, records in zip(extents, pool.map(scan, extents), strict=True)
            for offset, slot in table.restore(extent, set(records)).items()
        ]
    found.sort(key=lambda pair: pair[0].sequence, reverse=True)  # of two copies, the older may be why there are two
    for record, slot in found:
        slot.checksum = record.checksum
        table.publish(slot, record.chunk, record.used_at)
    for _, slot in found:
        table.release(slot)
    return found[0][0].sequence if found else 0


def promote_ancestors(tables: list[SlotTable]) -> None:
    """Hits are not written down, so a recovered chunk takes the last use of its newest descendant."""
    slots = [slot for table in tables for slot in table.published.values()]
    for slot in sorted(slots, key=lambda slot: slot.chunk.depth if slot.chunk else 0, reverse=True):
        assert slot.chunk is not None
        for table in tables:
            table.touch(slot.chunk.parent, slot.used_at)
