"""Where a prompt's leading chunks lie, as each candidate sees them."""

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.index.holder_table import HolderBits
from kvgrid_router.lineup import Counts, Lineup

_Table = NDArray[np.uint8]
"""A row for each holder or node, and a column for each chunk. An item is not 0 if the chunk is held there."""

_WORD_BITS = 64


class CachedPrefix:
    """Counts a prompt's chunks by where they are, with no Python step for each chunk or each candidate.

    The index does not list the shared tier. Every chunk is written there, and it outlasts the other tiers. So it is
    taken to hold the prefix up to the deepest chunk that is known to have been computed.
    """

    def __init__(self, bits: HolderBits, lineup: Lineup, routed_chunks: int | None) -> None:
        """`routed_chunks` were computed for earlier requests. It is None if no node has a shared tier."""
        self._lineup = lineup
        columns = (len(bits) // _WORD_BITS + 1) * _WORD_BITS  # whole words, and at least one column that nobody holds
        by_chunk = bits.astype("<u8", copy=False).view(np.uint8)
        self._by_byte = np.zeros((by_chunk.shape[1], columns), np.uint8)
        """Row `n` has the bits of holders `8n` to `8n + 7`."""
        self._by_byte[:, : len(bits)] = by_chunk.T

        self.hbm_chunks: Counts = (self._held_by(lineup.hbm_holders) == 0).argmax(axis=1)
        """By candidate: how many leading chunks its engine holds."""
        self._in_dram = self._held_by(lineup.dram_holders)
        self._on_node = self._in_dram | self._held_by(lineup.disk_holders)
        self._in_pool = self._on_node.max(axis=0, keepdims=True)
        is_indexed = self._by_byte.max(axis=0)
        if routed_chunks is None:
            self.chunks = int(is_indexed.argmin())
            """The leading chunks that are held anywhere."""
            self.stored_chunks = int(self._in_pool.argmin())
            """Those of them that a shard can get."""
        else:
            indexed_depths = np.flatnonzero(is_indexed)
            self.chunks = max(routed_chunks, int(indexed_depths[-1]) + 1 if len(indexed_depths) else 0)
            self.stored_chunks = self.chunks

    def chunks_to_read(self, starts: Counts) -> Counts:
        """By source and candidate: how many of the stored chunks, from the candidate's start on, come from there."""
        table = np.concatenate([self._in_dram, self._on_node, self._in_pool])
        table[:, self.stored_chunks :] = 0
        words = np.packbits(table, axis=1, bitorder="little").view("<u8").T
        nodes = self._lineup.nodes
        rows = np.concatenate([nodes, nodes + len(self._in_dram), np.full(len(nodes), len(table) - 1)])
        word_starts = np.arange(0, table.shape[1], _WORD_BITS)
        skipped_bits = np.maximum(starts - word_starts[:, None], 0).astype(np.uint64)  # 64 or more leave nothing
        by_word = words.take(rows, axis=1).reshape(len(words), 3, len(nodes)) >> skipped_bits[:, None]
        in_dram, on_node, in_pool = np.bitwise_count(by_word).sum(axis=0, dtype=np.intp)
        stored = np.maximum(self.stored_chunks - starts, 0)
        return np.array([on_node - in_dram, in_pool - on_node, stored - in_pool])

    def _held_by(self, holders: Counts) -> _Table:
        table: _Table = self._by_byte.take(holders >> 3, axis=0)
        table &= (1 << (holders & 7)).astype(np.uint8)[:, None]
        return table
