"""The hit rate of an LRU cache at every capacity, from one pass over a trace.

LRU keeps a stack of blocks, and a cache of any capacity holds its top. A request puts its prefix on top, head first, as
one layer, and takes those blocks from the heads of older layers. So a block's distance from the top is the size of the
layers above its own, plus its place in that one. It hits in every cache that is larger than this distance.
"""

import numpy as np
from numpy.typing import NDArray

from kvgrid.tools.traces.request import BlockIds, Request

_MIN_LAYER_CAPACITY = 1024

_Layer = tuple[int, BlockIds]
"""A layer's number and its blocks. One is made for each layer that a request touches, so it is a plain tuple."""


class _LayerSizes:
    """Sums the sizes of the layers above a given one in logarithmic time, with a Fenwick tree. Layer 0 is oldest."""

    def __init__(self, sizes: list[int], capacity: int) -> None:
        self.total = 0
        self._count = 0
        self._tree = [0] * (capacity + 1)
        for size in sizes:
            self.push(size)

    @property
    def is_full(self) -> bool:
        return self._count == len(self._tree) - 1

    def push(self, size: int) -> int:
        """Adds a layer on top, and returns its number."""
        layer = self._count
        self._count += 1
        self.resize(layer, size)
        return layer

    def resize(self, layer: int, change: int) -> None:
        self.total += change
        node = layer + 1
        while node < len(self._tree):
            self._tree[node] += change
            node += node & -node

    def blocks_above(self, layer: int) -> int:
        blocks = self.total
        node = layer + 1
        while node:
            blocks -= self._tree[node]
            node &= node - 1
        return blocks


class ReuseTracker:
    """Counts how much of each prompt was sent before, and how large an LRU cache must be to still hold it.

    All requests must have the same block size.
    """

    def __init__(self) -> None:
        self.requests = 0
        self.prompt_tokens = 0
        self.output_tokens = 0
        self.longest_prompt = 0
        self._layer_by_first_block: dict[int, _Layer] = {}
        self._layer_sizes = _LayerSizes([], _MIN_LAYER_CAPACITY)
        self._tokens_by_distance = np.zeros(0, np.int64)
        """Reused tokens, by their block's distance from the top."""

    @property
    def distinct_blocks(self) -> int:
        return self._layer_sizes.total

    def add(self, request: Request) -> int:
        """Returns the number of tokens that a cache without limit would have hit."""
        self.requests += 1
        self.prompt_tokens += request.prompt_tokens
        self.output_tokens += request.output_tokens
        self.longest_prompt = max(self.longest_prompt, request.prompt_tokens)
        self._make_room()
        matched = self._take_from_older_layers(request)
        blocks = request.blocks
        if len(blocks):
            layer = self._layer_sizes.push(len(blocks))
            self._layer_by_first_block[int(blocks[0])] = (layer, blocks)
        return request.tokens_in(matched)

    def hit_rates(self) -> NDArray[np.float64]:
        """The hit rate at each capacity in blocks, from 0 to `distinct_blocks`."""
        added_hits = np.zeros(self.distinct_blocks + 1)
        tokens_by_distance = self._tokens_by_distance[: self.distinct_blocks]
        added_hits[1 : len(tokens_by_distance) + 1] = tokens_by_distance
        return np.cumsum(added_hits) / max(1, self.prompt_tokens)

    def _take_from_older_layers(self, request: Request) -> int:
        """Takes the request's leading blocks out of the stack, and records their distances. Returns their number."""
        blocks = request.blocks
        matched = 0
        taken_by_layer = []
        while matched < len(blocks):
            found = self._layer_by_first_block.pop(int(blocks[matched]), None)
            if found is None:
                break
            layer, layer_blocks = found
            overlap = min(len(layer_blocks), len(blocks) - matched)
            # Ids name whole prefixes, so the equal ones are the leading ones.
            taken = int(np.count_nonzero(layer_blocks[:overlap] == blocks[matched : matched + overlap]))
            if taken < len(layer_blocks):
                self._layer_by_first_block[int(layer_blocks[taken])] = (layer, layer_blocks[taken:].copy())
            matched += taken
            taken_by_layer.append((layer, taken))

            distance = self._layer_sizes.blocks_above(layer)
            self._tokens_by_distance[distance : distance + taken] += request.block_tokens
            missing_from_last_block = matched * request.block_tokens - request.tokens_in(matched)
            if missing_from_last_block:
                self._tokens_by_distance[distance + taken - 1] -= missing_from_last_block
        # The layers shrink last, so that every distance is that of the stack as the request found it.
        for layer, taken in taken_by_layer:
            self._layer_sizes.resize(layer, -taken)
        return matched

    def _make_room(self) -> None:
        if self._layer_sizes.is_full:
            self._drop_empty_layers()
        if len(self._tokens_by_distance) < self.distinct_blocks:
            padding = 2 * self.distinct_blocks - len(self._tokens_by_distance)
            self._tokens_by_distance = np.pad(self._tokens_by_distance, (0, padding))

    def _drop_empty_layers(self) -> None:
        """Bounds memory by the number of distinct blocks, however many requests there are."""
        oldest_first = sorted(self._layer_by_first_block.values(), key=lambda layer: layer[0])
        layers = [blocks for _, blocks in oldest_first]
        self._layer_by_first_block = {int(blocks[0]): (layer, blocks) for layer, blocks in enumerate(layers)}
        sizes = [len(blocks) for blocks in layers]
        self._layer_sizes = _LayerSizes(sizes, capacity=max(_MIN_LAYER_CAPACITY, 2 * len(layers)))
