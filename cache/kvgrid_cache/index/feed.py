"""What the index carries, and the interface of the feed that carries it.

Release f25a8d7 reads and writes the same updates. So a member may be added with a default, but none may change. Its
mirrors cannot read logs, so they show only the keys that are in the updates.
"""

from typing import Annotated, NamedTuple, Protocol

import msgspec

from kvgrid_cache.index.fingerprints import FINGERPRINT_BYTES, packed_fingerprints
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.keys import split_keys
from kvgrid_cache.types.rates import PrefillCost

INDEX_FORMAT = 1
HEARTBEAT_S = 1.0
UPDATE_LIFETIME_S = 15
"""How long a feed keeps updates."""
OWNER_LIFETIME_S = 60
"""How long a feed keeps the log of an owner that has fallen silent. After a longer outage, owners publish all again."""
LOG_PAGE_ENTRIES = 64
READ_WAIT_S = 0.5
SHARED = "shared"
"""The name of the shared tier among a shard's rates. The index does not list that tier's keys."""
_SHARD_PREFIX = "shard:"


class ShardInfo(msgspec.Struct, frozen=True, tag="shard"):
    """What a shard says of itself in each update."""

    node: str
    shard: str
    disk_bytes: Annotated[int, msgspec.Meta(ge=0)]
    """The shard's weight when chunks are placed: zero while it drains."""
    rates: dict[str, Annotated[float, msgspec.Meta(gt=0)]] = {}
    """Bytes per second into its arena, from `disk`, from `remote` shards and from a `shared` tier that works."""
    reopening: bool = False
    """It is still reading its drives, so the index lacks some of its chunks."""


class ReplicaInfo(msgspec.Struct, frozen=True, tag="replica"):
    """The speeds that a replica has measured."""

    prefill: PrefillCost | None = None
    load_rate: float | None = None
    """Bytes per second from the arena into the engine."""


class Load(msgspec.Struct, array_like=True):
    """The work that one gateway has sent to one replica."""

    queued_s: float = 0.0
    """The engine's predicted work before the first tokens of the requests sent there."""
    active: int = 0
    recent: float = 0.0
    """Requests sent lately, with older ones fading."""


READ_SOURCES = (Tier.DISK.value, Tier.REMOTE.value, SHARED)
"""The ways into a node's arena, which work at the same time."""
ReadTimes = tuple[float, float, float]
"""Seconds of reading, for each of `READ_SOURCES`."""


class Spending(msgspec.Struct, frozen=True, array_like=True):
    """What a gateway has charged to one limit of a tenant since its last update, and what it counts as left."""

    spent: int
    left: float


SpendingByTenant = dict[str, dict[str, Spending]]
"""By tenant, and then by the limit's unit."""


class GatewayInfo(msgspec.Struct, frozen=True, tag="gateway"):
    """What a gateway tells the other gateways' routers."""

    loads: dict[str, Load] = {}
    homes: dict[str, list[tuple[bytes, str]]] = {}
    """By deployment: the sessions and prompt ends routed since the last update, and where to. Losing some is fine."""
    reads: dict[str, ReadTimes] = {}
    """By node: the predicted restores of the requests sent there that have no token yet."""
    spent: SpendingByTenant = {}
    """For the tenants with limits that have spent something since the last update."""
    node: str | None = None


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
    bulk: bool = False
    """Its changes are too many to send to all readers at once. Each reader gets them from the owner's log."""


class Changes(msgspec.Struct, frozen=True, array_like=True):
    """One entry of an owner's log: packed fingerprints, by tier."""

    added: dict[Tier, bytes] = {}
    removed: dict[Tier, bytes] = {}

    @classmethod
    def of(cls, update: Update) -> "Changes":
        return cls(
            added={tier: packed_fingerprints(split_keys(keys)) for tier, keys in update.added.items()},
            removed={tier: packed_fingerprints(split_keys(keys)) for tier, keys in update.removed.items()},
        )

    @property
    def added_count(self) -> int:
        return sum(map(len, self.added.values())) // FINGERPRINT_BYTES

    @property
    def removed_count(self) -> int:
        return sum(map(len, self.removed.values())) // FINGERPRINT_BYTES

    @property
    def count(self) -> int:
        return self.added_count + self.removed_count


class LogPage(NamedTuple):
    """One read of an owner's log, for a reader that lacks some of the owner's changes."""

    entries: list[Changes]
    version: int
    """The entries lead to this version."""
    is_last: bool
    starts_over: bool
    """The log no longer reaches back to the reader's version. The reader must drop the keys that it has."""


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
    """All owners' latest updates, and a log of each owner's changes, in Redis or in the supervisor.

    A Publisher appends, a Mirror reads, and the supervisor merges epochs, each on its own event loop. Every method
    raises ConnectionError when the feed cannot be reached in time.
    """

    async def append(self, update: Update, changes: Changes | None = None, log_start: int | None = None, /) -> bool:
        """False if the feed has lost this boot's earlier updates. The owner then starts a new boot.

        The owner's log gets `changes`, or else those in the update, and drops the versions before `log_start`.
        After a ConnectionError, the same version may be appended again.
        """

    async def read(self, cursor: str | None) -> FeedPage:
        """The updates after `cursor`, and the next cursor. Waits up to READ_WAIT_S for the first."""

    async def read_log(self, owner: str, boot: int, after: int) -> LogPage | None:
        """The next entries after the version `after`. None if the feed does not know this boot."""

    async def merge_epochs(self, epochs: Epochs) -> Epochs:
        """Records clear epochs, and returns the newest of each scope."""
