"""One request of a trace, the ids of its blocks, and its reshaping to other lengths and block sizes."""

from bisect import bisect_left
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

BlockIds = NDArray[np.uint64]

# The constants of SplitMix64.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = np.uint64(31)


class Request(NamedTuple):
    """Describes a request by its lengths and its block ids. It has no text."""

    prompt_tokens: int
    output_tokens: int
    blocks: BlockIds
    """Each id names the whole prefix up to the end of its block. A partial last block may lack one."""
    block_tokens: int
    at_s: float = 0.0
    session: str | None = None

    def tokens_in(self, blocks: int) -> int:
        """The number of prompt tokens in the first `blocks` blocks."""
        return min(blocks * self.block_tokens, self.prompt_tokens)

    def leading_blocks_in(self, held: Container[int]) -> int:
        """This is a binary search, so `held` must have the whole prefix of each block that it has."""
        return bisect_left(self.blocks, True, key=lambda block: int(block) not in held)


def blocks_covering(tokens: int, block_tokens: int) -> int:
    """The number of blocks that so many tokens take, a partial last block included."""
    return (tokens + block_tokens - 1) // block_tokens


def seed_of(*names: object) -> int:
    """A hash of 64 bits that is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(names).encode())


def hash_with_position(values: BlockIds, seed: int = 0) -> BlockIds:
    """Hashes each value together with its position and the seed, by the SplitMix64 finaliser."""
    positions = np.arange(1, len(values) + 1, dtype=np.uint64)
    mixed: BlockIds = values ^ (positions * _GOLDEN_GAMMA + np.uint64(seed))
    for shift, factor in _MIX_ROUNDS:
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    mixed ^= mixed >> _LAST_SHIFT
    return mixed


def chained_ids(ids: ArrayLike, scope: int) -> BlockIds:
    """Ids that name whole prefixes. Two are equal only if the scopes are, and all the given ids up to there are."""
    hashed = hash_with_position(np.asarray(ids, np.uint64))
    return np.cumsum(hash_with_position(hashed, scope), dtype=np.uint64)


def reshape(request: Request, scale: float, block_tokens: int) -> Request:
    """Multiplies the lengths by `scale` and cuts new blocks. Prompts share the same fraction as before."""
    if scale == 1 and block_tokens == request.block_tokens:
        return request
    prompt_tokens = max(1, int(request.prompt_tokens * scale))
    # Each new block derives its id from the old block in which it ends.
    unscaled_ends = np.arange(block_tokens, prompt_tokens + 1, block_tokens) / scale
    old_indexes = np.ceil(unscaled_ends / request.block_tokens).astype(np.intp) - 1
    old_ids = request.blocks[old_indexes[old_indexes < len(request.blocks)]]
    return request._replace(
        prompt_tokens=prompt_tokens,
        output_tokens=round(request.output_tokens * scale),
        blocks=hash_with_position(old_ids),
        block_tokens=block_tokens,
    )
