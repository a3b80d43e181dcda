"""The feed of a single node that has no Redis: held in the memory of one actor, and reached through Ray."""

import itertools
import secrets
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from kvgrid_cache.index.feed import OWNER_LIFETIME_S, READ_WAIT_S, Feed, FeedPage, Snapshot, Update
from kvgrid_cache.named_actor import Remote, proxy
from kvgrid_cache.tasks import Signal
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.epochs import Epochs, newer_epochs
from kvgrid_cache.types.keys import split_keys

_TIMEOUT_S = 3.0


@dataclass(slots=True)
class _Holdings:
    """What one boot of one owner has published."""

    version: int = 0
    heard_at: float = 0.0
    keys: defaultdict[Tier, set[bytes]] = field(default_factory=lambda: defaultdict(set))


class _LogEntry(NamedTuple):
    """An update, and when it arrived."""

    at: float
    update: Update


class EmbeddedFeed:
    """A `Feed` in this process's memory. A cursor is this feed's random id and a count of updates."""

    def __init__(self) -> None:
        self._id = secrets.token_hex(4)
        self._log: deque[_LogEntry] = deque()
        self._appended = 0
        self._owners: dict[tuple[str, int], _Holdings] = {}
        self._epochs: Epochs = {}
        self._grown = Signal()

    async def append(self, update: Update) -> bool:
        now = time.monotonic()
        while self._log and now - self._log[0].at > OWNER_LIFETIME_S:
            self._log.popleft()
        self._owners = {name: held for name, held in self._owners.items() if now - held.heard_at <= OWNER_LIFETIME_S}
        held = self._owners.setdefault((update.owner, update.boot), _Holdings())
        held.version += 1
        held.heard_at = now
        for tier, keys in update.added.items():
            held.keys[tier].update(split_keys(keys))
        for tier, keys in update.removed.items():
            held.keys[tier].difference_update(split_keys(keys))
        self._log.append(_LogEntry(now, update))
        self._appended += 1
        self._grown.fire()
        return held.version == update.version

    async def read(self, cursor: str | None) -> FeedPage:
        feed_id, _, count = (cursor or "").partition("-")
        seen = int(count) if feed_id == self._id else 0
        if seen == self._appended:
            await self._grown.wait(READ_WAIT_S)
        unseen = itertools.islice(reversed(self._log), self._appended - seen)
        newest_first = [entry.update for entry in unseen]
        return FeedPage(f"{self._id}-{self._appended}", newest_first[::-1])

    async def snapshot(self, owner: str, boot: int) -> Snapshot | None:
        held = self._owners.get((owner, boot))
        if held is None:
            return None
        return Snapshot(held.version, {tier: list(keys) for tier, keys in held.keys.items()})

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
