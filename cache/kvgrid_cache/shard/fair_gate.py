"""A semaphore whose next holder is the tenant that has lately used least."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvgrid_cache.policy.shares import RecentUse


class FairGate:
    """Admits `limit` holders at a time. One tenant's enter in their order of arrival."""

    def __init__(self, limit: int, use: RecentUse) -> None:
        self._free = limit
        self._use = use
        self._waiting: dict[bytes | None, deque[asyncio.Future[None]]] = {}
        self.waiting_bytes: Counter[bytes | None] = Counter()
        """By tenant."""

    @asynccontextmanager
    async def hold(self, tenant: bytes | None, size: int = 0) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            await self._wait(tenant, size)
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, tenant: bytes | None, size: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        self.waiting_bytes[tenant] += size
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # its turn had just come
                self._pass_on()
            raise
        finally:
            self.waiting_bytes[tenant] -= size
            if not self.waiting_bytes[tenant]:
                del self.waiting_bytes[tenant]

    def _pass_on(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self._use.of)
            turn = self._waiting[tenant].popleft()
            if not self._waiting[tenant]:
                del self._waiting[tenant]
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._free += 1
