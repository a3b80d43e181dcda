"""A reader's copy of the index, so that no request waits for the feed. It is a hint: shards hold the truth."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat, takewhile

from kvgrid_cache.index.feed import HEARTBEAT_S, Feed, Info, ReplicaInfo, ShardInfo, Snapshot, Update
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.tasks import Signal
from kvgrid_cache.types.chunk import SHARD_TIERS, Tier
from kvgrid_cache.types.keys import split_keys

SILENCE_S = 5 * HEARTBEAT_S
_SLICE_KEYS = 8192
_TIERS: dict[type, tuple[Tier, ...]] = {ShardInfo: SHARD_TIERS, ReplicaInfo: (Tier.HBM,)}


def bits_of(mask: int) -> Iterator[int]:
    while mask:
        yield (bit := mask & -mask)
        mask ^= bit


@dataclass(slots=True, eq=False)
class Owner:
    name: str
    boot: int
    version: int
    info: Info
    bits: dict[Tier, int]
    """The bit that stands for each of this owner's tiers in a mask of holders."""
    heard_at: float = 0.0


class Mirror:
    """Maps each key to one integer, with a bit for every owner and tier that holds it."""

    def __init__(
        self, feed: Feed, follow: Callable[[Update], bool] = lambda _: True, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._feed, self._follow, self._clock = feed, follow, clock
        self._masks: dict[bytes, int] = {}
        self._live_bits = self._dead_bits = 0
        self._cursor: str | None = None
        self._advanced = Signal()
        self.owners: dict[str, Owner] = {}
        self.by_bit: dict[int, tuple[Owner, Tier]] = {}
        self.error: str | None = None
        self.resyncs = 0
        self.on_info: Callable[[Owner], None] = lambda _: None
        """Told of each update, since an owner's `info` shows only the last."""
        self.on_removed: Callable[[list[bytes]], None] = lambda _: None
        self.lag_s = 0.0
        """How old the last update was when it arrived, by the two nodes' clocks."""

    def __len__(self) -> int:
        return len(self._masks)

    def holders(self, key: bytes) -> int:
        return self._masks.get(key, 0) & self._live_bits

    def leading_holders(self, keys: Sequence[bytes]) -> list[int]:
        """The masks of `keys`, up to the first that nobody holds."""
        masks = map(self._masks.get, keys, repeat(0))
        return list(takewhile(bool, map(self._live_bits.__and__, masks) if self._dead_bits else masks))

    async def run(self) -> None:
        while True:
            try:
                await self.step()
                self.error = None
            except ConnectionError as error:
                self.error = str(error)
                await asyncio.sleep(HEARTBEAT_S / 2)

    async def step(self) -> None:
        """Applies one read of the feed."""
        started = self._clock()
        cursor, updates = await self._feed.read(self._cursor)
        for update in filter(self._follow, updates):
            await self.apply(update)
        self._cursor = cursor
        now = self._clock()
        for owner in list(self.owners.values()):
            if self.error is not None or now - started > 2 * HEARTBEAT_S:
                owner.heard_at = now  # the silence was the feed's or this process's, and old hints beat none
            elif now - owner.heard_at > SILENCE_S:
                self._forget(owner)
        self._advanced.fire()
        if self._dead_bits:
            await self._sweep()

    async def wait_for(self, mark: FeedMark) -> None:
        """Waits until this mirror shows what an owner had published at `mark`."""
        while True:
            owner = self.owners.get(mark.owner)
            if owner is not None and owner.boot == mark.boot and owner.version >= mark.version:
                return
            await self._advanced.wait()

    async def apply(self, update: Update) -> None:
        owner = self.owners.get(update.owner)
        known = owner is not None and owner.boot == update.boot
        if update.info is None:
            if owner is not None and known:
                self._forget(owner)
            return
        if (
            owner is None
            or not known
            or type(update.info) is not type(owner.info)
            or update.version > owner.version + 1
        ):
            owner = await self._resynchronise(update, update.info)
            if owner is None:
                return
        owner.info, owner.heard_at = update.info, self._clock()
        if update.sent_at:
            self.lag_s = max(0.0, time.time() - update.sent_at)
        self.on_info(owner)
        if update.version > owner.version:
            owner.version = update.version
            for tier, keys in update.added.items():
                self._set(split_keys(keys), owner.bits.get(tier, 0))
            for tier, keys in update.removed.items():
                self._unset(removed := split_keys(keys), owner.bits.get(tier, 0))
                self.on_removed(removed)

    async def _resynchronise(self, update: Update, info: Info) -> Owner | None:
        version, held = Snapshot(0, {})
        if update.version > 1:
            self.resyncs += 1
            snapshot = await self._feed.snapshot(update.owner, update.boot)
            if snapshot is None or snapshot.version < update.version:
                return None  # the feed has lost this boot, and its owner will start another
            version, held = snapshot
        if update.owner in self.owners:
            self._forget(self.owners[update.owner])
        owner = self.owners[update.owner] = Owner(update.owner, update.boot, version, info, {})
        for tier in _TIERS.get(type(info), ()):  # all before the first await, or a request would see half an owner
            taken = self._live_bits | self._dead_bits
            bit = owner.bits[tier] = ~taken & (taken + 1)
            self._live_bits |= bit
            self.by_bit[bit] = owner, tier
        for tier, bit in owner.bits.items():
            keys = held.get(tier, [])
            for start in range(0, len(keys), _SLICE_KEYS):
                self._set(keys[start : start + _SLICE_KEYS], bit)
                await asyncio.sleep(0)
        return owner

    def _set(self, keys: list[bytes], bit: int) -> None:
        masks = self._masks
        for key in keys if bit else ():
            masks[key] = masks[key] | bit if key in masks else bit

    def _unset(self, keys: list[bytes], bits: int) -> None:
        masks = self._masks
        for key in keys:
            if (mask := masks.get(key, 0)) & bits:
                if mask & ~bits:
                    masks[key] = mask & ~bits
                else:
                    del masks[key]

    def _forget(self, owner: Owner) -> None:
        del self.owners[owner.name]
        for bit in owner.bits.values():
            del self.by_bit[bit]
            self._live_bits &= ~bit
            self._dead_bits |= bit

    async def _sweep(self) -> None:
        """Erases forgotten owners' bits, in slices so that requests get their turn, and frees them for reuse."""
        keys = list(self._masks)
        for start in range(0, len(keys), _SLICE_KEYS):
            self._unset(keys[start : start + _SLICE_KEYS], self._dead_bits)
            await asyncio.sleep(0)
        self._dead_bits = 0
