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
"""A mirror forgets an owner that was silent for this long."""
_RETRY_S = HEARTBEAT_S / 2
_SLOW_READ_S = 2 * HEARTBEAT_S
_SLICE_KEYS = 8192
"""Long work lets requests run after so many keys."""
_TIERS: dict[type, tuple[Tier, ...]] = {ShardInfo: SHARD_TIERS, ReplicaInfo: (Tier.HBM,)}


def bits_of(mask: int) -> Iterator[int]:
    """Each bit that is set in `mask`, as a mask of its own, lowest first."""
    while mask:
        bit = mask & -mask
        yield bit
        mask ^= bit


@dataclass(slots=True, eq=False)
class Owner:
    """A shard, replica or gateway, as far as the mirror has followed it."""

    name: str
    boot: int
    version: int
    info: Info
    bits: dict[Tier, int]
    """The bit that stands for each of this owner's tiers in a mask of holders."""
    heard_at: float = 0.0


def _continues(owner: Owner, update: Update) -> bool:
    """Whether `update` comes from the boot that the mirror follows, with no update missing before it."""
    same_boot = update.boot == owner.boot and type(update.info) is type(owner.info)
    return same_boot and update.version <= owner.version + 1


class Mirror:
    """Maps each key to one integer, with a bit for every owner and tier that holds it.

    Only the event loop that runs `run` may call it. That loop also calls `follow`, `on_info` and `on_removed`.
    """

    def __init__(
        self, feed: Feed, follow: Callable[[Update], bool] = lambda _: True, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._feed = feed
        self._follow = follow
        self._clock = clock
        self._masks: dict[bytes, int] = {}
        self._live_bits = 0
        self._dead_bits = 0
        """The bits of forgotten owners that some masks may still have."""
        self._cursor: str | None = None
        self._advanced = Signal()
        self.owners: dict[str, Owner] = {}
        self.by_bit: dict[int, tuple[Owner, Tier]] = {}
        self.error: str | None = None
        self.resyncs = 0
        self.on_info: Callable[[Owner], None] = lambda _: None
        """Called for each update, since an owner's `info` shows only the last."""
        self.on_removed: Callable[[list[bytes]], None] = lambda _: None
        """Called with the keys that an owner has dropped from a tier."""
        self.lag_s = 0.0
        """How old the last update was when it arrived, by the two nodes' clocks."""

    def __len__(self) -> int:
        return len(self._masks)

    def holders(self, key: bytes) -> int:
        return self._masks.get(key, 0) & self._live_bits

    def leading_holders(self, keys: Sequence[bytes]) -> list[int]:
        """The masks of `keys`, up to the first that nobody holds."""
        # The router calls this for every request, and `map` keeps the loop over the keys in C.
        masks = map(self._masks.get, keys, repeat(0))
        if self._dead_bits:
            masks = map(self._live_bits.__and__, masks)
        return list(takewhile(bool, masks))

    async def run(self) -> None:
        while True:
            try:
                await self.step()
                self.error = None
            except ConnectionError as error:
                self.error = str(error)
                await asyncio.sleep(_RETRY_S)

    async def step(self) -> None:
        """Applies one read of the feed."""
        started = self._clock()
        cursor, updates = await self._feed.read(self._cursor)
        for update in filter(self._follow, updates):
            await self.apply(update)
        self._cursor = cursor
        now = self._clock()
        could_not_listen = self.error is not None or now - started > _SLOW_READ_S
        for owner in list(self.owners.values()):
            if could_not_listen:
                owner.heard_at = now  # the feed or this process was at fault, and old hints are better than none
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
        if update.info is None:
            if owner is not None and owner.boot == update.boot:
                self._forget(owner)
            return
        if owner is None or not _continues(owner, update):
            owner = await self._resynchronise(update, update.info)
            if owner is None:
                return
        owner.info = update.info
        owner.heard_at = self._clock()
        if update.sent_at:
            self.lag_s = max(0.0, time.time() - update.sent_at)
        self.on_info(owner)
        if update.version > owner.version:
            owner.version = update.version
            for tier, keys in update.added.items():
                self._set(split_keys(keys), owner.bits.get(tier, 0))
            for tier, keys in update.removed.items():
                removed = split_keys(keys)
                self._unset(removed, owner.bits.get(tier, 0))
                self.on_removed(removed)

    async def _resynchronise(self, update: Update, info: Info) -> Owner | None:
        """Replaces all that the mirror knows of an owner."""
        snapshot = Snapshot(version=0, keys={})
        if update.version > 1:
            self.resyncs += 1
            stored = await self._feed.snapshot(update.owner, update.boot)
            if stored is None or stored.version < update.version:
                return None  # the feed has lost this boot, and its owner will start another
            snapshot = stored
        if update.owner in self.owners:
            self._forget(self.owners[update.owner])
        owner = Owner(update.owner, update.boot, snapshot.version, info, bits={})
        self.owners[owner.name] = owner
        for tier in _TIERS.get(type(info), ()):  # all before the first await, or a request would see half an owner
            taken = self._live_bits | self._dead_bits
            bit = ~taken & (taken + 1)  # the lowest that is free
            owner.bits[tier] = bit
            self._live_bits |= bit
            self.by_bit[bit] = owner, tier
        for tier, bit in owner.bits.items():
            keys = snapshot.keys.get(tier, [])
            for start in range(0, len(keys), _SLICE_KEYS):
                self._set(keys[start : start + _SLICE_KEYS], bit)
                await asyncio.sleep(0)
        return owner

    def _set(self, keys: list[bytes], bit: int) -> None:
        if not bit:
            return
        masks = self._masks
        for key in keys:
            masks[key] = masks[key] | bit if key in masks else bit

    def _unset(self, keys: list[bytes], bits: int) -> None:
        masks = self._masks
        for key in keys:
            mask = masks.get(key, 0)
            if mask & bits:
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
