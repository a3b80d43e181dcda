"""The supervisor's record of clears."""

import asyncio
import time
from contextlib import suppress

from kvgrid_cache.index.feed import Feed
from kvgrid_cache.types.epochs import Epochs

_COPY_INTERVAL_S = 5.0


class EpochLog:
    """Knows the last clear of each scope. It keeps them in memory, and copies them to the index whenever it can."""

    def __init__(self, memory: Feed) -> None:
        self._memory = memory
        self.index = memory
        """Redis, if the application has one. The supervisor sets it."""

    async def known(self) -> Epochs:
        """The clears that are in memory. It does not ask the index."""
        return await self._memory.merge_epochs({})

    async def merge(self, epochs: Epochs) -> Epochs:
        """Adds `epochs`, brings the memory and the index into agreement, and returns all clears."""
        known = await self._memory.merge_epochs(epochs)
        with suppress(ConnectionError):
            indexed = await self.index.merge_epochs(known)
            known = await self._memory.merge_epochs(indexed)
        return known

    async def keep_indexed(self) -> None:
        """Redis may have been down at a clear, or have lost it since to an eviction, a restart or a failover."""
        while True:
            await asyncio.sleep(_COPY_INTERVAL_S)
            with suppress(ConnectionError):
                await self.index.merge_epochs(await self.known())

    async def begin_clear(self, scopes: list[str]) -> Epochs:
        """An epoch is the time in microseconds, but above all earlier epochs even if the clock has gone back."""
        now_us = time.time_ns() // 1000
        earlier = await self.merge({})
        epoch = max(now_us, max(earlier.values(), default=0) + 1)
        return await self.merge(dict.fromkeys(scopes, epoch))
