"""The hit rate of an LRU cache at every capacity, from one pass over a trace.

LRU keeps a stack of blocks, and a cache of any capacity holds its top. A request puts its prefix on top, head first, as
one layer, and takes those blocks from the heads of older layers. So a block's distance from the top is the size of the
layers above its own, plus its place in that one. It hits in every cache that is larger than this distance.
"""

import numpy as np
from numpy.typing import NDArray

from kvgrid.tools.traces.request import Ids, Request

_FEWEST_LAYERS = 1024


class _Layers:
    """The sizes of the layers, oldest first, in a Fenwick tree."""

    def __init__(self, sizes: list[int], room: int) -> None:
        self.sizes, self.total = [0] * len(sizes), 0
        self._tree = [0] * (room + 1)
        for layer, size in enumerate(sizes):
            self.add(layer, size)

    @property
    def is_full(self) -> bool:
        return len(self.sizes) == len(self._tree) - 1

    def push(self, size: int) -> int:
        self.sizes.append(0)
        self.add(len(self.sizes) - 1, size)
        return len(self.sizes) - 1

    def add(self, layer: int, change: int) -> None:
        self.sizes[layer] += change
        self.total += change
        node = layer + 1
        while node < len(self._tree):
            self._tree[node] += change
            node += node & -node

    def above(self, layer: int) -> int:
        node, rest = layer + 1, self.total
        while node:
            rest -= self._tree[node]
            node &= node - 1
        return rest


class Reuse:
    """All requests must have the same block size."""

    def __init__(self) -> None:
        self.requests = self.prompt_tokens = self.output_tokens = self.longest_prompt = 0
        self._by_head: dict[int, tuple[int, Ids]] = {}
        """Each layer's number and blocks, by its first block."""
        self._layers = _Layers([], _FEWEST_LAYERS)
        self._tokens_at = np.zeros(0, np.int64)
        """Reused tokens, by their block's distance from the top."""

    @property
    def distinct_blocks(self) -> int:
        return self._layers.total

    def add(self, request: Request) -> int:
        """Returns the tokens that a cache without limit would have had."""
        self.requests += 1
        self.prompt_tokens += request.prompt_tokens
        self.output_tokens += request.output_tokens
        self.longest_prompt = max(self.longest_prompt, request.prompt_tokens)
        if self._layers.is_full:
            self._drop_empty_layers()
        if len(self._tokens_at) < self.distinct_blocks:
            self._tokens_at = np.pad(self._tokens_at, (0, 2 * self.distinct_blocks - len(self._tokens_at)))
        blocks, seen, taken = request.blocks, 0, []
        while seen < len(blocks) and (found := self._by_head.pop(int(blocks[seen]), None)):
            layer, held = found
            overlap = min(len(held), len(blocks) - seen)
            count = int(np.count_nonzero(held[:overlap] == blocks[seen : seen + overlap]))
            if count < len(held):
                self._by_head[int(held[count])] = layer, held[count:].copy()
            seen += count
            distance = self._layers.above(layer)
            self._tokens_at[distance : distance + count] += request.block_tokens
            self._tokens_at[distance + count - 1] -= seen * request.block_tokens - request.tokens_in(seen)
            taken.append((layer, count))
        for layer, count in taken:
            self._layers.add(layer, -count)
        if len(blocks):
            self._by_head[int(blocks[0])] = self._layers.push(len(blocks)), blocks
        return request.tokens_in(seen)

    def hit_rates(self) -> NDArray[np.float64]:
        """At each capacity in blocks, from none to all that the trace has."""
        hits = np.zeros(self.distinct_blocks + 1)
        counted = self._tokens_at[: self.distinct_blocks]
        hits[1 : len(counted) + 1] = counted
        return np.cumsum(hits) / max(1, self.prompt_tokens)

    def _drop_empty_layers(self) -> None:
        """Keeps memory to the number of distinct blocks, however many requests there are."""
        kept = [blocks for _, blocks in sorted(self._by_head.values(), key=lambda entry: entry[0])]
        self._by_head = {int(blocks[0]): (layer, blocks) for layer, blocks in enumerate(kept)}
        self._layers = _Layers([len(blocks) for blocks in kept], max(_FEWEST_LAYERS, 2 * len(kept)))
