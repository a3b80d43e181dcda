"""Where a prompt's leading chunks lie, as each candidate sees them."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.index.holder_table import HolderBits
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router.lineup import SAMPLE_COLUMNS, Lineup
from kvgrid_router.loads import Counts

_MAX_SAMPLES = SAMPLE_COLUMNS - 1
"""They leave a last column that nobody holds."""


class _Samples(NamedTuple):
    """Some of a prompt's chunks, and who holds them."""

    depths: list[int]
    bits: HolderBits
    indexed_chunks: int
    """Where the prefix that the index shows ends. Its last chunk is one of the samples."""


class CachedPrefix:
    """Counts a prompt's chunks by where they are, with no Python step for each candidate.

    Of a long prompt it looks up only evenly spaced samples, and searches for the last chunk that is held. So its work
    hardly grows with the prompt. A shorter hit that ends between two samples counts up to the earlier one.

    The index does not list the shared tier. Every chunk is written there, and it outlasts the other tiers. So it is
    taken to hold the prefix up to the deepest chunk that is known to have been computed.
    """

    def __init__(self, keys: Sequence[bytes], mirror: Mirror, lineup: Lineup, routed_chunks: int | None) -> None:
        """`routed_chunks` were computed for earlier requests. It is None if no node has a shared tier."""
        self._lineup = lineup
        depths, bits, indexed_chunks = _sample(keys, mirror, may_have_gaps=routed_chunks is not None)
        self._ends = np.array([-1, *depths]) + 1
        """Item `n` is the number of chunks that the first `n` samples stand for."""
        held = bits.take(lineup.holder_rows, axis=0)
        held &= lineup.holder_bits
        engines = len(lineup.candidates)
        self.hbm_chunks: Counts = self._ends.take(held[:engines].view(np.bool_).argmin(axis=1))
        """By candidate: how many leading chunks its engine holds."""

        self._in_shards = held[engines:]
        """It becomes the table of `Lineup.count_rows`, in which an item is not 0 if the sample is held there."""
        on_node = self._in_shards[lineup.node_count :]
        on_node |= self._in_shards[: lineup.node_count]
        on_node[-1] = on_node.max(axis=0)  # in place of the nodes without a shard, which restore nothing
        self.chunks = max(indexed_chunks, routed_chunks or 0)
        """The leading chunks that are held anywhere."""
        self.stored_chunks = int(self._ends[on_node[-1].argmin()]) if routed_chunks is None else self.chunks
        """Those of them that a shard can get."""

    def chunks_to_read(self, starts: Counts) -> NDArray[np.floating]:
        """By source and candidate: how many of the stored chunks, from the candidate's start on, come from there."""
        sample_ends = self._ends[1:]
        stored_samples = sample_ends.searchsorted(self.stored_chunks, "right")
        skipped_samples = sample_ends.searchsorted(starts, "right")
        self._in_shards[:, stored_samples:] = 0
        words = np.packbits(self._in_shards.ravel(), bitorder="little").view("<u8")
        wanted_words = words.take(self._lineup.count_rows) >> skipped_samples.view(np.uint64)
        in_dram, on_node, in_pool = np.bitwise_count(wanted_words)
        wanted_samples = np.maximum(stored_samples - skipped_samples, 1)
        chunks_per_sample = np.maximum(self.stored_chunks - starts, 0) / wanted_samples
        samples = np.array([on_node - in_dram, in_pool - on_node, wanted_samples - in_pool])
        chunks: NDArray[np.floating] = samples * chunks_per_sample
        return chunks


def _sample(keys: Sequence[bytes], mirror: Mirror, may_have_gaps: bool) -> _Samples:
    count = min(len(keys), _MAX_SAMPLES)
    depths = (np.arange(count) * (len(keys) - 1) // max(1, count - 1)).tolist()
    bits = mirror.holders_of_all([keys[depth] for depth in depths], SAMPLE_COLUMNS)
    is_indexed = bits.max(axis=0)
    if may_have_gaps:
        (indexed_samples,) = is_indexed.nonzero()
        next_sample = int(indexed_samples[-1]) + 1 if len(indexed_samples) else 0
    else:
        next_sample = int(is_indexed.argmin())
    end = depths[next_sample - 1] + 1 if next_sample else 0
    if next_sample == count:
        return _Samples(depths, bits, end)

    exact_end = bisect_left(keys, True, end, depths[next_sample], key=lambda key: not mirror.holders(key))
    if exact_end > end:  # the last chunk that is held takes the place of the first sample that is not
        depths[next_sample] = exact_end - 1
        holders = mirror.holders(keys[exact_end - 1])
        bits[:, next_sample] = np.frombuffer(holders.to_bytes(len(bits), "little"), np.uint8)
    return _Samples(depths, bits, exact_end)
