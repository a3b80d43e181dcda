"""A shard's status as Ray metrics. It is sampled, so that no chunk's path pays for them."""

from typing import Any

from ray.util.metrics import Counter, Gauge

from kvgrid_cache.shard.counters import add


class ShardMetrics:
    def __init__(self, app: str, node: str, shard: str) -> None:
        self._tags = {"application": app, "node": node[:12], "shard": shard}
        self._counted: dict[tuple[str, ...], float] = {}

        def make(kind: Any, name: str, description: str, *tags: str) -> Any:
            return kind(f"kvgrid_{name}", description, tag_keys=(*self._tags, *tags))

        self._problems = make(Gauge, "shard_problems", "Entries under the shard's problems in /cache/status.")
        self._quarantined = make(Gauge, "quarantined_slots", "Arena slots under a lease older than five minutes.")
        self._gauges = {
            "capacity_bytes": make(Gauge, "tier_capacity_bytes", "A tier's budget on one node.", "tier"),
            "used_bytes": make(Gauge, "tier_used_bytes", "Bytes of chunks in a tier on one node.", "tier"),
            "kept_bytes": make(Gauge, "tier_pinned_bytes", "Bytes of pinned prefixes in a tier.", "tier"),
        }
        self._counters = {
            "evictions": make(Counter, "evictions", "Chunks evicted to make room.", "tier"),
            "bytes": make(Counter, "io_bytes", "Bytes read from or written to drives, or fetched from peers.", "op"),
            "transfers": make(Counter, "io_chunks", "Chunks read, written or fetched.", "op"),
            "seconds": make(Counter, "io_seconds", "The time that those chunks took, queueing included.", "op"),
            "dropped": make(Counter, "dropped_writes", "Chunks that reached no disk."),
            "corrupt": make(Counter, "corrupt_chunks", "Chunks that failed their checksum."),
        }

    def record(self, status: dict[str, Any]) -> None:
        self._problems.set(len(status["problems"]), self._tags)
        self._quarantined.set(status["quarantined_slots"], self._tags)
        for tier in ("dram", "disk"):
            for member, gauge in self._gauges.items():
                gauge.set(status[tier][member], self._tags | {"tier": tier})
            self._count("evictions", status[tier]["evictions"], tier=tier)
        for op, totals in status["io"].items():
            for member, total in totals.items():
                self._count(member, total, op=op)
        self._count("dropped", status["writes"]["dropped"])
        self._count("corrupt", status["disk"]["corrupt_chunks"] + sum(p["corrupt_chunks"] for p in status["peers"]))

    def _count(self, name: str, total: float, **tags: str) -> None:
        series = (name, *tags.values())
        if series not in self._counted or total > self._counted[series]:
            add(self._counters[name], total - self._counted.get(series, 0), self._tags | tags)
        self._counted[series] = total
