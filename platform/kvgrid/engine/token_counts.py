"""One prompt's passage through the engine, and the account of where its tokens came from."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgrid.messages import Geometry
from kvgrid_cache.client.params import CacheParams
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Shortfall, Staged

SHARD_UNAVAILABLE = "shard_unavailable"
MISS_REASONS = ("new", "evicted", "bypassed", "no_state", SHARD_UNAVAILABLE, *map(str, Shortfall))
_NEAREST_FIRST = list(Tier)


class Account(NamedTuple):
    """Together they count every prompt token once."""

    cached: Counter[str]
    missed: Counter[str]


@dataclass(slots=True, eq=False)
class PromptRecord:
    tokens: int
    cache_params: CacheParams | None
    samples: int
    """Those that have no first token yet."""
    on_prefilled: Callable[["PromptRecord"], None]
    """Called for each sample."""
    front: range = range(0)
    """The tokens that a split computed ahead. The engine then finds them in HBM or loads them, but they are no hits."""
    reads: bool = True
    too_short: bool = False
    """It has no `cache_params` only because its prompt and answer together cannot fill a chunk."""
    submitted_at: float = field(default_factory=time.monotonic)
    request_ids: list[str] = field(default_factory=list)
    hits: tuple[int, int] | None = None
    """Tokens found in HBM, and tokens loaded after them."""
    settled: bool = False

    @property
    def shortfall(self) -> str | None:
        if self.cache_params is None:
            return None
        return self.cache_params.staged.shortfall if self.cache_params.staged else SHARD_UNAVAILABLE

    def front_within(self, leading_tokens: int) -> int:
        return len(range(self.front.start, min(self.front.stop, leading_tokens)))

    def prefilled(self, hbm_tokens: int, loaded_tokens: int) -> None:
        # Of parallel samples, the one that found least shows what was there before this request.
        self.hits = min(
            self.hits or (hbm_tokens, loaded_tokens), (hbm_tokens, loaded_tokens), key=lambda hit: (sum(hit), hit)
        )
        self.samples -= 1
        self.on_prefilled(self)

    def account(self, geometry: Geometry | None) -> Account:
        hbm, loaded = self.hits or (0, 0)
        cached: Counter[str] = Counter({Tier.HBM: hbm - self.front_within(hbm)})
        missed: Counter[str] = Counter({Shortfall.SPLIT: self.front_within(hbm + loaded)})
        staged, counted = self.cache_params.staged if self.cache_params else None, hbm + loaded
        if self.too_short and self.reads:
            stretches = [(self.tokens, "new")]
        elif staged is None or geometry is None or not self.reads:
            stretches = [(self.tokens, SHARD_UNAVAILABLE if self.cache_params and self.reads else "bypassed")]
        else:
            cached.update(_loaded_by_tier(staged, geometry, hbm, counted))
            if loaded_front := range(max(hbm, self.front.start), min(counted, self.front.stop)):
                cached.subtract(_loaded_by_tier(staged, geometry, loaded_front.start, loaded_front.stop))
            stretches = self._stretches(staged, geometry)
        for end, reason in stretches:
            missed[reason] += max(0, end - counted)
            counted = max(counted, end)
        return Account(+cached, +missed)

    def _stretches(self, staged: Staged, geometry: Geometry) -> list[tuple[int, str]]:
        """Where each reason for a miss ends. The block with the last token is computed even if all of it is held."""
        groups, usable = geometry.groups, (self.tokens - 1) // geometry.block_tokens * geometry.block_tokens
        unbroken = (
            staged.matched_length
            if groups.full_attention_group is None
            else groups.unbroken(staged.tiers, staged.first)
        )
        unloaded = "lost" if groups.is_single or staged.offsets else "no_state"
        depths = [
            (staged.matched_length, staged.shortfall if staged.shortfall not in (None, Shortfall.SPLIT) else unloaded),
            (unbroken, "no_state"),
            (unbroken + staged.evicted, "evicted"),
        ]
        return [
            *((min(depth * geometry.chunk_tokens, usable), str(why)) for depth, why in depths),
            (self.tokens, "new"),
        ]


def _loaded_by_tier(staged: Staged, geometry: Geometry, start: int, end: int) -> Counter[str]:
    """Tokens count toward the farthest tier that gave one of their chunks.

    Tokens covered by a recurrent state count toward the tier that held the state.
    """
    size, groups = geometry.chunk_tokens, geometry.groups
    depths = range(start // size, -(-end // size))
    tiers: dict[int, Tier] = {}
    for position in groups.needed(depths.start, depths.stop):
        tier = (staged.tiers[position] if position < len(staged.tiers) else None) or Tier.DRAM
        tiers[position // groups.count] = max(tier, tiers.get(position // groups.count, tier), key=_NEAREST_FIRST.index)
    counts: Counter[str] = Counter()
    for depth in depths:
        counts[tiers.get(depth) or tiers[depths[-1]]] += min(end, (depth + 1) * size) - max(start, depth * size)
    return counts
