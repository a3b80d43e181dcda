"""Holds a node's reads to the speed of simulated drives, for the paced engine."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kvgrid_cache.policy.timeline import Timeline

T = TypeVar("T")
_QUEUE_DEPTH = 16
"""Reads beyond it wait outside the drive, where cancelling one costs the drive no time."""


class SimulatedSpeed:
    """Delays each read until a drive of the given speed, reading one after another, would have finished it."""

    def __init__(self, bytes_per_s: int) -> None:
        self._bytes_per_s = bytes_per_s
        self._drive = Timeline()
        self._queue = asyncio.Semaphore(_QUEUE_DEPTH)

    async def read(self, size: int, real_read: Callable[[], Awaitable[T]]) -> T:
        """Returns once the real read and the simulated one have both ended."""
        async with self._queue:
            ends_at = self._drive.reserve(size / self._bytes_per_s)
            result = await real_read()
            await asyncio.sleep(ends_at - time.monotonic())
            return result
