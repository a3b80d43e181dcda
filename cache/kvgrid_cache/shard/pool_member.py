"""A shard's connection to the other shards."""

from collections.abc import Callable, Sequence

import msgspec
import ray

from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.index.feed import Feed, is_shard_owner, shard_owner
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.policy.ghosts import Ghosts
from kvgrid_cache.pool.batching import ByteBudget
from kvgrid_cache.pool.greeting import greet_shards
from kvgrid_cache.pool.peer import LocalEnd
from kvgrid_cache.pool.peer_table import Connect, PeerTable
from kvgrid_cache.pool.tier import PooledTier
from kvgrid_cache.pool.transport_choice import Transports, TransportSetting
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.rates import Meter

_WINDOW_SHARE_DIVISOR = 4
"""One link has at most 1/4 of the arena in flight. Peers may hold 1/2, so a frozen one leaves room for the others."""


class PoolConfig(msgspec.Struct, frozen=True):
    """How a shard works with the others. Running shards unpickle it, so it stays in this module."""

    copies: int = 1
    transport: TransportSetting = "tcp"
    in_flight_bytes: int = 128 << 20
    """Bounds the Ray objects that this shard is fetching, and separately those that others are fetching from it.

    The supervisor sets it from the size of the node's object store. The other transports do not use it.
    """


class PoolMember:
    """Follows the other shards in the index, and owns the transports and tasks that reach them."""

    def __init__(
        self,
        config: PoolConfig,
        *,
        node: str,
        shard: str,
        arena: Arena,
        disk: DiskTier,
        epochs: Callable[[], Epochs],
        ghosts: Ghosts,
        feed: Feed,
        connect: Connect,
    ) -> None:
        self.config = config
        self._own_name = shard_owner(node)
        self._connect = connect
        self._background = Background()
        self._mirror = Mirror(feed, follow=lambda update: self._is_peer(update.owner))
        self._mirror.on_removed = ghosts.add
        self.transports = Transports(config.transport, arena, _node_address(), self._background)
        self.inbound = Meter()
        """Measures the fetches from all peers together."""
        local = LocalEnd(
            node=node,
            transports=self.transports.for_fetching,
            epochs=epochs,
            max_window_bytes=arena.ref.size // _WINDOW_SHARE_DIVISOR,
            ray_objects=ByteBudget(config.in_flight_bytes),
            inbound=self.inbound,
            background=self._background,
        )
        self.peers = PeerTable(self._mirror, local, connect)
        self.tier = PooledTier(disk, self.peers, node=node, shard=shard, copies=config.copies, epochs=epochs)

    def join(self) -> None:
        self._background.spawn(self._mirror.run())

    async def greet_peers(self) -> None:
        """Runs until it is cancelled. Only a shard that is a Ray actor needs it."""
        await greet_shards(self._mirror, self._connect)

    async def wait_for(self, marks: Sequence[FeedMark]) -> None:
        """Waits until this shard knows what its peers had published at `marks`."""
        for mark in marks:
            if self._is_peer(mark.owner):
                await self._mirror.wait_for(mark)
        self.tier.refresh()

    async def close(self) -> None:
        await self._background.close()
        self.transports.close()

    def _is_peer(self, owner: str) -> bool:
        return is_shard_owner(owner) and owner != self._own_name


def _node_address() -> str:
    """The address that Ray's own ports are reached at. Outside a cluster, Ray would guess one."""
    return str(ray.util.get_node_ip_address()) if ray.is_initialized() else "127.0.0.1"
