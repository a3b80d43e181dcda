"""`Records` in one process's memory. records.lua does the same in Redis, and one set of tests holds both."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field

from kvgrid.responses.records import MAX_DROPS, RECORD_OVERHEAD_BYTES, Outcome, Record, Terms


@dataclass(slots=True)
class _Turn:
    """The part of a record that later responses need."""

    content: bytes
    parent: str
    ref_count: int = 1
    """One for its own response, and one for each turn that follows it."""


@dataclass(slots=True)
class _TenantRecords:
    """All that one tenant has stored."""

    turns: dict[str, _Turn] = field(default_factory=dict)
    responses: OrderedDict[str, bytes] = field(default_factory=OrderedDict)
    """Oldest first."""
    size: int = 0


class MemoryRecords:
    """The records of an application with no Redis. `Records` describes its methods."""

    def __init__(self) -> None:
        self._tenants: dict[str, _TenantRecords] = {}
        self._created_ms: OrderedDict[tuple[str, str], int] = OrderedDict()
        """By tenant and name, oldest first."""
        self._purged_ms: dict[str, int] = {}
        self._size = 0
        self._by_size: list[tuple[int, str]] = []
        """A heap of each tenant's negated size. It also has outdated entries."""

    async def put(self, terms: Terms, tenant: str, record: Record, began_ms: int) -> Outcome:
        size = len(record.turn) + len(record.response) + RECORD_OVERHEAD_BYTES
        if began_ms < self._purged_ms.get(tenant, 0):
            return "purged"
        if size > terms.budget_bytes:
            return "no_room"
        records = self._tenants.setdefault(tenant, _TenantRecords())
        if record.name in records.turns:
            return "stored"
        if record.parent:
            if record.parent not in records.turns:
                return "no_parent"
            records.turns[record.parent].ref_count += 1
        records.turns[record.name] = _Turn(record.turn, record.parent)
        records.responses[record.name] = record.response
        self._created_ms[tenant, record.name] = terms.now_ms
        self._resize(tenant, size)

        await self.trim(terms)
        if self._size > terms.budget_bytes and record.name in records.responses:
            self._drop(tenant, record.name)
        return "stored" if record.name in records.responses else "no_room"

    async def response(self, terms: Terms, tenant: str, name: str) -> bytes | None:
        return self._tenants[tenant].responses[name] if self._is_live(terms, tenant, name) else None

    async def turns(self, terms: Terms, tenant: str, name: str) -> list[bytes]:
        if not self._is_live(terms, tenant, name):
            return []
        contents = []
        while name:
            turn = self._tenants[tenant].turns[name]
            contents.append(turn.content)
            name = turn.parent
        return contents

    async def delete(self, terms: Terms, tenant: str, name: str) -> bool:
        is_live = self._is_live(terms, tenant, name)
        if is_live:
            self._drop(tenant, name)
        return is_live

    async def purge(self, terms: Terms, tenant: str) -> None:
        self._purged_ms[tenant] = terms.now_ms
        records = self._tenants.pop(tenant, _TenantRecords())
        self._size -= records.size
        for name in records.responses:
            del self._created_ms[tenant, name]

    async def trim(self, terms: Terms) -> bool:
        for _ in range(MAX_DROPS):
            oldest = next(iter(self._created_ms), None)
            if oldest is not None and not self._is_live(terms, *oldest):
                self._drop(*oldest)
            elif self._size > terms.budget_bytes:
                tenant = self._largest_tenant()
                self._drop(tenant, next(iter(self._tenants[tenant].responses)))
            else:
                return False
        return True

    def _is_live(self, terms: Terms, tenant: str, name: str) -> bool:
        created_ms = self._created_ms.get((tenant, name))
        return created_ms is not None and created_ms + terms.lifetime_ms > terms.now_ms

    def _drop(self, tenant: str, name: str) -> None:
        records = self._tenants[tenant]
        del self._created_ms[tenant, name]
        freed = len(records.responses.pop(name))
        while name:
            turn = records.turns[name]
            turn.ref_count -= 1
            if turn.ref_count:
                break
            del records.turns[name]
            freed += len(turn.content) + RECORD_OVERHEAD_BYTES
            name = turn.parent
        self._resize(tenant, -freed)

    def _resize(self, tenant: str, change: int) -> None:
        self._size += change
        self._tenants[tenant].size += change
        heapq.heappush(self._by_size, (-self._tenants[tenant].size, tenant))
        if len(self._by_size) > 2 * len(self._tenants):
            self._by_size = [(-records.size, name) for name, records in self._tenants.items()]
            heapq.heapify(self._by_size)

    def _largest_tenant(self) -> str:
        while True:
            negated_size, tenant = self._by_size[0]
            if tenant in self._tenants and self._tenants[tenant].size == -negated_size:
                return tenant
            heapq.heappop(self._by_size)
