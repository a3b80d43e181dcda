"""The shard actor's interface for the supervisor and the gateways. `PeerApi` is the part for other shards."""

from typing import Protocol

from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.named_actor import NamedActor, shard_name
from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.pool.messages import PeerApi
from kvgrid_cache.shard.node import ShardConfig, SizingHints
from kvgrid_cache.shard.orders import Order, PinOrder, Version
from kvgrid_cache.shard.pins import Pin
from kvgrid_cache.shard.report import ShardReport
from kvgrid_cache.shard.results import FlushResult, ForgetResult, PinResult, SurveyResult
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.protocol import Stage
from kvgrid_cache.types.status import ShardStatus, SpreadCounts


class ShardApi(PeerApi, Protocol):
    """The methods of the shard actor. All run on the actor's event loop, and leave the caller nothing to release.

    Until `ensure` has started the shard, only `arena_bytes` and `stop` work. A returned FeedMark says how far a mirror
    must get to show the call's effect, and is None if the index cannot be reached.
    """

    # The supervisor calls these.

    async def ensure(
        self,
        config: ShardConfig,
        index: IndexAddress,
        code_version: str,
        epochs: Epochs,
        quotas: dict[bytes, Quota],
        hints: SizingHints | None = None,
    ) -> Epochs | None:
        """Starts the shard if need be, applies `quotas` and the clears in `epochs`, and returns all clears it knows.

        Returns None if the shard runs with another config, index or code version. The caller must then replace it.
        """

    async def arena_bytes(self) -> int:
        """0 until the shard has started."""

    async def check_in(self, is_leaving: bool, may_leave: frozenset[str]) -> ShardReport:
        """The shard drains for as long as it `is_leaving`. A drain sends nothing to the nodes that `may_leave`."""

    async def order_versions(self) -> dict[str, Version]:
        """The pins and drains that the shard knows."""

    async def exchange_orders(self, orders: dict[str, Order], versions: dict[str, Version]) -> dict[str, Order]:
        """Applies and saves `orders`, and returns the shard's orders that are later than `versions`."""

    async def stop(self) -> None:
        """Saves what it can and frees the directories. The caller then kills the actor."""

    # A gateway calls the rest, for its /cache routes.

    async def status(self) -> ShardStatus: ...

    async def catch_up(self, epochs: Epochs) -> FeedMark | None:
        """Applies clears, and records them on the drives."""

    async def flush(self) -> FlushResult:
        """Waits until every pending write has reached a disk or was dropped."""

    async def survey(self, request: Stage) -> SurveyResult:
        """Says where a prefix lies. It neither stages the prefix nor marks it as used."""

    async def forget(self, keys: list[bytes]) -> ForgetResult:
        """Removes chunks from this node's arena and drives."""

    async def take_pin(self, name: str, order: PinOrder) -> list[bool]:
        """Applies an order that the supervisor has dated. Says for each key whether its chunk is pinned here."""

    async def set_pin(self, name: str, pin: Pin | None) -> PinResult:
        """Sets or replaces the pin with this name. None removes it. Older gateways call it in a rolling update."""

    async def wait_for(self, marks: list[FeedMark], timeout_s: float) -> None:
        """Waits until this shard's mirror shows what the other shards had published at `marks`."""

    async def set_draining(self, draining: bool) -> FeedMark | None:
        """A draining shard takes no new chunks onto its disk, and moves its own away, also after a restart.

        Raises SetupError if no other node has a disk.
        """

    async def spread(self) -> SpreadCounts:
        """Copies each chunk on this disk that has too few copies to the disks that are not draining.

        It joins a drain that is under way, and raises SetupError if that is undone.
        """


def shard_actor(app: str, node: str) -> NamedActor[ShardApi]:
    return NamedActor(shard_name(app, node), ShardApi)
