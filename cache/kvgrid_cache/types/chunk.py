"""The unit of storage, and the tiers it can lie in."""

from enum import StrEnum

import msgspec

PAGE_BYTES = 4096


class Tier(StrEnum):
    """Where a chunk lies, as an engine sees it, nearest first.

    These are the four public counts in an answer's `cached`. A new kind of storage counts as one of them.
    """

    HBM = "hbm"
    DRAM = "dram"
    DISK = "disk"
    REMOTE = "remote"
    """Outside the engine's node, such as in another node's DRAM or on its disk. It is not a scope of clears."""


SHARD_TIERS = (Tier.DRAM, Tier.DISK)
"""The tiers that a shard holds, and that have a budget on each node."""
HELD_TIERS = (Tier.HBM, *SHARD_TIERS)
"""The tiers that a replica or a shard holds. The index lists their keys, and an operator can clear them."""


class Chunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Describes the KV of one run of tokens, all ranks' slices together."""

    key: bytes
    parent: bytes
    depth: int
    """How many chunks precede this one in its prefix."""
    size: int
    tenant: bytes
    model: bytes
    """This and `tenant` are tags of 8 bytes."""
    epoch: int
    """The newest clear that had happened when the request that stored it arrived."""


def page_aligned(size: int) -> int:
    """Rounds up to whole pages."""
    return -(-size // PAGE_BYTES) * PAGE_BYTES
