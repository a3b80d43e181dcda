"""What one replica's prompts hit and missed: as Ray metrics, and as totals for /cache/status."""

from collections import Counter

from ray.util import metrics

from kvgrid.engine.token_counts import MISS_REASONS, TokenCounts
from kvgrid.replica.status import ReplicaTotals
from kvgrid_cache.shard.counters import add
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.rates import PrefillCost

LATENCY_BUCKETS_S = [0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.35, 0.5, 0.75, 1, 2, 3.5, 5, 10, 20, 60]


class ReplicaMetrics:
    """Counts one replica's prompt tokens, by where they hit or why they missed."""

    def __init__(self, app: str, model: str, replica: str) -> None:
        self._tags = {"application": app, "model": model, "replica": replica}
        tag_keys = tuple(self._tags)
        self._cached = metrics.Counter("kvgrid_cached_tokens", "Prompt tokens not computed.", (*tag_keys, "tier"))
        self._missed = metrics.Counter("kvgrid_missed_tokens", "Prompt tokens computed.", (*tag_keys, "reason"))
        self._saved = metrics.Counter(
            "kvgrid_prefill_saved_seconds", "What hits would have taken to compute.", tag_keys
        )
        self._waits = metrics.Histogram(
            "kvgrid_restore_wait_seconds", "A prompt's wait for its node's shard.", LATENCY_BUCKETS_S, tag_keys
        )
        self._totals = TokenCounts(cached=Counter(), missed=Counter())
        self._saved_s = 0.0
        self._waited_s = 0.0
        # Every series starts at 0, so that Prometheus sees its first step up.
        zeros = TokenCounts(cached=Counter(dict.fromkeys(Tier, 0)), missed=Counter(dict.fromkeys(MISS_REASONS, 0)))
        self.count(zeros, cost=None)

    def count(self, counts: TokenCounts, cost: PrefillCost | None) -> None:
        """Counts one prompt. `cost` says what its hits would have taken to compute, and is None until measured."""
        for tier, tokens in counts.cached.items():
            add(self._cached, tokens, self._tags | {"tier": str(tier)})
        for reason, tokens in counts.missed.items():
            add(self._missed, tokens, self._tags | {"reason": str(reason)})
        saved_s = cost.seconds(0, counts.cached.total()) if cost else 0.0
        add(self._saved, saved_s, self._tags)

        self._saved_s += saved_s
        self._totals.cached.update(counts.cached)
        self._totals.missed.update(counts.missed)

    def waited(self, seconds: float) -> None:
        """Counts one prompt's wait for the shard."""
        self._waited_s += seconds
        self._waits.observe(seconds, self._tags)

    def status(self) -> ReplicaTotals:
        return ReplicaTotals(
            cached=dict(self._totals.cached),
            missed={reason: tokens for reason, tokens in self._totals.missed.items() if tokens > 0},
            prefill_saved_s=self._saved_s,
            waited_for_shard_s=self._waited_s,
            history={},
        )
