"""vLLM's own metrics, exported through Ray."""

import asyncio
from typing import Any

from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats, MultiModalCacheStats, SchedulerStats

_REPEAT_S = 2.0


class StatLogger(RayPrometheusStatLogger):
    """Exports vLLM's metrics through Ray, and keeps the gauges of an idle engine alive.

    Ray drops a gauge that is not set between two exports, and vLLM sets its own only when the engine steps. vLLM makes
    and calls this logger on the replica's event loop.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._latest = dict.fromkeys(self.engine_indexes, SchedulerStats())
        self._repeat_gauges()

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: MultiModalCacheStats | None = None,
        engine_idx: int = 0,
    ) -> None:
        super().record(scheduler_stats, iteration_stats, mm_cache_stats, engine_idx)
        if scheduler_stats is not None:
            self._latest[engine_idx] = scheduler_stats

    def _repeat_gauges(self) -> None:
        for engine, stats in self._latest.items():
            self.gauge_scheduler_running[engine].set(stats.num_running_reqs)
            self.gauge_scheduler_waiting[engine].set(stats.num_waiting_reqs + stats.num_skipped_waiting_reqs)
            self.gauge_kv_cache_usage[engine].set(stats.kv_cache_usage)
        asyncio.get_running_loop().call_later(_REPEAT_S, self._repeat_gauges)
