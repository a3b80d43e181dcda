"""The feed of a single node that has no Redis: held in the memory of one actor, and reached through Ray."""

import bisect
import itertools
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from kvgrid_cache.index.feed import (
    LOG_PAGE_ENTRIES,
    OWNER_LIFETIME_S,
    READ_WAIT_S,
    UPDATE_LIFETIME_S,
    Changes,
    Feed,
    FeedPage,
    LogPage,
    Update,
)
from kvgrid_cache.named_actor import Remote, proxy
from kvgrid_cache.tasks import Signal
from kvgrid_cache.types.epochs import Epochs, newer_epochs

_TIMEOUT_S = 3.0


@dataclass(slots=True)
class _OwnerLog:
    """What one boot of one owner has published."""

    version: int = 0
    heard_at: float = 0.0
    start: int = 1
    entries: list[tuple[int, Changes]] = field(default_factory=list)
    """Each has its version."""

    def index_of(self, version: int) -> int:
        """Of the first entry from `version` on."""
        return bisect.bisect_left(self.entries, version, key=lambda entry: entry[0])


class _Arrival(NamedTuple):
    """An update, and when it arrived."""

    at: float
    update: Update


class EmbeddedFeed:
    """A `Feed` in this process's memory. A cursor is this feed's random id and a count of updates."""

    def __init__(self) -> None:
        self._id = secrets.token_hex(4)
        self._updates: deque[_Arrival] = deque()
        self._appended = 0
        self._owners: dict[tuple[str, int], _OwnerLog] = {}
        self._epochs: Epochs = {}
        self._grown = Signal()

    async def append(self, update: Update, changes: Changes | None = None, log_start: int | None = None, /) -> bool:
        now = time.monotonic()
        while self._updates and now - self._updates[0].at > UPDATE_LIFETIME_S:
            self._updates.popleft()
        self._owners = {name: log for name, log in self._owners.items() if now - log.heard_at <= OWNER_LIFETIME_S}
        self._updates.append(_Arrival(now, update))
        self._appended += 1
        self._grown.fire()

        log = self._owners.pop((update.owner, update.boot), _OwnerLog())
        if update.info is None or log.version not in (update.version - 1, update.version):
            return False
        self._owners[update.owner, update.boot] = log
        changes = changes or Changes.of(update)
        if changes.count and log.version < update.version:
            log.entries.append((update.version, changes))
        log.version = update.version
        log.heard_at = now
        if log_start is not None:
            log.start = log_start
            del log.entries[: log.index_of(log_start)]
        return True

    async def read(self, cursor: str | None) -> FeedPage:
        feed_id, _, count = (cursor or "").partition("-")
        seen = int(count) if feed_id == self._id else 0
        if seen == self._appended:
            await self._grown.wait(READ_WAIT_S)
        unseen = itertools.islice(reversed(self._updates), self._appended - seen)
        newest_first = [entry.update for entry in unseen]
        return FeedPage(f"{self._id}-{self._appended}", newest_first[::-1])

    async def read_log(self, owner: str, boot: int, after: int) -> LogPage | None:
        log = self._owners.get((owner, boot))
        if log is None:
            return None
        first = log.index_of(after + 1)
        page = log.entries[first : first + LOG_PAGE_ENTRIES]
        is_last = len(page) < LOG_PAGE_ENTRIES
        version = log.version if is_last else page[-1][0]
        return LogPage([changes for _, changes in page], version, is_last, starts_over=after + 1 < log.start)

    async def merge_epochs(self, epochs: Epochs) -> Epochs:
        self._epochs |= newer_epochs(epochs, self._epochs)
        return dict(self._epochs)


class FeedHost(Protocol):
    """The actor that keeps an EmbeddedFeed, which is the supervisor."""

    async def feed(self, method: str, *arguments: object) -> Any:
        """Calls a method of the EmbeddedFeed, on the actor's event loop. Only `hosted_feed` calls this."""


def hosted_feed(host: Remote[FeedHost]) -> Feed:
    """The EmbeddedFeed of another process."""
    return proxy(Feed, host.within(_TIMEOUT_S).feed)
