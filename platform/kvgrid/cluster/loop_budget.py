"""Keeps a burst of requests from holding up an event loop's health checks and streams."""

import asyncio
import math
import time
from collections.abc import Callable

_ROUND_BUDGET_S = 0.05


class LoopBudget:
    """Lets requests begin only in the first 50 ms of each round of the event loop.

    A loop runs all its ready tasks before it looks at its sockets again. If 400 requests are parsed in one round, each
    step of a health check waits for all of them, and Serve kills a process that is merely busy.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._round_began_at: float | None = None

    async def wait(self, timeout_s: float = math.inf) -> bool:
        """Call it just before a request's blocking work. Returns False if no round had time within `timeout_s`."""
        deadline = self._clock() + timeout_s
        while self._round_began_at is not None:
            now = self._clock()
            if now - self._round_began_at < _ROUND_BUDGET_S:
                return True
            if now > deadline:
                return False
            await asyncio.sleep(0)
        self._round_began_at = self._clock()
        asyncio.get_running_loop().call_soon(self._end_round)
        return True

    def _end_round(self) -> None:
        self._round_began_at = None
