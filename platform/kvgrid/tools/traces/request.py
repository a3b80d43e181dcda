"""One request of a trace, and its reshaping to other lengths and block sizes."""

from bisect import bisect_left
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.uint64]
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Request(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    blocks: Ids
    """Each id names the whole prefix up to the end of its block. A partial last block may lack one."""
    block_tokens: int
    at_s: float = 0.0
    session: str | None = None

    def tokens_in(self, blocks: int) -> int:
        return min(blocks * self.block_tokens, self.prompt_tokens)

    def leading_blocks_in(self, held: Container[int]) -> int:
        """`held` must have the whole prefix of each block that it has."""
        return bisect_left(self.blocks, True, key=lambda block: int(block) not in held)


def seed_of(*names: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(names).encode())


def scatter(values: Ids, seed: int = 0) -> Ids:
    """Hashes each value together with its position, by the SplitMix64 finaliser."""
    mixed: Ids = values ^ (np.arange(1, len(values) + 1, dtype=np.uint64) * _GOLDEN + np.uint64(seed))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def chain(ids: ArrayLike, scope: int) -> Ids:
    """Ids that are equal only where the scope and all the given ids up to there are."""
    return np.cumsum(scatter(scatter(np.asarray(ids, np.uint64)), scope), dtype=np.uint64)


def reshape(request: Request, scale: float, block_tokens: int) -> Request:
    """Multiplies the lengths by `scale` and cuts new blocks. Prompts share the same fraction as before."""
    if scale == 1 and block_tokens == request.block_tokens:
        return request
    tokens = max(1, int(request.prompt_tokens * scale))
    ends = np.arange(block_tokens, tokens + 1, block_tokens) / scale
    sources = np.ceil(ends / request.block_tokens).astype(np.intp) - 1
    blocks = scatter(request.blocks[sources[sources < len(request.blocks)]])
    outputs = round(request.output_tokens * scale)
    return request._replace(prompt_tokens=tokens, output_tokens=outputs, blocks=blocks, block_tokens=block_tokens)
