"""The feed of a single node that has no Redis: kept in the memory of one actor, and reached through Ray."""

import itertools
import secrets
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvgrid_cache.index.feed import OWNER_LIFETIME_S, READ_WAIT_S, Feed, FeedPage, Snapshot, Update
from kvgrid_cache.named_actor import Remote, proxy
from kvgrid_cache.tasks import Signal
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.keys import split_keys

_TIMEOUT_S = 3.0


@dataclass(slots=True)
class _Holdings:
    version: int = 0
    heard_at: float = 0.0
    keys: defaultdict[Tier, set[bytes]] = field(default_factory=lambda: defaultdict(set))


class EmbeddedFeed:
    def __init__(self) -> None:
        self._boot = secrets.token_hex(4)
        self._log: deque[tuple[float, Update]] = deque()
        self._appended = 0
        self._owners: dict[tuple[str, int], _Holdings] = {}
        self._epochs: Epochs = {}
        self._grown = Signal()

    async def append(self, update: Update) -> bool:
        now = time.monotonic()
        while self._log and now - self._log[0][0] > OWNER_LIFETIME_S:
            self._log.popleft()
        self._owners = {name: held for name, held in self._owners.items() if now - held.heard_at <= OWNER_LIFETIME_S}
        held = self._owners.setdefault((update.owner, update.boot), _Holdings())
        held.version, held.heard_at = held.version + 1, now
        for tier, keys in update.added.items():
            held.keys[tier].update(split_keys(keys))
        for tier, keys in update.removed.items():
            held.keys[tier].difference_update(split_keys(keys))
        self._log.append((now, update))
        self._appended += 1
        self._grown.fire()
        return held.version == update.version

    async def read(self, cursor: str | None) -> FeedPage:
        boot, _, position = (cursor or "").partition("-")
        seen = int(position) if boot == self._boot else 0
        if seen == self._appended:
            await self._grown.wait(READ_WAIT_S)
        newest = [update for _, update in itertools.islice(reversed(self._log), self._appended - seen)]
        return FeedPage(f"{self._boot}-{self._appended}", newest[::-1])

    async def snapshot(self, owner: str, boot: int) -> Snapshot | None:
        held = self._owners.get((owner, boot))
        return Snapshot(held.version, {tier: list(keys) for tier, keys in held.keys.items()}) if held else None

    async def merge_epochs(self, epochs: Epochs) -> Epochs:
        self._epochs |= {scope: epoch for scope, epoch in epochs.items() if epoch > self._epochs.get(scope, 0)}
        return dict(self._epochs)


class FeedHost(Protocol):
    """The actor that keeps an EmbeddedFeed, which is the supervisor."""

    async def feed(self, method: str, *arguments: object) -> Any:
        """Calls a method of the EmbeddedFeed, on the actor's event loop. Only `hosted_feed` calls this."""


def hosted_feed(host: Remote[FeedHost]) -> Feed:
    """The EmbeddedFeed of another process."""
    return proxy(Feed, host.within(_TIMEOUT_S).feed)
