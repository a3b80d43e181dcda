"""Holds a replica to `max_ongoing_requests`. Serve cannot, because requests come over the relay."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine

from kvgrid.messages import Call, share_of
from kvgrid.relay.server import Answer

Handler = Callable[[Call, Answer], Coroutine[object, object, None]]
_Waiters = OrderedDict[asyncio.Future[None], None]
"""One tenant's requests, oldest first. Each future is resolved when its request has a slot."""


class RequestSlots:
    """Lets so many requests run at a time, whichever gateways sent them. The others wait.

    A free slot goes to the highest priority. Its tenants take turns, so that one's flood cannot starve the others.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._running = 0
        self._waiting: dict[int, OrderedDict[str, _Waiters]] = {}
        """By priority, the tenants in the order of their turns. No entry is empty."""

    def configure(self, limit: int | None) -> None:
        """Requests that are running beyond a new limit go on."""
        self._limit = limit
        self._give_out()

    def guard(self, handler: Handler) -> Handler:
        """A handler that runs `handler` once the request has a slot, unless its client goes first."""

        async def guarded(call: Call, answer: Answer) -> None:
            if self._has_room():
                self._running += 1
            elif not await self._wait(call, answer):
                return
            try:
                await handler(call, answer)
            finally:
                self._release()

        return guarded

    def _has_room(self) -> bool:
        return self._limit is None or self._running < self._limit

    def _release(self) -> None:
        self._running -= 1
        self._give_out()

    async def _wait(self, call: Call, answer: Answer) -> bool:
        """Whether the request has a slot, which it must then release."""
        tenant, priority, _ = share_of(call)
        slot = asyncio.get_running_loop().create_future()
        tenants = self._waiting.setdefault(priority, OrderedDict())
        tenants.setdefault(tenant, OrderedDict())[slot] = None
        client_gone = asyncio.ensure_future(answer.ended.wait())
        runs = False
        try:
            await asyncio.wait([slot, client_gone], return_when=asyncio.FIRST_COMPLETED)
            runs = not answer.ended.is_set()
        finally:
            client_gone.cancel()
            if not slot.done():
                self._remove(priority, tenant, slot)
            elif not runs:
                self._release()
        return runs

    def _give_out(self) -> None:
        while self._waiting and self._has_room():
            priority = max(self._waiting)
            tenants = self._waiting[priority]
            tenant = next(iter(tenants))
            tenants.move_to_end(tenant)
            slot = next(iter(tenants[tenant]))
            self._remove(priority, tenant, slot)
            self._running += 1
            slot.set_result(None)

    def _remove(self, priority: int, tenant: str, slot: asyncio.Future[None]) -> None:
        tenants = self._waiting[priority]
        del tenants[tenant][slot]
        if not tenants[tenant]:
            del tenants[tenant]
        if not tenants:
            del self._waiting[priority]
