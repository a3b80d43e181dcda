"""One shard's part in the pool: it puts the other modules of this package together."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.index.feed import Feed, shard_owner
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.named_actor import Remote
from kvgrid_cache.policy.ghosts import Ghosts
from kvgrid_cache.pool.batching import ByteBudget
from kvgrid_cache.pool.local_placement import LocalPlacement
from kvgrid_cache.pool.messages import PeerApi
from kvgrid_cache.pool.nixl_transport import NixlTransport
from kvgrid_cache.pool.peer import LocalEnd
from kvgrid_cache.pool.tier import PooledPlacement
from kvgrid_cache.pool.transport import RayTransport, Transport, TransportError
from kvgrid_cache.shard.fetch_server import Lender
from kvgrid_cache.shard.mover import Mover
from kvgrid_cache.shard.store import Store
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.rates import Meter
from kvgrid_cache.types.status import PoolStatus

MAX_BYTES_IN_FLIGHT = 128 << 20
logger = logging.getLogger(__name__)


class PoolConfig(msgspec.Struct, frozen=True):
    copies: int = 1
    transport: Literal["ray", "nixl", "auto"] = "ray"
    in_flight_bytes: int = MAX_BYTES_IN_FLIGHT
    """Bounds what this shard is fetching, and separately what it has lent."""


class PoolMember:
    def __init__(
        self,
        config: PoolConfig,
        node: str,
        shard: str,
        tiers: tuple[DramTier, DiskTier],
        ghosts: Ghosts,
        feed: Feed,
        connect: Callable[[str], Remote[PeerApi]],
    ) -> None:
        """`connect` reaches the shard of another node."""
        self._config, self._own_name, self._background = config, shard_owner(node), Background()
        self._nixl_error: str | None = None
        self._transports = self._open_transports(tiers[0].arena)
        self._mirror = Mirror(feed, lambda update: self._is_peer(update.owner))
        self._mirror.on_removed = ghosts.add
        self.inbound = Meter()
        end = LocalEnd(
            node,
            [transport for name, transport in self._transports.items() if config.transport in (name, "auto")],
            lambda: self.store.epochs,
            ByteBudget(config.in_flight_bytes),
            self.inbound,
            self._background,
        )
        self.placement = PooledPlacement(LocalPlacement(*tiers), shard, config.copies, self._mirror, end, connect)
        self.store: Store = Store(*tiers, self.placement, ghosts)
        self.lender = Lender(self.store, self._transports, config.in_flight_bytes)
        self.mover = Mover(self.store, self.placement)

    def join(self) -> None:
        self._background.spawn(self._mirror.run())
        if self._config.copies > 1:
            self._background.spawn(self.mover.keep_copies())

    def keep_house(self) -> None:
        self.placement.refresh()
        self.lender.expire()

    async def wait_for(self, marks: Sequence[FeedMark]) -> None:
        """Waits until this shard knows what its peers had published at `marks`."""
        for mark in marks:
            if self._is_peer(mark.owner):
                await self._mirror.wait_for(mark)
        self.placement.refresh()

    def status(self) -> PoolStatus:
        return {
            "draining": self.placement.draining,
            "loans": len(self.lender),
            "transports": list(self._transports),
            "nixl_error": self._nixl_error,
            "peers": self.placement.status(),
        }

    async def close(self) -> None:
        await self._background.close()
        for transport in self._transports.values():
            transport.close()

    def _is_peer(self, owner: str) -> bool:
        return owner.startswith(shard_owner("")) and owner != self._own_name

    def _open_transports(self, arena: Arena) -> dict[str, Transport]:
        """In order of preference."""
        transports: list[Transport] = [RayTransport(arena)]
        if self._config.transport != "ray":
            try:
                transports.insert(0, NixlTransport(arena))
            except TransportError as error:
                if self._config.transport == "nixl":
                    raise SetupError(f"cache.transport is nixl, but {error}.") from error
                logger.warning("Using Ray objects between nodes: %s", error)
                self._nixl_error = str(error)
        return {transport.name: transport for transport in transports}
