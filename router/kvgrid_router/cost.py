"""Predicts each replica's time to first token for a prompt: queue, then restore, then the remaining prefill.

Each figure is an array with an item for every candidate, so that a decision takes no Python step for each of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvgrid_cache.index.feed import READ_SOURCES, ReadTimes
from kvgrid_router.cached_prefix import CachedPrefix
from kvgrid_router.lineup import Candidate as Candidate
from kvgrid_router.lineup import Lineup
from kvgrid_router.loads import Counts, Loads, Seconds
from kvgrid_router.restore_cost import Restores, Span, predict_restores


@dataclass(frozen=True, slots=True)
class Prompt:
    """What the router knows of a request. Of one that the gateway has not tokenised, `tokens` is only a guess."""

    tokens: int
    keys: Sequence[bytes] = ()
    """One chunk key for each depth."""
    chunk_tokens: int = 1
    chunk_bytes: int = 0
    """The bytes that a restore moves for each key. It is 0 for a model that bypasses the cache."""
    block_hashes: Sequence[bytes] = ()
    """These are finer than the keys, so that a chat shorter than a chunk is still recognised."""
    session: str | None = None
    block_tokens: int = 16
    may_split: bool = False
    """Whether the engine can compute the front of the prefix while its tail is restored."""


class Estimate(NamedTuple):
    """What a prompt would cost on one replica, without the replica's queue."""

    replica: str
    node: str
    hbm_chunks: int
    restore_s: float
    """To get from the end of the HBM hit to the end of the cached prefix, with the wait behind other restores."""
    prefill_s: float
    """To compute the tokens after the cached prefix."""
    engine_s: float
    """For how much of these two the engine is busy."""
    reads_s: ReadTimes
    """For how long the restore keeps the node's drives and links busy."""


class Forecast(NamedTuple):
    """What a prompt would cost on each candidate. `Estimate` explains the members."""

    cached_chunks: int
    """The longest prefix that is held anywhere, or is being computed."""
    candidates: Sequence[Candidate]
    index_of: Mapping[str, int]
    """By replica: its index in `candidates` and in the arrays."""
    hbm_chunks: Counts
    restores: Restores
    prefill_s: Seconds

    @property
    def estimates(self) -> list[Estimate]:
        return [self._estimate(index) for index in range(len(self.candidates))]

    def estimate_for(self, replica: str) -> Estimate | None:
        index = self.index_of.get(replica)
        return None if index is None else self._estimate(index)

    def _estimate(self, index: int) -> Estimate:
        prefill_s = float(self.prefill_s[index])
        return Estimate(
            *self.candidates[index],
            hbm_chunks=int(self.hbm_chunks[index]),
            restore_s=float(self.restores.total_s[index]),
            prefill_s=prefill_s,
            engine_s=float(self.restores.engine_s[index]) + prefill_s,
            reads_s=tuple(self.restores.reads_s[:, index].tolist()),
        )


_NO_SECONDS = np.zeros(0)
_NO_RESTORES = Restores(_NO_SECONDS, _NO_SECONDS, np.zeros((len(READ_SOURCES), 0)))
NO_FORECAST = Forecast(0, [], {}, np.zeros(0, np.intp), _NO_RESTORES, _NO_SECONDS)


def forecast(
    prompt: Prompt, prefix: CachedPrefix, lineup: Lineup, loads: Loads, computing: Mapping[bytes, str], always: bool
) -> Forecast:
    """`computing` names the replica that was just sent a chunk. With `always`, a restore is taken even if slower."""
    hbm_chunks = prefix.hbm_chunks

    # The cached prefix is extended by the chunks that one replica is about to compute.
    cached_chunks = prefix.chunks
    computing_replica = computing.get(prompt.keys[cached_chunks]) if cached_chunks < len(prompt.keys) else None
    if computing_replica is not None:
        cached_chunks = _end_of_computing(prompt.keys, cached_chunks, computing, computing_replica)
        if computing_replica in lineup.index_of:
            hbm_chunks = hbm_chunks.copy()
            hbm_chunks[lineup.index_of[computing_replica]] = cached_chunks

    span = Span(hbm_chunks, cached_chunks, prompt.chunk_tokens, prompt.chunk_bytes)
    restores = predict_restores(span, prefix, lineup, loads, may_split=prompt.may_split, always=always)
    prefill_s = np.full(len(hbm_chunks), lineup.prefill.seconds(cached_chunks * prompt.chunk_tokens, prompt.tokens))
    return Forecast(cached_chunks, lineup.candidates, lineup.index_of, hbm_chunks, restores, prefill_s)


def _end_of_computing(keys: Sequence[bytes], start: int, computing: Mapping[bytes, str], replica: str) -> int:
    """The first depth, from `start` on, whose chunk `replica` is not about to compute."""
    end = start
    while end < len(keys) and computing.get(keys[end]) == replica:
        end += 1
    return end
