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
from kvgrid_cache.types.protocol import ID_BITS

_MAX_BATCH_KEYS = 4096
_BATCH_GAP_S = 0.02
_RETRY_S = HEARTBEAT_S / 2
_NO_BOOT = 0
logger = logging.getLogger(__name__)

_Change = tuple[tuple[Tier, bytes], bool]
"""A tier and a key, and whether the tier holds the key now."""


class FeedMark(NamedTuple):
    """A point in one owner's updates, which a mirror can wait for."""

    owner: str
    boot: int
    version: int


class Publisher:
    """Batches one owner's changes into updates, and sends a heartbeat when there are none.

    Only the owner's event loop may call it. It calls `info` for each update, and `holdings` at the start of each boot,
    on that loop. A boot starts at first, and again whenever the feed has failed or lost an update.
    """

    def __init__(
        self, feed: Feed, owner: str, info: Callable[[], Info], holdings: Callable[[], Mapping[Tier, Iterable[bytes]]]
    ) -> None:
        self._feed = feed
        self._owner = owner
        self._info = info
        self._holdings = holdings
        self._boot = _NO_BOOT
        self._version = 0
        self._pending: dict[tuple[Tier, bytes], bool] = {}
        self._wake = asyncio.Event()
        self._rounds_begun = 0
        self._rounds_done = 0
        self._round_done = Signal()
        self.error: str | None = None

    def note(self, tier: Tier, key: bytes, held: bool) -> None:
        """Queues the news that `tier` has gained or lost `key`."""
        if self._boot != _NO_BOOT:  # otherwise everything is about to be published anyway
            self._pending[tier, key] = held
            self._wake.set()

    def nudge(self) -> None:
        """Publishes the owner's info without waiting for the heartbeat."""
        self._wake.set()

    async def sync(self) -> FeedMark | None:
        """Waits until all changes so far are in the feed. None if the feed cannot be reached."""
        next_round = self._rounds_begun + 1
        self._wake.set()
        while self._rounds_done < next_round:
            await self._round_done.wait()
        if self._boot == _NO_BOOT:
            return None
        return FeedMark(self._owner, self._boot, self._version)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            self._rounds_begun += 1
            try:
                while not await self._publish():
                    self._boot = _NO_BOOT
                    await asyncio.sleep(_BATCH_GAP_S)
                self.error = None
            except ConnectionError as error:
                if self.error is None:
                    logger.warning("Cannot publish to the index, and will keep trying: %s", error)
                self.error = str(error)
                self._boot = _NO_BOOT
                self._pending = {}
            self._rounds_done += 1
            self._round_done.fire()
            await asyncio.sleep(_RETRY_S if self.error else _BATCH_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._wake.wait()

    async def leave(self) -> None:
        """Withdraws the owner's entries at once. Call it after `run` has ended."""
        if self._boot != _NO_BOOT:
            with suppress(ConnectionError):
                await self._feed.append(Update(self._owner, self._boot, self._version + 1, info=None))

    async def _publish(self) -> bool:
        """Sends at least one update. False if the feed has lost this boot."""
        if self._boot == _NO_BOOT:
            self._boot = 1 + secrets.randbits(ID_BITS)
            self._version = 0
            self._pending = {(tier, key): True for tier, keys in self._holdings().items() for key in keys}
        changes = iter(self._pending.items())
        self._pending = {}
        while True:
            batch = list(itertools.islice(changes, _MAX_BATCH_KEYS))
            if not await self._feed.append(self._next_update(batch)):
                return False
            if len(batch) < _MAX_BATCH_KEYS:
                return True

    def _next_update(self, batch: list[_Change]) -> Update:
        added: dict[Tier, list[bytes]] = {}
        removed: dict[Tier, list[bytes]] = {}
        for (tier, key), held in batch:
            keys_by_tier = added if held else removed
            keys_by_tier.setdefault(tier, []).append(key)
        self._version += 1
        return Update(
            owner=self._owner,
            boot=self._boot,
            version=self._version,
            info=self._info(),
            added={tier: b"".join(keys) for tier, keys in added.items()},
            removed={tier: b"".join(keys) for tier, keys in removed.items()},
            sent_at=time.time(),
        )
