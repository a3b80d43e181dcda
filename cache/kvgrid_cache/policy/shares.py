"""What tenants have lately used of something that they share. Whoever has used least goes first."""

import time
from collections.abc import Callable, Hashable
from math import inf

ACTIVE_S = 60.0
"""A tenant counts as active for so long after its last request."""
_HALF_LIFE_S = 5.0


class Company:
    """Says whether more than one tenant is active."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last_tenant: Hashable = None
        self._last_seen_at = -inf
        self._shared_until = -inf

    @property
    def is_shared(self) -> bool:
        return self._clock() < self._shared_until

    def see(self, tenant: Hashable) -> None:
        if tenant != self._last_tenant:
            self._shared_until = self._last_seen_at + ACTIVE_S
            self._last_tenant = tenant
        self._last_seen_at = self._clock()


class RecentUse:
    """Each tenant's use, of which half is forgotten every 5 s. So a tenant can neither save up nor stay behind."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._use: dict[Hashable, tuple[float, float]] = {}
        """The amount, and when it was last brought up to date."""

    def of(self, tenant: Hashable) -> float:
        if tenant not in self._use:
            return 0.0
        amount, updated_at = self._use[tenant]
        return float(amount * 0.5 ** ((self._clock() - updated_at) / _HALF_LIFE_S))

    def add(self, tenant: Hashable, amount: float) -> None:
        self._use[tenant] = (self.of(tenant) + amount, self._clock())

    def forget(self, tenant: Hashable) -> None:
        self._use.pop(tenant, None)
