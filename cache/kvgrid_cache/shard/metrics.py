"""A shard's status as Ray metrics."""

from typing import Any

from ray.util.metrics import Counter, Gauge

from kvgrid_cache.shard.counters import add
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.status import CacheStatus, SharedStatus, TierStatus, TransferTotals

_NODE_ID_CHARACTERS = 12


class _RunningTotal:
    """Feeds a Ray counter, which takes increments, from totals."""

    def __init__(self, counter: Any) -> None:
        self._counter = counter
        self._last_totals: dict[tuple[str, ...], float] = {}

    def set(self, total: float, tags: dict[str, str]) -> None:
        series = tuple(tags.values())
        last_total = self._last_totals.get(series)
        if last_total is None:
            add(self._counter, total, tags)
        elif total > last_total:
            add(self._counter, total - last_total, tags)
        self._last_totals[series] = total


class ShardMetrics:
    """Exports samples of a shard's status, so that no chunk's path pays for metrics."""

    def __init__(self, app: str, node: str, shard: str) -> None:
        self._tags = {"application": app, "node": node[:_NODE_ID_CHARACTERS], "shard": shard}

        def gauge(name: str, description: str, *tags: str) -> Any:
            return Gauge(f"kvgrid_{name}", description, tag_keys=(*self._tags, *tags))

        def counter(name: str, description: str, *tags: str) -> _RunningTotal:
            return _RunningTotal(Counter(f"kvgrid_{name}", description, tag_keys=(*self._tags, *tags)))

        self._problems = gauge("shard_problems", "Entries under the shard's problems in /cache/status.")
        self._quarantined = gauge("quarantined_slots", "Arena slots under a lease older than five minutes.")
        self._capacity = gauge("tier_capacity_bytes", "A tier's budget on one node.", "tier")
        self._used = gauge("tier_used_bytes", "Bytes of chunks in a tier on one node.", "tier")
        self._pinned = gauge("tier_pinned_bytes", "Bytes of pinned prefixes in a tier.", "tier")
        self._evictions = counter("evictions", "Chunks evicted to make room.", "tier")
        self._io_bytes = counter("io_bytes", "Bytes read from or written to drives, or fetched from peers.", "op")
        self._io_chunks = counter("io_chunks", "Chunks read, written or fetched.", "op")
        self._io_seconds = counter("io_seconds", "The time that those chunks took, queueing included.", "op")
        self._dropped = counter("dropped_writes", "Chunks that reached no disk.")
        self._corrupt = counter("corrupt_chunks", "Chunks that failed their checksum.")
        # Every shard reports the whole shared tier's sizes, so they must not be summed as those of its own tiers are.
        self._shared_capacity = gauge("shared_capacity_bytes", "The shared tier's cap, for all its clusters together.")
        self._shared_used = gauge("shared_used_bytes", "Bytes of chunks in the shared tier, at most.")
        self._shared_available = gauge("shared_available", "1 while the shard looks chunks up in the shared tier.")
        self._shared_dropped = counter("shared_dropped_writes", "New chunks that did not reach the shared tier.")

    def record(self, status: CacheStatus) -> None:
        self._problems.set(len(status["problems"]), self._tags)
        self._quarantined.set(status["quarantined_slots"], self._tags)
        self._record_tier(Tier.DRAM, status["dram"])
        self._record_tier(Tier.DISK, status["disk"])
        self._record_io("disk_read", status["io"]["disk_read"])
        self._record_io("disk_write", status["io"]["disk_write"])
        self._record_io("remote_read", status["io"]["remote_read"])
        self._dropped.set(status["writes"]["dropped"], self._tags)
        corrupt_from_peers = sum(peer["corrupt_chunks"] for peer in status["peers"])
        corrupt = status["disk"]["corrupt_chunks"] + corrupt_from_peers
        if "shared" in status:
            self._record_shared(status["shared"])
            corrupt += status["shared"]["corrupt_chunks"]
        self._corrupt.set(corrupt, self._tags)

    def _record_shared(self, status: SharedStatus) -> None:
        self._shared_capacity.set(status["capacity_bytes"], self._tags)
        self._shared_used.set(status["used_bytes"], self._tags)
        self._shared_available.set(int(status["available"]), self._tags)
        self._shared_dropped.set(status["writes"]["dropped"], self._tags)
        self._evictions.set(status["evictions"], self._tags | {"tier": "shared"})
        self._record_io("shared_read", status["read"])
        self._record_io("shared_write", status["write"])

    def _record_tier(self, tier: Tier, status: TierStatus) -> None:
        tags = self._tags | {"tier": tier.value}
        self._capacity.set(status["capacity_bytes"], tags)
        self._used.set(status["used_bytes"], tags)
        self._pinned.set(status["kept_bytes"], tags)
        self._evictions.set(status["evictions"], tags)

    def _record_io(self, operation: str, totals: TransferTotals) -> None:
        tags = self._tags | {"op": operation}
        self._io_chunks.set(totals["transfers"], tags)
        self._io_bytes.set(totals["bytes"], tags)
        self._io_seconds.set(totals["seconds"], tags)
