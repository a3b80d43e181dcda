"""What travels with a request into the engine and back, and with a transfer from scheduler to workers."""

from typing import NamedTuple

import msgspec

from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.protocol import Offset, Shortfall, Staged
from kvgrid_cache.types.rates import PrefillCost


class CacheParams(msgspec.Struct, frozen=True):
    """What the replica tells the engine about one request. A request without these neither loads nor stores."""

    namespace: bytes
    tenant: bytes
    keys: list[bytes]
    """The prompt's keys as the replica derived them. The engine trusts a slot only under a key equal to its own."""
    staged: Staged | None
    """None if the shard could not be asked."""
    prefill: PrefillCost | None = None
    """For staging again, if the request is preempted."""
    stores: bool = True


class RestoreOutcome(msgspec.Struct, frozen=True):
    """What the scheduler tells the replica, with the first token, about a restore that the shard had only planned."""

    shortfall: Shortfall | None
    reread: dict[int, Tier]
    """By position, the chunks that had left the arena since the request arrived, and where they then came from."""
    waited_s: float
    """How long the load waited for the shard."""
    loaded_after_s: float
    """From the request's arrival at the scheduler. 0 if it loaded nothing."""


class Shape(NamedTuple):
    """What one engine's chunks look like."""

    chunk_bytes: int
    chunk_tokens: int
    groups: Groups = Groups()


class Places(NamedTuple):
    """Where the chunks of one copy lie: an arena's id, and an offset in it for each chunk."""

    arena: int
    offsets: list[Offset]
