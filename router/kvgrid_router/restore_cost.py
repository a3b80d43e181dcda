"""Predicts how each candidate's shard would get the engine to the end of the cached prefix, and how long that takes.

It makes the choice of `policy/restore_plan.py` for all candidates at once: restore, recompute, or split. For that it
takes each source's chunks to be spread evenly over the prefix.
"""

from typing import NamedTuple

import numpy as np

from kvgrid_cache.index.feed import READ_SOURCES, SHARED
from kvgrid_cache.policy.restore_costs import MAX_CONCURRENT_REQUESTS, MIN_SPLIT_GAIN, split_overhead_s
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.cached_prefix import CachedPrefix
from kvgrid_router.lineup import Lineup
from kvgrid_router.loads import Counts, Loads, Seconds

_SHARED_ROW = READ_SOURCES.index(SHARED)


class Span(NamedTuple):
    """The part of a prefix that the engines lack, in chunks."""

    starts: Counts
    """By candidate."""
    end: int
    chunk_tokens: int
    chunk_bytes: int


class Restores(NamedTuple):
    """By candidate: what it takes to bring a span into the engine."""

    total_s: Seconds
    engine_s: Seconds
    """The part for which the engine computes or loads, and so delays its other requests."""
    reads_s: Seconds
    """A row for each of `READ_SOURCES`: for how long it delays the node's other restores."""


def predict_restores(
    span: Span, prefix: CachedPrefix, lineup: Lineup, loads: Loads, *, may_split: bool, always: bool
) -> Restores:
    """With `always`, whatever is stored is restored, even if that is slower."""
    prefill = lineup.prefill
    start_tokens = span.starts * float(span.chunk_tokens)
    end_tokens = span.end * span.chunk_tokens
    all_computed_s = _compute_s(prefill, start_tokens, end_tokens - start_tokens)
    stored_chunks = np.maximum(prefix.stored_chunks - span.starts, 0) * lineup.has_shard
    if not np.count_nonzero(stored_chunks):
        return Restores(all_computed_s, all_computed_s, np.zeros_like(loads.reads_s))

    chunks_by_source = prefix.chunks_to_read(span.starts)
    if lineup.has_shared_tier:
        stored_chunks *= lineup.reads_shared_tier[lineup.nodes] | (chunks_by_source[_SHARED_ROW] == 0)
    stored_tokens = stored_chunks * float(span.chunk_tokens)
    recompute_s = _compute_s(prefill, start_tokens, stored_tokens)
    reads_s = chunks_by_source * lineup.s_per_byte.take(lineup.nodes, axis=1) * span.chunk_bytes
    waits_s = loads.reads_s * (chunks_by_source > 0)
    load_s = stored_chunks * (span.chunk_bytes * lineup.load_s_per_byte)
    restore_s = np.maximum((waits_s + reads_s).max(axis=0), load_s)  # the sources and the copy overlap

    # Computing delays the engine's other requests too, and the shard counts that.
    delayed_requests = 1 + np.minimum(loads.active, MAX_CONCURRENT_REQUESTS)
    recompute_cost = delayed_requests * recompute_s
    restores = always | (restore_s <= recompute_cost)
    restores &= stored_chunks > 0
    restored_share = restores.astype(np.float64)
    total_s = np.where(restores, restore_s, recompute_s)
    engine_s = np.where(restores, load_s, recompute_s)

    if may_split and not always:
        divisor = np.maximum(stored_tokens, 1)
        read_s_per_token = (restore_s - waits_s.max(axis=0)) / divisor
        front_tokens = _split_point(prefill, start_tokens, restore_s, read_s_per_token)
        split_s = _compute_s(prefill, start_tokens, front_tokens) + split_overhead_s(prefill)
        splits = delayed_requests * split_s < (1 - MIN_SPLIT_GAIN) * np.minimum(restore_s, recompute_cost)
        np.copyto(restored_share, 1 - front_tokens / divisor, where=splits)
        np.copyto(total_s, split_s, where=splits)
        np.copyto(engine_s, split_s, where=splits)

    unstored_s = all_computed_s - recompute_s
    return Restores(total_s + unstored_s, engine_s + unstored_s, reads_s * restored_share)


def _compute_s(prefill: PrefillCost, starts: Seconds, tokens: Seconds) -> Seconds:
    """`PrefillCost.seconds` for arrays."""
    return tokens * (_first_token_s(prefill, starts) + _growth_s(prefill) * tokens)


def _first_token_s(prefill: PrefillCost, starts: Seconds) -> Seconds:
    return prefill.seconds_per_token + 2 * _growth_s(prefill) * starts


def _growth_s(prefill: PrefillCost) -> float:
    """Prefill time is quadratic in the number of tokens, and this is the factor of the square."""
    return prefill.seconds_per_token / (2 * prefill.doubling_tokens)


def _split_point(prefill: PrefillCost, starts: Seconds, restore_s: Seconds, read_s_per_token: Seconds) -> Seconds:
    """How many tokens the engine computes until the rest has arrived. It is the root of a quadratic equation."""
    linear = _first_token_s(prefill, starts) + read_s_per_token
    tokens: Seconds = 2 * restore_s / (linear + np.sqrt(linear**2 + 4 * _growth_s(prefill) * restore_s))
    return tokens
