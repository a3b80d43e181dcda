"""What the index carries, and the interface of the feed that carries it."""

from typing import Annotated, NamedTuple, Protocol

import msgspec

from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.rates import PrefillCost

INDEX_FORMAT = 1
HEARTBEAT_S = 1.0
OWNER_LIFETIME_S = 15
"""How long a feed keeps changes, and the entries of an owner that has fallen silent."""
READ_WAIT_S = 0.5
SHARED = "shared"
"""The name of the shared tier among a shard's rates."""
_SHARD_PREFIX = "shard:"


class ShardInfo(msgspec.Struct, frozen=True, tag="shard"):
    """What a shard says of itself in each update."""

    node: str
    shard: str
    disk_bytes: Annotated[int, msgspec.Meta(ge=0)]
    """The shard's weight when chunks are placed: zero while it drains."""
    rates: dict[str, Annotated[float, msgspec.Meta(gt=0)]] = {}
    """Bytes per second into its arena, from `disk`, from `remote` shards and from the `shared` tier."""
    shared: bool = False
    """Whether it has a shared tier that works. The index does not list that tier's keys."""


class ReplicaInfo(msgspec.Struct, frozen=True, tag="replica"):
    """The speeds that a replica has measured."""

    prefill: PrefillCost | None = None
    load_rate: float | None = None
    """Bytes per second from the arena into the engine."""


class Load(msgspec.Struct, array_like=True):
    """The work that one gateway has sent to one replica."""

    queued_s: float = 0.0
    """Predicted work before the first tokens of the requests sent there."""
    active: int = 0
    recent: float = 0.0
    """Requests sent lately, with older ones fading."""


class GatewayInfo(msgspec.Struct, frozen=True, tag="gateway"):
    """What a gateway tells the other gateways' routers."""

    loads: dict[str, Load] = {}
    homes: dict[str, list[tuple[bytes, str]]] = {}
    """By deployment: the sessions and prompt ends routed since the last update, and where to. Losing some is fine."""


Info = ShardInfo | ReplicaInfo | GatewayInfo


class Update(msgspec.Struct, frozen=True):
    """One batch of an owner's changes. With no keys it is a heartbeat."""

    owner: str
    boot: int
    """A new boot voids everything that the owner published before."""
    version: int
    """Counts from 1 within a boot, so that readers notice a gap."""
    info: Info | None
    """None when the owner leaves."""
    added: dict[Tier, bytes] = {}
    removed: dict[Tier, bytes] = {}
    sent_at: float = 0.0


class Snapshot(NamedTuple):
    """All keys of one owner, for a reader that has missed some of its updates."""

    version: int
    """The keys include all changes up to this version, and maybe parts of later ones."""
    keys: dict[Tier, list[bytes]]


class FeedPage(NamedTuple):
    """One read of the feed."""

    cursor: str | None
    """Where the next read begins."""
    updates: list[Update]


def shard_owner(node: str) -> str:
    return _SHARD_PREFIX + node


def is_shard_owner(owner: str) -> bool:
    return owner.startswith(_SHARD_PREFIX)


class Feed(Protocol):
    """The log of all owners' updates, in Redis or in the supervisor.

    A Publisher appends, a Mirror reads and takes snapshots, and the supervisor merges epochs, each on its own event
    loop. Every method raises ConnectionError when the feed cannot be reached in time.
    """

    async def append(self, update: Update) -> bool:
        """False if the feed has lost this boot's earlier updates. The owner then starts a new boot."""

    async def read(self, cursor: str | None) -> FeedPage:
        """The updates after `cursor`, and the next cursor. Waits up to READ_WAIT_S for the first."""

    async def snapshot(self, owner: str, boot: int) -> Snapshot | None:
        """None if the feed does not know this boot."""

    async def merge_epochs(self, epochs: Epochs) -> Epochs:
        """Records clear epochs, and returns the newest of each scope."""
