"""A reader's copy of the index, so that no request waits for the feed. It is a hint: shards hold the truth."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from kvgrid_cache.index.feed import (
    HEARTBEAT_S,
    Changes,
    Feed,
    GatewayInfo,
    Info,
    LogPage,
    ReplicaInfo,
    ShardInfo,
    Update,
)
from kvgrid_cache.index.fingerprints import FINGERPRINT_BYTES, fingerprint, packed_fingerprints, unpack_fingerprints
from kvgrid_cache.index.holder_table import HolderBits, HolderTable
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.tasks import Signal
from kvgrid_cache.types.chunk import SHARD_TIERS, Tier
from kvgrid_cache.types.keys import split_keys

SILENCE_S = 5 * HEARTBEAT_S
"""A mirror forgets an owner that was silent for this long."""
_RETRY_S = HEARTBEAT_S / 2
_SLOW_READ_S = 2 * HEARTBEAT_S
_SLICE_KEYS = 4096
"""Long work lets requests run after so many keys."""
_TIERS: dict[type, tuple[Tier, ...]] = {ShardInfo: SHARD_TIERS, ReplicaInfo: (Tier.HBM,)}


@dataclass(slots=True, eq=False)
class Owner:
    """A shard, replica or gateway, as far as the mirror has followed it."""

    name: str
    boot: int
    info: Info
    version: int = 0
    """The mirror shows the owner's keys as of this version."""
    heard_version: int = 0
    heard_at: float = 0.0
    changed_at: int = 0
    """The mirror's `info_changes` when `info` last changed."""
    holders: dict[Tier, int] = field(default_factory=dict)
    """The number that stands for each of this owner's tiers."""
    heard_while_loading: list[Update] | None = None
    """None unless the mirror is waiting for a page of the owner's log."""

    @property
    def bits(self) -> dict[Tier, int]:
        """The bit that stands for each of this owner's tiers in a mask of holders."""
        return {tier: 1 << holder for tier, holder in self.holders.items()}


class _QueuedChanges:
    """Gathers the changes of many small updates, since each call to the table has a fixed cost."""

    def __init__(self, table: HolderTable) -> None:
        self._table = table
        self._packed: list[bytes] = []
        self._parts: list[tuple[int, int, bool]] = []
        """For each item of `_packed`: how many fingerprints it has, their holder, and whether they are held now."""
        self.count = 0

    def add(self, owner: Owner, changes: Changes) -> None:
        for held, packed_by_tier in ((True, changes.added), (False, changes.removed)):
            for tier, packed in packed_by_tier.items():
                count = len(packed) // FINGERPRINT_BYTES
                if count and tier in owner.holders:
                    self._packed.append(packed[: count * FINGERPRINT_BYTES])
                    self._parts.append((count, owner.holders[tier], held))
                    self.count += count

    def flush(self) -> None:
        if not self.count:
            return
        fingerprints = unpack_fingerprints(b"".join(self._packed))
        counts, holders, held = np.array(self._parts).T
        self._packed = []
        self._parts = []
        self.count = 0
        self._table.change(fingerprints, holders.astype(np.uint16).repeat(counts), held.astype(np.bool_).repeat(counts))


class Mirror:
    """Knows which tiers of which owners hold a key. It keeps only fingerprints, so it may very rarely name a wrong one.

    It applies each update as it comes. Where it lacks some, as it does at its start, it reads the owner's log in the
    background, and meanwhile shows the keys that it has.

    Only the event loop that runs `run` may call it. That loop also calls `follow`, `on_info` and `on_removed`.
    """

    def __init__(
        self, feed: Feed, follow: Callable[[Update], bool] = lambda _: True, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._feed = feed
        self._follow = follow
        self._clock = clock
        self._table = HolderTable()
        self._queued = _QueuedChanges(self._table)
        self._cursor: str | None = None
        self._behind: OrderedDict[str, Owner] = OrderedDict()
        """The owners whose logs must be read. They take turns, so that the small ones are soon complete."""
        self._by_change: OrderedDict[str, Owner] = OrderedDict()
        """The shards and replicas, with the one whose info changed last at the end."""
        self._looked_for_silence_at = clock()
        self._advanced = Signal()
        self.owners: dict[str, Owner] = {}
        self.gateways: dict[str, Owner] = {}
        self.by_bit: dict[int, tuple[Owner, Tier]] = {}
        self.holder_changes = 0
        """It rises whenever an owner's tiers get or lose their numbers."""
        self.info_changes = 0
        """It rises whenever a shard or a replica says something new of itself."""
        self.error: str | None = None
        self.resyncs = 0
        """How often updates were missing."""
        self.on_info: Callable[[Owner], None] = lambda _: None
        """Called for each update, since an owner's `info` shows only the last."""
        self.on_removed: Callable[[list[bytes]], None] = lambda _: None
        """Called with the keys that an owner has dropped from a tier, but not with those that only its log has."""
        self.lag_s = 0.0
        """How old the last update was when it arrived, by the two nodes' clocks."""

    def __len__(self) -> int:
        """How many chunks are held somewhere. Above 50,000 it is an estimate."""
        return self._table.distinct_keys()

    def holders(self, key: bytes) -> int:
        """A mask, whose bits `by_bit` explains."""
        return self._table.mask_of(fingerprint(key))

    def holders_of_all(self, keys: Sequence[bytes], columns: int) -> HolderBits:
        """The columns after those of the keys are 0."""
        return self._table.bits_of_all(unpack_fingerprints(packed_fingerprints(keys)), columns)

    def changed_since(self, info_changes: int) -> list[Owner]:
        """The shards and replicas whose info has changed since `info_changes` had this value."""
        newest_first = reversed(self._by_change.values())
        return list(takewhile(lambda owner: owner.changed_at > info_changes, newest_first))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_reading())
            tasks.create_task(self._keep_loading())

    async def step(self) -> None:
        """Applies one read of the feed, and loads all that it then lacks. It is for use without `run`."""
        await self._read_updates()
        await self._load_all()

    async def apply(self, *updates: Update) -> None:
        """Like `step`, for updates that the caller has."""
        for update in updates:
            self._take(update)
        await self._flush()
        await self._load_all()

    async def wait_for(self, mark: FeedMark) -> None:
        """Waits until this mirror shows what an owner had published at `mark`."""
        while True:
            owner = self.owners.get(mark.owner)
            if owner is not None and owner.boot == mark.boot and owner.version >= mark.version:
                return
            await self._advanced.wait()

    async def wait_until_loaded(self) -> None:
        """Waits until it has read the logs that it must read now, unless the feed is down."""
        for owner, version in [(owner, owner.heard_version) for owner in self._behind.values()]:
            while self._behind.get(owner.name) is owner and owner.version < version and self.error is None:
                await self._advanced.wait(_RETRY_S)

    async def _keep_reading(self) -> None:
        while True:
            try:
                await self._read_updates()
                self.error = None
            except ConnectionError as error:
                self.error = str(error)
                await asyncio.sleep(_RETRY_S)

    async def _keep_loading(self) -> None:
        while True:
            while not self._behind:
                await self._advanced.wait()
            try:
                await self._load_all()
            except ConnectionError as error:
                self.error = str(error)
                await asyncio.sleep(_RETRY_S)

    async def _read_updates(self) -> None:
        started = self._clock()
        cursor, updates = await self._feed.read(self._cursor)
        for update in filter(self._follow, updates):
            self._take(update)
            if self._queued.count >= _SLICE_KEYS:
                await self._flush()
                await asyncio.sleep(0)
        self._cursor = cursor
        await self._flush()
        now = self._clock()
        if self.error is not None or now - started > _SLOW_READ_S:
            for owner in self.owners.values():
                owner.heard_at = now  # the feed or this process was at fault, and old hints are better than none
        elif now - self._looked_for_silence_at > _RETRY_S:
            self._looked_for_silence_at = now
            for owner in [owner for owner in self.owners.values() if now - owner.heard_at > SILENCE_S]:
                self._forget(owner)
        self._advanced.fire()

    async def _flush(self) -> None:
        """The table shows the queued changes before anything else runs."""
        self._queued.flush()
        while self._table.upkeep():
            await asyncio.sleep(0)

    def _take(self, update: Update) -> None:
        owner = self.owners.get(update.owner)
        if update.info is None:
            if owner is not None and owner.boot == update.boot:
                self._forget(owner)
            return
        if owner is None or owner.boot != update.boot or type(owner.info) is not type(update.info):
            owner = self._introduce(Owner(update.owner, update.boot, update.info))
        self._set_info(owner, update.info)
        owner.heard_at = self._clock()
        owner.heard_version = max(owner.heard_version, update.version)
        if update.sent_at:
            self.lag_s = max(0.0, time.time() - update.sent_at)
        self.on_info(owner)
        self._follow_keys(owner, update)
        for keys in update.removed.values():
            self.on_removed(split_keys(keys))

    def _set_info(self, owner: Owner, info: Info) -> None:
        if owner.holders and info != owner.info:
            self.info_changes += 1
            owner.changed_at = self.info_changes
            self._by_change[owner.name] = owner
            self._by_change.move_to_end(owner.name)
        owner.info = info

    def _follow_keys(self, owner: Owner, update: Update) -> None:
        if update.version <= owner.version:
            return
        if not owner.holders:
            owner.version = update.version
        elif owner.name in self._behind:
            if owner.heard_while_loading is not None:
                owner.heard_while_loading.append(update)
        elif update.version > owner.version + 1:
            self.resyncs += 1
            self._behind[owner.name] = owner
        elif update.bulk:
            self._behind[owner.name] = owner
        else:
            owner.version = update.version
            if update.added or update.removed:
                self._queued.add(owner, Changes.of(update))

    async def _load_all(self) -> None:
        while self._behind:
            owner = next(iter(self._behind.values()))
            self._behind.move_to_end(owner.name)
            owner.heard_while_loading = []
            try:
                await self._load_page(owner)
            finally:
                owner.heard_while_loading = None
            await self._flush()
            self._advanced.fire()

    async def _load_page(self, owner: Owner) -> None:
        heard_version = owner.heard_version
        page = await self._feed.read_log(owner.name, owner.boot, owner.version)
        if not self._is_current(owner):
            return
        if page is None or (page.is_last and page.version < heard_version):
            self._forget(owner)  # the feed has lost this boot, and its owner will start another
            return
        await self._apply_page(owner, page)
        if not self._is_current(owner):
            return
        owner.version = page.version
        if page.is_last:
            del self._behind[owner.name]
            for update in list(owner.heard_while_loading or ()):
                self._follow_keys(owner, update)

    async def _apply_page(self, owner: Owner, page: LogPage) -> None:
        if page.starts_over and owner.version:
            self._retire_holders(owner)
            self._number_holders(owner)
        for changes in page.entries:
            self._queued.add(owner, changes)  # an owner that was forgotten meanwhile has no holders
            if self._queued.count >= _SLICE_KEYS:
                await self._flush()
                await asyncio.sleep(0)

    def _is_current(self, owner: Owner) -> bool:
        return self.owners.get(owner.name) is owner

    def _introduce(self, owner: Owner) -> Owner:
        if owner.name in self.owners:
            self._forget(self.owners[owner.name])
        self.owners[owner.name] = owner
        if isinstance(owner.info, GatewayInfo):
            self.gateways[owner.name] = owner
        self._number_holders(owner)
        return owner

    def _forget(self, owner: Owner) -> None:
        del self.owners[owner.name]
        self.gateways.pop(owner.name, None)
        self._behind.pop(owner.name, None)
        self._by_change.pop(owner.name, None)
        self._retire_holders(owner)

    def _number_holders(self, owner: Owner) -> None:
        for tier in _TIERS.get(type(owner.info), ()):
            holder = self._table.new_holder()
            owner.holders[tier] = holder
            self.by_bit[1 << holder] = owner, tier
            self.holder_changes += 1

    def _retire_holders(self, owner: Owner) -> None:
        for holder in owner.holders.values():
            self._table.retire(holder)
            del self.by_bit[1 << holder]
            self.holder_changes += 1
        owner.holders = {}
