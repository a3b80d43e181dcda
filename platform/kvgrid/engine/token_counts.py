"""Counts where a prompt's tokens came from: the hits by tier, and the misses by reason."""

import math
from collections import Counter
from typing import NamedTuple

from kvgrid.engine.prompts import AdmittedPrompt, Hits
from kvgrid.messages import Geometry
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Shortfall, Staged

NEW = "new"
EVICTED = "evicted"
BYPASSED = "bypassed"
NO_STATE = "no_state"
SHARD_UNAVAILABLE = str(Shortfall.SHARD_UNAVAILABLE)
MISS_REASONS = (NEW, EVICTED, BYPASSED, NO_STATE, *map(str, Shortfall))
"""docs/api.md says what each means."""
_NEAREST_FIRST = list(Tier)


class TokenCounts(NamedTuple):
    """Prompt tokens by where they came from. The two counters together count every token once."""

    cached: Counter[str]
    """By tier."""
    missed: Counter[str]
    """By one of `MISS_REASONS`."""


class _MissRange(NamedTuple):
    """Gives one reason to the missed tokens from the end of the range before it."""

    end: int
    reason: str


def count_tokens(prompt: AdmittedPrompt, geometry: Geometry | None) -> TokenCounts:
    hits = prompt.hits or Hits(hbm=0, loaded=0)
    staged = prompt.staged
    cached: Counter[str] = Counter({Tier.HBM: hits.hbm - prompt.front_within(hits.hbm)})
    missed: Counter[str] = Counter({Shortfall.SPLIT: prompt.front_within(hits.total)})
    if geometry is None:  # vLLM's own connector has loaded these, and does not say from which of its tiers
        cached[Tier.DRAM] = hits.loaded
    if prompt.too_short and prompt.may_hit:
        miss_ranges = [_MissRange(prompt.tokens, NEW)]
    elif staged is None or geometry is None or not prompt.may_hit:
        asked_shard = prompt.cache_params is not None and prompt.may_hit
        miss_ranges = [_MissRange(prompt.tokens, SHARD_UNAVAILABLE if asked_shard else BYPASSED)]
    else:
        cached.update(_loaded_by_tier(staged, geometry, hits.hbm, hits.total))
        loaded_front = range(max(hits.hbm, prompt.front.start), min(hits.total, prompt.front.stop))
        if loaded_front:
            cached.subtract(_loaded_by_tier(staged, geometry, loaded_front.start, loaded_front.stop))
        miss_ranges = _miss_ranges(prompt.tokens, hits, staged, geometry)

    counted = hits.total
    for end, reason in miss_ranges:
        missed[reason] += max(0, end - counted)
        counted = max(counted, end)
    return TokenCounts(+cached, +missed)  # the plus drops counts of zero


def shortfall(prompt: AdmittedPrompt) -> str | None:
    """Why the prompt got less than the cache held for it, if it did."""
    if prompt.cache_params is None:
        return None
    return prompt.staged.shortfall if prompt.staged else SHARD_UNAVAILABLE


def _miss_ranges(tokens: int, hits: Hits, staged: Staged, geometry: Geometry) -> list[_MissRange]:
    groups = geometry.groups
    # The engine computes the block with the last token even if the cache holds all of it.
    usable_tokens = (tokens - 1) // geometry.block_tokens * geometry.block_tokens

    def up_to(depth: int, reason: str) -> _MissRange:
        return _MissRange(min(depth * geometry.chunk_tokens, usable_tokens), reason)

    if groups.full_attention_group is None:
        held_depth = staged.matched_length
    else:
        held_depth = groups.unbroken(staged.tiers, staged.first)
    reason = _why_not_loaded(staged, geometry)
    loadable_depth = staged.matched_length
    if reason == Shortfall.LOST:
        if groups.full_attention_group is not None:
            # The match counted on chunks in HBM. If one has left it and lies in no other tier, nothing beyond it loads.
            loadable_depth = min(loadable_depth, groups.unbroken(staged.tiers, hits.total // geometry.chunk_tokens))
        if loadable_depth * geometry.chunk_tokens - hits.hbm < geometry.chunk_tokens:
            reason = NEW  # HBM had kept the front of the chunk, and vLLM loads no less than a whole one
    return [
        up_to(loadable_depth, reason),
        up_to(staged.matched_length, EVICTED),
        up_to(held_depth, NO_STATE),
        up_to(held_depth + staged.evicted, EVICTED),
        _MissRange(tokens, NEW),
    ]


def _why_not_loaded(staged: Staged, geometry: Geometry) -> str:
    """The reason for tokens that the cache could have given, and the engine computed."""
    if staged.shortfall not in (None, Shortfall.SPLIT):
        return str(staged.shortfall)
    if geometry.groups.is_single or staged.pipeline is not None:
        return str(Shortfall.LOST)
    return NO_STATE


def _loaded_by_tier(staged: Staged, geometry: Geometry, start: int, end: int) -> Counter[str]:
    """Counts the tokens from `start` to `end`, each toward the farthest tier that gave one of its chunks.

    Tokens covered by a recurrent state count toward the tier that held the state.
    """
    chunk_tokens = geometry.chunk_tokens
    groups = geometry.groups
    depths = range(start // chunk_tokens, math.ceil(end / chunk_tokens))
    tier_by_depth: dict[int, Tier] = {}
    for position in groups.needed(depths.start, depths.stop):
        held_in = staged.tiers[position] if position < len(staged.tiers) else None
        tier = held_in or Tier.DRAM
        depth = groups.depth_of(position)
        tier_by_depth[depth] = max(tier, tier_by_depth.get(depth, tier), key=_NEAREST_FIRST.index)
    counts: Counter[str] = Counter()
    for depth in depths:
        tier = tier_by_depth.get(depth) or tier_by_depth[depths[-1]]
        counts[tier] += min(end, (depth + 1) * chunk_tokens) - max(start, depth * chunk_tokens)
    return counts
