"""What a gateway may ask of a replica through Serve. Clients' requests do not go this way: they cross the relay."""

from typing import NamedTuple, Protocol, TypedDict

from kvgrid.messages import Call, Geometry
from kvgrid.relay.channel import Endpoint
from kvgrid.replica.status import ReplicaStatus
from kvgrid_cache.index.publisher import FeedMark


class ReplicaMetadata(TypedDict, total=False):
    """What a gateway must know to send a replica requests. Serve carries it to every gateway's roster.

    Any member may be missing, because a replica of an older release does not publish them all.
    """

    geometry: Geometry | None
    """None if the engine bypasses the cache."""
    routing_geometry: Geometry | None
    """Set if the engine bypasses the cache, but reuses prefixes by itself. Its keys serve routing alone."""
    adapters: dict[str, str | None]
    """The content digest of each LoRA adapter, by name. None for an adapter that bypasses the cache."""
    endpoint: Endpoint
    settings_digest: str
    rank_nodes: list[str]
    """The node of each data-parallel rank. Empty unless gateways choose among the ranks."""


Marks = list[FeedMark | None]
"""For each rank, how far a mirror must get to show a call's effect. A mark is None if the index is down."""


class Flushed(NamedTuple):
    """What became of a replica's stores."""

    dropped: int
    """Since the replica started."""
    marks: Marks


class Identity(NamedTuple):
    """Which replica Serve has chosen for a request."""

    replica: str
    metadata: ReplicaMetadata


class ReplicaApi(Protocol):
    """The methods that gateways call. All run on the replica's event loop, and leave nothing to release.

    Each call also carries the keyword `prefer` for Serve's router. The replica must accept it, and ignores it.
    """

    async def ping(self) -> None:
        """Raises unless the engine is healthy."""

    async def identify(self, call: Call) -> Identity:
        """Tells a gateway which replica Serve chose for `call`. Only Serve's router reads `call`."""

    async def status(self) -> ReplicaStatus: ...

    async def flush(self) -> Flushed:
        """Waits until the shard has all stores that were not dropped."""

    async def clear_hbm(self) -> Marks:
        """Empties the engine's own cache. Running requests are preempted, and carry on."""

    async def evict(self, block_hashes: list[bytes]) -> Marks:
        """Removes these blocks from the engine's own cache."""
