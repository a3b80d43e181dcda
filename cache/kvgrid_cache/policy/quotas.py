"""What each tenant holds of one byte budget, and how much it may hold."""

from collections import Counter
from typing import NamedTuple


class Quota(NamedTuple):
    """How many bytes a tenant may hold on one node. None means no limit."""

    dram: int | None
    disk: int | None


class Ledger:
    """The bytes that each tenant holds in one slot table, and its limit there. Tenants are named by their tags."""

    def __init__(self) -> None:
        self.held: Counter[bytes] = Counter()
        self.limits: dict[bytes, int] = {}

    def allows(self, tenant: bytes, size: int) -> bool:
        return tenant not in self.limits or self.held[tenant] + size <= self.limits[tenant]
