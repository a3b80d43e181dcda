"""Tells the feed what one shard, replica or gateway holds. The owner keeps the truth, and can always say it again."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgrid_cache.index.backlog import BATCH_KEYS, NO_CHANGES, Backlog, Batch
from kvgrid_cache.index.feed import HEARTBEAT_S, Changes, Feed, Info, Update
from kvgrid_cache.index.fingerprints import packed_fingerprints
from kvgrid_cache.tasks import Signal
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import split_keys
from kvgrid_cache.types.protocol import ID_BITS

_BATCH_GAP_S = 0.02
_RETRY_S = HEARTBEAT_S / 2
_BOOTS_PER_ROUND = 3
_ROOMY_BACKLOG_KEYS = 1 << 17
_MAX_BACKLOG_KEYS = 1 << 20
"""If more changes than this wait for a feed that is down, they are dropped, and everything is published again."""

# The size of a log is counted in keys.
_ENTRY_KEYS = 64
"""What an entry adds to its keys, mostly in a reader's time."""
_MAX_LOG_GROWTH = 1.5
_MIN_REWRITTEN_KEYS = 16384
"""A log is rewritten once it is this many times the owner's keys, and this many more."""
logger = logging.getLogger(__name__)

Holdings = Mapping[Tier, Iterable[bytes]]
"""An owner's keys. A large tier gives an iterator, whose items are each some thousands of keys, joined.

The publisher takes the items over time. Each key must be held at the moment of its item, and a key that is held
throughout must not be left out. Any other iterable is copied at once, and must support `in`.
"""
_Page = tuple[Tier, list[bytes]]


class FeedMark(NamedTuple):
    """A point in one owner's updates, which a mirror can wait for."""

    owner: str
    boot: int
    version: int


class _BootLost(Exception):
    """The feed no longer has all of this boot's changes."""


@dataclass(slots=True)
class _Rewrite:
    """A pass that appends all of the owner's keys to its log, after which the earlier entries can go."""

    pages: Iterator[_Page]
    first_version: int
    log_keys_before: int
    restated_keys: int = 0


@dataclass(slots=True)
class _Boot:
    """What the publisher has sent since it last started from nothing, and what it has still to send."""

    unsent_pages: Iterator[_Page]
    number: int = field(default_factory=lambda: 1 + secrets.randbits(ID_BITS))
    version: int = 0
    """The last that the feed has confirmed."""
    backlog: Backlog = field(default_factory=Backlog)
    held_keys: int = 0
    """An estimate, from the changes."""
    log_keys: int = 0
    rewrite: _Rewrite | None = None
    log_start: int | None = None
    """Where the log is to be cut with the next update."""


class Publisher:
    """Batches one owner's changes into updates, and sends a heartbeat when there are none.

    Only the owner's event loop may call it. On that loop it calls `info` for each update, and `holdings` at the start
    of a boot and to rewrite its log. After an error it sends the same update again. A boot starts at first, and again
    only if changes were lost.
    """

    def __init__(self, feed: Feed, owner: str, info: Callable[[], Info], holdings: Callable[[], Holdings]) -> None:
        self._feed = feed
        self._owner = owner
        self._info = info
        self._holdings = holdings
        self._boot: _Boot | None = None
        self._wake = asyncio.Event()
        self._rounds_begun = 0
        self._rounds_done = 0
        self._progressed = Signal()
        self.error: str | None = None

    def note(self, tier: Tier, key: bytes, held: bool) -> None:
        """Queues the news that `tier` has gained or lost `key`."""
        if self._boot is not None:  # otherwise everything is about to be published anyway
            self._boot.backlog.add(tier, key, held)
            self._wake.set()

    def note_many(self, tier: Tier, joined_keys: bytes, held: bool) -> None:
        """Does what `note` does, for many keys. Await `wait_for_room` between calls."""
        if self._boot is not None:
            self._boot.backlog.add_many(tier, split_keys(joined_keys), held)
            self._wake.set()

    async def wait_for_room(self) -> None:
        """Waits while many changes are queued, unless the feed is down."""
        while self._boot and self._boot.backlog.waiting_keys > _ROOMY_BACKLOG_KEYS and self.error is None:
            await self._progressed.wait()

    def nudge(self) -> None:
        """Publishes the owner's info without waiting for the heartbeat."""
        self._wake.set()

    async def sync(self) -> FeedMark | None:
        """Waits until all changes so far are in the feed. None if the feed cannot be reached."""
        next_round = self._rounds_begun + 1
        self._wake.set()
        while self._rounds_done < next_round:
            await self._progressed.wait()
        if self._boot is None or self.error is not None:
            return None
        return FeedMark(self._owner, self._boot.number, self._boot.version)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            self._rounds_begun += 1
            try:
                await self._publish()
                self.error = None
            except ConnectionError as error:
                if self.error is None:
                    logger.warning("Cannot publish to the index, and will keep trying: %s", error)
                self.error = str(error)
                if self._boot and self._boot.backlog.waiting_keys > _MAX_BACKLOG_KEYS:
                    self._boot = None
            self._rounds_done += 1
            self._progressed.fire()
            await asyncio.sleep(_RETRY_S if self.error else _BATCH_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._wake.wait()

    async def leave(self) -> None:
        """Withdraws the owner's entries at once. Call it after `run` has ended."""
        if self._boot is not None:
            with suppress(ConnectionError):
                await self._feed.append(Update(self._owner, self._boot.number, self._boot.version + 1, info=None))

    async def _publish(self) -> None:
        """Sends all changes so far, in at least one update."""
        for _ in range(_BOOTS_PER_ROUND):
            if self._boot is None:
                self._boot = _Boot(_pages_of(self._holdings()))
            try:
                await self._send_round(self._boot)
                return
            except _BootLost:
                if self.error is None:
                    logger.warning("The index has lost what %s published, so all is published again", self._owner)
                self._boot = None
                await asyncio.sleep(_BATCH_GAP_S)
        raise ConnectionError("Redis loses keys as fast as they are published; it needs more memory")

    async def _send_round(self, boot: _Boot) -> None:
        await self._send_backlog(boot)
        for tier, keys in boot.unsent_pages:
            boot.backlog.add_many(tier, keys, held=True)
            await self._send_backlog(boot)
            await asyncio.sleep(0)
        self._continue_rewrite(boot)
        boot.backlog.close_batch()
        if not boot.backlog.batches:
            boot.backlog.append(NO_CHANGES)
        await self._send_backlog(boot)

    async def _send_backlog(self, boot: _Boot) -> None:
        """Sends the batches that are closed now. A batch stays first until it is confirmed, so it keeps its version."""
        for _ in range(len(boot.backlog.batches)):
            changes, keys = boot.backlog.batches[0]
            update = Update(
                owner=self._owner,
                boot=boot.number,
                version=boot.version + 1,
                info=self._info(),
                added=keys.added if keys else {},
                removed=keys.removed if keys else {},
                sent_at=time.time(),
                bulk=keys is None,
            )
            if not await self._feed.append(update, changes, boot.log_start):
                raise _BootLost
            boot.version = update.version
            boot.log_start = None
            boot.backlog.drop_first()
            if changes.count:
                boot.log_keys += changes.count + _ENTRY_KEYS
            if keys != Changes():  # a rewrite's pages change nothing
                boot.held_keys += changes.added_count - changes.removed_count
            self._progressed.fire()
            if boot.backlog.batches:
                await asyncio.sleep(0)

    def _continue_rewrite(self, boot: _Boot) -> None:
        """Queues one more page, if the log has grown too long. Mirrors that are up to date see only a heartbeat."""
        if boot.rewrite is None:
            if boot.log_keys <= _MAX_LOG_GROWTH * boot.held_keys + _MIN_REWRITTEN_KEYS:
                return
            boot.rewrite = _Rewrite(_pages_of(self._holdings()), boot.version + 1, boot.log_keys)
        rewrite = boot.rewrite
        page = next(rewrite.pages, None)
        if page is not None:
            tier, keys = page
            rewrite.restated_keys += len(keys)
            boot.backlog.close_batch()
            boot.backlog.append(Batch(Changes(added={tier: packed_fingerprints(keys)}), keys=Changes()))
            self._wake.set()
        else:
            boot.log_start = rewrite.first_version
            boot.log_keys -= rewrite.log_keys_before
            boot.held_keys = rewrite.restated_keys
            boot.rewrite = None


def _pages_of(holdings: Holdings) -> Iterator[_Page]:
    """Each page has keys that are held at the moment when it is taken."""
    for tier, held in holdings.items():
        if isinstance(held, Iterator):
            for joined_keys in held:
                yield tier, split_keys(joined_keys)
        else:
            keys = list(held)
            for start in range(0, len(keys), BATCH_KEYS):
                yield tier, [key for key in keys[start : start + BATCH_KEYS] if key in held]
