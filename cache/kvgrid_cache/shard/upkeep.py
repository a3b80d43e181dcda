"""Does the slot tables' chores in steps, so that the event loop goes on serving in between."""

import asyncio
from collections.abc import Sequence

from kvgrid_cache.disk.drive import Pause
from kvgrid_cache.policy.allocator import Allocator, Chore

_POLL_S = 0.05


class Upkeep:
    """Finishes the clears, pins and changes of quota that a large table has only begun."""

    def __init__(self, tables: Sequence[Allocator], pause: Pause) -> None:
        self._tables = tables
        self._pause = pause
        self._turns = {chore: asyncio.Lock() for chore in Chore}
        """However many callers wait for a chore, it gets one step in each round of the event loop."""

    async def run(self) -> None:
        await asyncio.gather(*(self._watch(chore) for chore in Chore))

    async def finish(self, chore: Chore) -> None:
        async with self._turns[chore]:
            for table in self._tables:
                while table.work(chore):
                    await self._pause()

    async def _watch(self, chore: Chore) -> None:
        while True:
            await self.finish(chore)
            await asyncio.sleep(_POLL_S)
