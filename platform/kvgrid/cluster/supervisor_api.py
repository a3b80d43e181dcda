"""The supervisor's interface, for gateways and replicas."""

from typing import Protocol

from kvgrid.cluster.deployed import Deployed
from kvgrid.responses.records import RecordsHost
from kvgrid_cache.index.embedded_feed import FeedHost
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

        Replicas and gateways call it when they start.
        """

    async def shards(self) -> ShardProblems:
        """A gateway calls it to learn which shards to ask for a /cache route."""

    async def begin_clear(self, scopes: list[str]) -> Epochs:
        """Opens a new epoch for `scopes`, and returns all clears. A shard that is away applies it when it returns.

        A gateway calls it for /cache/clear and /cache/evict.
        """
