"""The other nodes' shards as one shard sees them: who is there, and who holds which chunk."""

from collections.abc import Callable, Collection, Iterator

from kvgrid_cache.index.feed import ShardInfo
from kvgrid_cache.index.holder_table import bits_of
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.named_actor import Remote
from kvgrid_cache.pool.messages import PeerApi
from kvgrid_cache.pool.peer import LocalEnd, Peer
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.status import PeerStatus

Connect = Callable[[str], Remote[PeerApi]]
"""Reaches the shard of a node."""


class PeerTable:
    """Answers from the mirror of the index, with no I/O, and keeps one `Peer` for each node that it has named."""

    def __init__(self, mirror: Mirror, local: LocalEnd, connect: Connect) -> None:
        self._mirror = mirror
        self._local = local
        self._connect = connect
        self._peers: dict[str, Peer] = {}
        self.leaving: Collection[str] = ()
        """Nodes that may soon go, though the index does not say so yet. Their disks count as draining."""

    @property
    def index_is_down(self) -> bool:
        return self._mirror.error is not None

    @property
    def any_is_reopening(self) -> bool:
        return any(shard.reopening for shard in self._shards())

    async def wait_for_index(self) -> None:
        """Waits until the mirror has the keys that it is loading. Until then, chunks seem to lack their copies."""
        await self._mirror.wait_until_loaded()

    def peer(self, node: str) -> Peer:
        if node not in self._peers:
            self._peers[node] = Peer(node, self._connect(node), self._local)
        return self._peers[node]

    def refresh(self) -> list[ShardInfo]:
        """Drops the peers that have left the index, and returns the shards that are in it and are not `leaving`."""
        shards = self._shards()
        for node in self._peers.keys() - {shard.node for shard in shards}:
            del self._peers[node]
        return [shard for shard in shards if shard.node not in self.leaving]

    def best_holder(self, key: bytes, tried: Collection[str]) -> Peer | None:
        """The peer with the shortest expected wait, of those that hold `key` and answer."""
        answering: list[tuple[Peer, Tier]] = []
        draining: set[str] = set()
        for shard, tier in self._holders(key):
            if shard.node in tried:
                continue
            peer = self.peer(shard.node)
            if peer.answers:
                answering.append((peer, tier))
            if tier is Tier.DISK and not shard.disk_bytes:
                draining.add(shard.node)
        if not answering:
            return None
        # A draining node may be stopped at any moment. A call to it would then wait for a timeout.
        staying = [(peer, tier) for peer, tier in answering if peer.name not in draining]
        best, _ = min(staying or answering, key=_cost)
        return best

    def touch(self, key: bytes, used_at: int) -> None:
        """A prefix that only ever hits on this node must still look recent on the disks that keep it."""
        for shard, tier in self._holders(key):
            if tier is Tier.DISK:
                self.peer(shard.node).touch(key, used_at)

    def disk_holders(self, key: bytes) -> set[str]:
        """The other nodes whose disks hold `key`, and that are neither draining nor failing."""
        return {
            shard.node
            for shard, tier in self._holders(key)
            if tier is Tier.DISK
            and shard.disk_bytes
            and shard.node not in self.leaving
            and not self.peer(shard.node).failing
        }

    def arena_count(self, key: bytes) -> int:
        """How many other nodes have `key` in DRAM."""
        return sum(tier is Tier.DRAM for _, tier in self._holders(key))

    def status(self) -> list[PeerStatus]:
        return [peer.status() for peer in self._peers.values()]

    def _shards(self) -> list[ShardInfo]:
        return [owner.info for owner in self._mirror.owners.values() if isinstance(owner.info, ShardInfo)]

    def _holders(self, key: bytes) -> Iterator[tuple[ShardInfo, Tier]]:
        for bit in bits_of(self._mirror.holders(key)):
            owner, tier = self._mirror.by_bit[bit]
            if isinstance(owner.info, ShardInfo):
                yield owner.info, tier


def _cost(holder: tuple[Peer, Tier]) -> tuple[float, bool]:
    """Sorts by expected wait, and among equals a peer's DRAM before its disk."""
    peer, tier = holder
    rate = peer.meter.rate
    backlog_bytes = peer.meter.backlog_bytes
    wait = (backlog_bytes + 1) / rate if rate else backlog_bytes
    return wait, tier is Tier.DISK
