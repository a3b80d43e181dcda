"""What each tenant holds of one byte budget, and which of its chunks goes first when that is too much."""

from collections import Counter
from typing import NamedTuple

from kvgrid_cache.policy.eviction import EvictionQueue


class Quota(NamedTuple):
    """How many bytes a tenant may hold on one node. None means no limit."""

    dram: int | None
    disk: int | None


class Ledger:
    """The bytes that each tenant holds in one slot table, and its limit there. Tenants are named by their tags."""

    def __init__(self) -> None:
        self.held: Counter[bytes] = Counter()
        self.limits: dict[bytes, int] = {}
        self.evictable: dict[bytes, EvictionQueue] = {}
        """Only for the tenants that have a limit."""

    def set_limits(self, limits: dict[bytes, int]) -> None:
        self.limits = limits
        self.evictable = {tenant: EvictionQueue() for tenant in limits}

    def allows(self, tenant: bytes, size: int) -> bool:
        return tenant not in self.limits or self.held[tenant] + size <= self.limits[tenant]
