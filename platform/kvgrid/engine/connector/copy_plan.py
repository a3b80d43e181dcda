"""Pairs a transfer's device pages with their addresses in the arena."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Addresses = NDArray[np.int64]
PIECE_BYTES = 32 << 20
"""The arena is registered with CUDA in pieces of this size. One copy must not cover parts of two pieces."""


class CopyPlan(NamedTuple):
    """A batch of copies between the engine's KV cache and the arena. Each array has one entry for each copy."""

    device: Addresses
    host: Addresses
    sizes: Addresses

    def sources(self, load: bool) -> Addresses:
        return self.host if load else self.device

    def targets(self, load: bool) -> Addresses:
        return self.device if load else self.host


def plan_copies(
    pages: Addresses, page_bytes: Addresses, slices: Sequence[int], first_block: int, blocks_per_chunk: int
) -> CopyPlan:
    """Plans one KV group's copies, and merges those that are neighbours both on the device and in the arena.

    `pages` has the device's addresses, as [layer, block], and `page_bytes` each layer's page size. `slices` says where
    this rank's part of each chunk starts. A load may start in mid-chunk, at `first_block`.
    """
    block_count = pages.shape[1]
    blocks = np.arange(block_count) + first_block % blocks_per_chunk
    chunk, block_in_chunk = np.divmod(blocks, blocks_per_chunk)
    chunk_starts = np.array(slices, np.int64)[chunk]
    layer_starts = (np.cumsum(page_bytes) - page_bytes) * blocks_per_chunk
    host = (chunk_starts + layer_starts[:, None] + block_in_chunk * page_bytes[:, None]).ravel()
    device = pages.ravel()
    sizes = np.repeat(page_bytes, block_count)

    joins_next = (np.diff(device) == sizes[:-1]) & (np.diff(host) == sizes[:-1])
    joins_next[block_count - 1 :: block_count] = False  # layers may be separate allocations
    starts = np.flatnonzero(np.concatenate(([True], ~joins_next)))
    return CopyPlan(device[starts], host[starts], np.add.reduceat(sizes, starts))


def join_plans(plans: Sequence[CopyPlan]) -> CopyPlan:
    return CopyPlan(
        device=np.concatenate([plan.device for plan in plans]),
        host=np.concatenate([plan.host for plan in plans]),
        sizes=np.concatenate([plan.sizes for plan in plans]),
    )


def split_at_pieces(plan: CopyPlan, arena_address: int) -> CopyPlan:
    """Cuts each copy wherever it would cross from one piece of the arena into the next."""
    offsets = plan.host - arena_address
    first_piece = offsets // PIECE_BYTES
    last_piece = (offsets + plan.sizes - 1) // PIECE_BYTES
    part_counts = last_piece - first_piece + 1
    if (part_counts == 1).all():
        return plan
    parts_before = np.cumsum(part_counts) - part_counts
    # From here on, each array has one entry for each part of a copy.
    copy = np.repeat(np.arange(len(part_counts)), part_counts)
    piece = first_piece[copy] + np.arange(len(copy)) - parts_before[copy]
    starts = np.maximum(offsets[copy], piece * PIECE_BYTES)
    ends = np.minimum(offsets[copy] + plan.sizes[copy], (piece + 1) * PIECE_BYTES)
    return CopyPlan(device=plan.device[copy] + starts - offsets[copy], host=arena_address + starts, sizes=ends - starts)
