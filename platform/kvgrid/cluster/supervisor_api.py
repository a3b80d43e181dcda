"""The supervisor's interface, for gateways and replicas."""

from typing import Protocol

from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.order_log import PlacedPin
from kvgrid.cluster.overview import Overview
from kvgrid.responses.records import RecordsHost
from kvgrid_cache.index.embedded_feed import FeedHost
from kvgrid_cache.shard.orders import PinOrder
from kvgrid_cache.types.epochs import Epochs

ShardProblems = dict[str, str | None]
"""For each node that should have a shard: what is wrong with the shard, or None if it runs."""


class SupervisorApi(FeedHost, RecordsHost, Protocol):
    """The methods of the supervisor actor. All run on the actor's event loop, and leave nothing to release."""

    async def configure(self, deployed: Deployed) -> Epochs:
        """Makes the shards follow `deployed`, unless a newer deployment has called before. Returns all clears so far.

        Each replica calls it when it starts. Each gateway calls it again every few seconds.
        """

    async def wait_for_shards(self, node: str | None = None) -> ShardProblems:
        """Waits until the shard of `node` runs or has failed. With no `node`: until any shard runs or all have failed.

        Replicas and gateways call it when they start. A `node` that was draining for the autoscaler keeps its shard,
        and one that was released gets it back.
        """

    async def shards(self) -> ShardProblems:
        """A gateway calls it to learn which shards to ask for a /cache route. It fails just after a restart."""

    async def overview(self) -> Overview:
        """A gateway calls it for /cache/status."""

    async def place_pin(self, name: str, order: PinOrder) -> PlacedPin:
        """Dates and records a pin or its end. Every shard gets it within seconds, or when it returns or joins."""

    async def place_drain(self, node: str, draining: bool) -> None:
        """Records a drain or its end, which the shard gets when it answers. The end also restarts its idle time."""

    async def begin_clear(self, scopes: list[str]) -> Epochs:
        """Opens a new epoch for `scopes`, and returns all clears. A shard that is away applies it when it returns.

        A gateway calls it for /cache/clear and /cache/evict.
        """
