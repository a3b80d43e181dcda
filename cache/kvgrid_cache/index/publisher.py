"""Tells the feed what one shard, replica or gateway holds. The owner keeps the truth, and can always say it again."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from kvgrid_cache.index.feed import HEARTBEAT_S, Feed, Info, Update
from kvgrid_cache.tasks import Signal
from kvgrid_cache.types.chunk import Tier

_BATCH_KEYS = 4096
_BATCH_GAP_S = 0.02
logger = logging.getLogger(__name__)


class FeedMark(NamedTuple):
    owner: str
    boot: int
    version: int


class Publisher:
    def __init__(
        self, feed: Feed, owner: str, info: Callable[[], Info], holdings: Callable[[], Mapping[Tier, Iterable[bytes]]]
    ) -> None:
        self._feed, self._owner, self._info, self._holdings = feed, owner, info, holdings
        self._boot = self._version = 0
        self._pending: dict[tuple[Tier, bytes], bool] = {}
        self._wanted = asyncio.Event()
        self._rounds_begun = self._rounds_done = 0
        self._round_done = Signal()
        self.error: str | None = None

    def note(self, tier: Tier, key: bytes, held: bool) -> None:
        if self._boot:  # otherwise everything is about to be published anyway
            self._pending[tier, key] = held
            self._wanted.set()

    def nudge(self) -> None:
        """Publishes the owner's info without waiting for the heartbeat."""
        self._wanted.set()

    async def sync(self) -> FeedMark | None:
        """Waits until all changes so far are in the feed; None if it cannot be reached."""
        target = self._rounds_begun + 1
        self._wanted.set()
        while self._rounds_done < target:
            await self._round_done.wait()
        return FeedMark(self._owner, self._boot, self._version) if self._boot else None

    async def run(self) -> None:
        while True:
            self._wanted.clear()
            self._rounds_begun += 1
            try:
                while not await self._publish():
                    self._boot = 0
                    await asyncio.sleep(_BATCH_GAP_S)
                self.error = None
            except ConnectionError as error:
                if self.error is None:
                    logger.warning("Cannot publish to the index, and will keep trying: %s", error)
                self.error, self._boot, self._pending = str(error), 0, {}
            self._rounds_done += 1
            self._round_done.fire()
            await asyncio.sleep(HEARTBEAT_S / 2 if self.error else _BATCH_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._wanted.wait()

    async def leave(self) -> None:
        """Withdraws the owner's entries at once. Call it after `run` has ended."""
        if self._boot:
            with suppress(ConnectionError):
                await self._feed.append(Update(self._owner, self._boot, self._version + 1, None))

    async def _publish(self) -> bool:
        if not self._boot:
            self._boot, self._version = 1 + secrets.randbits(62), 0
            self._pending = {(tier, key): True for tier, keys in self._holdings().items() for key in keys}
        changes, self._pending = iter(self._pending.items()), {}
        while True:
            batch = list(itertools.islice(changes, _BATCH_KEYS))
            sorted_keys: tuple[dict[Tier, list[bytes]], ...] = ({}, {})
            for (tier, key), held in batch:
                sorted_keys[held].setdefault(tier, []).append(key)
            removed, added = ({tier: b"".join(keys) for tier, keys in side.items()} for side in sorted_keys)
            self._version += 1
            if not await self._feed.append(
                Update(self._owner, self._boot, self._version, self._info(), added, removed, time.time())
            ):
                return False
            if len(batch) < _BATCH_KEYS:
                return True
