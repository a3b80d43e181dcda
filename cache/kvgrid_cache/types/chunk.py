"""The unit of storage, and the tiers it can lie in."""

from enum import StrEnum

import msgspec

PAGE_BYTES = 4096


class Tier(StrEnum):
    HBM = "hbm"
    DRAM = "dram"
    DISK = "disk"
    REMOTE = "remote"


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
    return -(-size // PAGE_BYTES) * PAGE_BYTES
