"""The pool as one shard sees it: which peers hold a chunk, and whose disks should."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from kvgrid_cache.index.feed import ShardInfo
from kvgrid_cache.index.mirror import SILENCE_S, Mirror, bits_of
from kvgrid_cache.named_actor import Remote
from kvgrid_cache.policy.homes import Home, choose_homes
from kvgrid_cache.policy.lower_tier import Source
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.pool.local_placement import LocalPlacement
from kvgrid_cache.pool.messages import PeerApi
from kvgrid_cache.pool.peer import LocalEnd, Peer
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.status import PeerStatus


class _Placed(NamedTuple):
    at: float
    epochs: Epochs


class PooledPlacement:
    """With no peers it does what LocalPlacement does."""

    def __init__(
        self,
        local: LocalPlacement,
        shard: str,
        copies: int,
        mirror: Mirror,
        end: LocalEnd,
        connect: Callable[[str], Remote[PeerApi]],
    ) -> None:
        self._local, self._shard, self._copies, self._mirror = local, shard, copies, mirror
        self._end, self._connect = end, connect
        self._peers: dict[str, Peer] = {}
        self._homes: list[Home] = []
        self._just_placed: OrderedDict[bytes, _Placed] = OrderedDict()
        """Chunks that a peer has confirmed, and that the index may not show yet."""
        self.draining = False
        self.refresh()

    @property
    def weight(self) -> int:
        return 0 if self.draining else self._local.disk.capacity

    @property
    def home_nodes(self) -> set[str]:
        return {home.node for home in self._homes}

    def refresh(self) -> None:
        """Takes in the shards that have come and gone."""
        infos = [owner.info for owner in self._mirror.owners.values() if isinstance(owner.info, ShardInfo)]
        homes = [Home(info.node, info.shard, info.disk_bytes) for info in infos]
        self._homes = [home for home in (*homes, Home(self._end.node, self._shard, self.weight)) if home.weight]
        for node in self._peers.keys() - {info.node for info in infos}:
            del self._peers[node]
        while self._just_placed and next(iter(self._just_placed.values())).at < time.monotonic() - SILENCE_S:
            self._just_placed.popitem(last=False)

    def peer(self, node: str) -> Peer:
        if node not in self._peers:
            self._peers[node] = Peer(node, self._connect(node), self._end)
        return self._peers[node]

    def locate(self, key: bytes, tried: Collection[str] = ()) -> Source | None:
        if source := self._local.locate(key, tried):
            return source
        holders = [(info, tier) for info, tier in self._holders(key) if info.node not in tried]
        answering = [(peer, tier) for info, tier in holders if (peer := self.peer(info.node)).answers]
        # A draining node offers no disk, and may be stopped at any moment. A call to it would then wait for a timeout.
        draining = {info.node for info, tier in holders if tier is Tier.DISK and not info.disk_bytes}
        staying = [(peer, tier) for peer, tier in answering if peer.name not in draining]
        return min(staying or answering, key=_expected_wait)[0] if answering else None

    def touch(self, key: bytes, used_at: int) -> None:
        """A prefix that only ever hits here must still look recent on the disks that keep it."""
        self._local.touch(key, used_at)
        for info, tier in self._holders(key):
            if tier is Tier.DISK:
                self.peer(info.node).touch(key, used_at)

    def needs_write(self, key: bytes) -> bool:
        return not self._was_just_placed(key) and len(self._disk_holders(key)) < min(self._copies, len(self._homes))

    def forget(self, keys: Collection[bytes]) -> None:
        for key in keys:
            self._just_placed.pop(key, None)

    def is_on_a_disk(self, key: bytes) -> bool:
        """Whether some disk that is staying holds `key`."""
        return self._was_just_placed(key) or bool(self._disk_holders(key))

    async def persist(self, slot: Slot) -> bool:
        chunk = slot.chunk
        assert chunk is not None
        # Without the index, a chunk on another node's disk could not be found again.
        if self._mirror.error is not None:
            return await self._local.persist(slot)
        homes = self._new_homes(chunk.key)
        if homes == [self._end.node]:
            return await self._local.persist(slot) or self.is_on_a_disk(chunk.key)
        own = [self._local.persist(slot)] if self._end.node in homes else []
        theirs = [self._send(node, chunk, slot.used_at) for node in homes if node != self._end.node]
        results = await asyncio.gather(*own, *theirs, return_exceptions=True)
        if not own and not self.is_on_a_disk(chunk.key) and self.weight:
            results.append(await self._local.persist(slot))
        return True in results or self.is_on_a_disk(chunk.key)

    async def replicate(self, chunk: Chunk, used_at: int) -> bool:
        """Gives a chunk on this shard's disk the copies it lacks elsewhere. False if none of those was made."""
        homes = self._new_homes(chunk.key)
        results = await asyncio.gather(*(self._send(node, chunk, used_at) for node in homes), return_exceptions=True)
        return True in results

    def status(self) -> list[PeerStatus]:
        return [
            {
                "node": peer.name,
                "transport": peer.transport_used,
                "transport_error": peer.transport_error,
                "bytes_per_s": peer.meter.rate,
                "bytes_fetched": peer.meter.totals.bytes,
                "corrupt_chunks": peer.corrupt,
                "failing": peer.failing,
            }
            for peer in self._peers.values()
        ]

    def _holders(self, key: bytes) -> Iterator[tuple[ShardInfo, Tier]]:
        for bit in bits_of(self._mirror.holders(key)):
            owner, tier = self._mirror.by_bit[bit]
            if isinstance(owner.info, ShardInfo):
                yield owner.info, tier

    def _was_just_placed(self, key: bytes) -> bool:
        placed = self._just_placed.get(key)
        return placed is not None and placed.epochs == self._end.epochs()

    def _disk_holders(self, key: bytes) -> set[str]:
        """The nodes whose disks hold `key`, and are staying."""
        holders = [info.node for info, tier in self._holders(key) if tier is Tier.DISK and info.disk_bytes]
        nodes = {node for node in holders if not self.peer(node).failing}
        return nodes | {self._end.node} if self.weight and key in self._local.disk else nodes

    def _new_homes(self, key: bytes) -> list[str]:
        holders = self._disk_holders(key)
        others = [
            home
            for home in self._homes
            if home.node not in holders and (home.node == self._end.node or self.peer(home.node).answers)
        ]
        return choose_homes(key, others, self._copies - len(holders))

    async def _send(self, node: str, chunk: Chunk, used_at: int) -> bool:
        epochs = self._end.epochs()
        kept = await self.peer(node).hand_over(chunk, used_at)
        if kept:
            self._just_placed.pop(chunk.key, None)
            self._just_placed[chunk.key] = _Placed(time.monotonic(), epochs)
        return kept


def _expected_wait(holder: tuple[Peer, Tier]) -> tuple[float, bool]:
    peer, tier = holder
    rate = peer.meter.rate
    return (peer.meter.backlog_bytes + 1) / rate if rate else peer.meter.backlog_bytes, tier is Tier.DISK
