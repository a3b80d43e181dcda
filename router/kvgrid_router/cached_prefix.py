"""Where a prompt's leading chunks lie, as each candidate sees them."""

from collections.abc import Sequence

import numpy as np

from kvgrid_cache.index.mirror import Mirror
from kvgrid_router.lineup import Lineup
from kvgrid_router.loads import Counts

_WORD_BITS = 64


class CachedPrefix:
    """Counts a prompt's chunks by where they are, with no Python step for each chunk or each candidate.

    The index does not list the shared tier. Every chunk is written there, and it outlasts the other tiers. So it is
    taken to hold the prefix up to the deepest chunk that is known to have been computed.
    """

    def __init__(self, keys: Sequence[bytes], mirror: Mirror, lineup: Lineup, routed_chunks: int | None) -> None:
        """`routed_chunks` were computed for earlier requests. It is None if no node has a shared tier."""
        self._lineup = lineup
        columns = (len(keys) // _WORD_BITS + 1) * _WORD_BITS  # whole words, and at least one column that nobody holds
        bits = mirror.holders_of_all(keys, columns)
        held = bits.take(lineup.holder_rows, axis=0)
        held &= lineup.holder_bits
        engines = len(lineup.candidates)
        self.hbm_chunks: Counts = held[:engines].view(np.bool_).argmin(axis=1)
        """By candidate: how many leading chunks its engine holds."""

        self._in_shards = held[engines:]
        """It becomes the table of `Lineup.count_rows`, in which an item is not 0 if the chunk is held there."""
        on_node = self._in_shards[lineup.node_count :]
        on_node |= self._in_shards[: lineup.node_count]
        on_node[-1] = on_node.max(axis=0)  # in place of the nodes without a shard, which restore nothing
        is_indexed = bits.max(axis=0)
        if routed_chunks is None:
            self.chunks = int(is_indexed.argmin())
            """The leading chunks that are held anywhere."""
            self.stored_chunks = int(on_node[-1].argmin())
            """Those of them that a shard can get."""
        else:
            (indexed_depths,) = is_indexed.nonzero()
            self.chunks = max(routed_chunks, int(indexed_depths[-1]) + 1 if len(indexed_depths) else 0)
            self.stored_chunks = self.chunks

    def chunks_to_read(self, starts: Counts) -> Counts:
        """By source and candidate: how many of the stored chunks, from the candidate's start on, come from there."""
        self._in_shards[:, self.stored_chunks :] = 0
        words = np.packbits(self._in_shards, axis=1, bitorder="little").view("<u8")
        counts = np.bitwise_count(words).cumsum(axis=1, dtype=np.intp)
        in_later_words = counts[:, -1:] - counts
        first_words = self._lineup.count_rows * words.shape[1] + starts // _WORD_BITS
        in_first_words = np.bitwise_count(words.take(first_words) >> (starts & _WORD_BITS - 1).view(np.uint64))
        in_dram, on_node, in_pool = in_first_words + in_later_words.take(first_words)
        stored = np.maximum(self.stored_chunks - starts, 0)
        return np.array([on_node - in_dram, in_pool - on_node, stored - in_pool])
