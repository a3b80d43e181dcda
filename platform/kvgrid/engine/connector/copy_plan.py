"""Pairs a transfer's device pages with their addresses in the arena."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Addresses = NDArray[np.int64]
PIECE_BYTES = 32 << 20
"""The arena is registered with CUDA in pieces of this size. One copy must not reach into two of them."""


class CopyPlan(NamedTuple):
    device: Addresses
    host: Addresses
    sizes: Addresses


def plan_copies(
    pages: Addresses, page_bytes: Addresses, slices: Sequence[int], first_block: int, blocks_per_chunk: int
) -> CopyPlan:
    """`pages` is [layer, block]. `slices` is where this rank's part of each chunk starts. Loads may start mid-chunk."""
    chunk, block = np.divmod(np.arange(pages.shape[1]) + first_block % blocks_per_chunk, blocks_per_chunk)
    layer_starts = (np.cumsum(page_bytes) - page_bytes) * blocks_per_chunk
    host = (np.array(slices, np.int64)[chunk] + layer_starts[:, None] + block * page_bytes[:, None]).ravel()
    device, sizes = pages.ravel(), np.repeat(page_bytes, pages.shape[1])
    follows = (np.diff(device) == sizes[:-1]) & (np.diff(host) == sizes[:-1])
    follows[pages.shape[1] - 1 :: pages.shape[1]] = False  # layers may be separate allocations
    starts = np.flatnonzero(np.concatenate(([True], ~follows)))
    return CopyPlan(device[starts], host[starts], np.add.reduceat(sizes, starts))


def split_at_pieces(plan: CopyPlan, arena_address: int) -> CopyPlan:
    """Cuts each copy wherever it would cross from one piece of the arena into the next."""
    offsets = plan.host - arena_address
    first_piece = offsets // PIECE_BYTES
    counts = (offsets + plan.sizes - 1) // PIECE_BYTES - first_piece + 1
    if (counts == 1).all():
        return plan
    # From here on, each array has one entry for each part of a copy.
    copy = np.repeat(np.arange(len(counts)), counts)
    parts_before = np.cumsum(counts) - counts
    piece = first_piece[copy] + np.arange(len(copy)) - parts_before[copy]
    starts = np.maximum(offsets[copy], piece * PIECE_BYTES)
    ends = np.minimum(offsets[copy] + plan.sizes[copy], (piece + 1) * PIECE_BYTES)
    return CopyPlan(plan.device[copy] + starts - offsets[copy], arena_address + starts, ends - starts)
