"""What one replica's prompts hit and missed: as Ray metrics, and as totals and a short history for /cache/status."""

import time
from collections import Counter
from typing import Any

from ray.util import metrics

from kvgrid.engine.record import MISS_REASONS, Account
from kvgrid_cache.shard.counters import add
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.rates import PrefillCost

STEP_S, STEPS = 10, 90
LATENCY_BUCKETS_S = [0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.35, 0.5, 0.75, 1, 2, 3.5, 5, 10, 20, 60]


class ReplicaMetrics:
    def __init__(self, app: str, model: str, replica: str) -> None:
        self._tags = tags = {"application": app, "model": model, "replica": replica}
        self._cached = metrics.Counter("kvgrid_cached_tokens", "Prompt tokens not computed.", (*tags, "tier"))
        self._missed = metrics.Counter("kvgrid_missed_tokens", "Prompt tokens computed.", (*tags, "reason"))
        self._saved = metrics.Counter(
            "kvgrid_prefill_saved_seconds", "What hits would have taken to compute.", (*tags,)
        )
        self._waits = metrics.Histogram(
            "kvgrid_restore_wait_seconds", "A prompt's wait for its node's shard.", LATENCY_BUCKETS_S, (*tags,)
        )
        self._totals = Account(Counter(), Counter())
        self._history: dict[int, Counter[str]] = {}
        self._saved_s = self._waited_s = 0.0
        self.count(Account(Counter(dict.fromkeys(Tier, 0)), Counter(dict.fromkeys(MISS_REASONS, 0))), None)

    def count(self, account: Account, cost: PrefillCost | None) -> None:
        for tier, tokens in account.cached.items():
            add(self._cached, tokens, self._tags | {"tier": str(tier)})
        for reason, tokens in account.missed.items():
            add(self._missed, tokens, self._tags | {"reason": str(reason)})
        add(self._saved, saved_s := cost.seconds(0, account.cached.total()) if cost else 0.0, self._tags)
        self._saved_s += saved_s
        self._totals.cached.update(account.cached)
        self._totals.missed.update(account.missed)
        step = self._history.setdefault(int(time.time()) // STEP_S * STEP_S, Counter())
        step.update(account.cached, computed=account.missed.total())
        if len(self._history) > STEPS:
            del self._history[min(self._history)]

    def waited(self, seconds: float) -> None:
        self._waited_s += seconds
        self._waits.observe(seconds, self._tags)

    def status(self) -> dict[str, Any]:
        return {
            "cached": dict(self._totals.cached),
            "missed": dict(+self._totals.missed),
            "prefill_saved_s": self._saved_s,
            "waited_for_shard_s": self._waited_s,
            "history": {start: dict(counts) for start, counts in self._history.items()},
        }
