"""Keeps one tenant's burst of requests from filling the event loop of a gateway or a replica."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from kvgrid_cache.policy.shares import Company

_IDLE_ROUND_S = 100e-6
_IDLE_ROUNDS = 3
"""The loop is idle once so many of its rounds in a row were that short."""
_MAX_TURN_S = 0.01
"""On a loop that is never idle, a tenant still begins 100 requests a second."""
_LONG_BODY_BYTES = 32 << 10
_LONG_BODIES_AT_ONCE = 2
"""vLLM's renderer has four threads."""


class Turns:
    """While several tenants are active, each begins its next request once the loop has dealt with its last.

    An event loop serves all its tasks in rounds, so every request that has begun delays each step of all others. One
    that waits here delays none. With one tenant, nothing waits. Use it from one event loop.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._company = Company(clock)
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        """It has the tenants that have just had a turn."""
        self._long_bodies = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_LONG_BODIES_AT_ONCE))
        self._turn_began_at = 0.0
        self._round_began_at = 0.0
        self._idle_rounds = 0

    async def wait(self, tenant: str) -> None:
        self._company.see(tenant)
        if tenant in self._waiting:
            turn = asyncio.get_running_loop().create_future()
            self._waiting[tenant].append(turn)
            await turn
        elif self._company.is_shared:
            if not self._waiting:
                self._turn_began_at = self._clock()
                self._watch_round()
            self._waiting[tenant] = deque()

    @asynccontextmanager
    async def rendering(self, tenant: str, body_bytes: int) -> AsyncIterator[None]:
        """Like `wait`, and it also leaves threads free for the other tenants' prompts."""
        if body_bytes < _LONG_BODY_BYTES or not self._company.is_shared:
            await self.wait(tenant)
            yield
            return
        async with self._long_bodies[tenant]:
            await self.wait(tenant)
            yield

    def _watch_round(self) -> None:
        self._round_began_at = self._clock()
        asyncio.get_running_loop().call_soon(self._end_round)

    def _end_round(self) -> None:
        now = self._clock()
        self._idle_rounds = self._idle_rounds + 1 if now - self._round_began_at < _IDLE_ROUND_S else 0
        turns = max(int(self._idle_rounds >= _IDLE_ROUNDS), int((now - self._turn_began_at) / _MAX_TURN_S))
        if turns:
            self._turn_began_at = now
            self._idle_rounds = 0
            for tenant in list(self._waiting):
                self._give_turns(tenant, turns)
        if self._waiting:
            self._watch_round()

    def _give_turns(self, tenant: str, turns: int) -> None:
        waiting = self._waiting[tenant]
        if not waiting:
            del self._waiting[tenant]
        while waiting and turns:
            turn = waiting.popleft()
            if not turn.done():  # its request may have been cancelled
                turn.set_result(None)
                turns -= 1
