"""What travels with a request into the engine, and with a transfer from scheduler to workers."""

from typing import NamedTuple

import msgspec

from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.protocol import Offset, Staged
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


class Shape(NamedTuple):
    """What one engine's chunks look like."""

    chunk_bytes: int
    chunk_tokens: int
    groups: Groups = Groups()


class Places(NamedTuple):
    """Where the chunks of one copy lie: an arena's id, and an offset in it for each chunk."""

    arena: int
    offsets: list[Offset]
