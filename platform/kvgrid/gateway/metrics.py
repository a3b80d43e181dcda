"""One gateway's Ray metrics."""

import asyncio
import time
from http import HTTPStatus

from ray.util.metrics import Counter, Gauge, Histogram

from kvgrid.cluster.ray_compat import metrics_export_interval_s
from kvgrid.config.settings import Settings
from kvgrid.relay.channel import Usage
from kvgrid.replica.metrics import LATENCY_BUCKETS_S
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.shard.counters import add
from kvgrid_cache.types.chunk import Tier
from kvgrid_router.router import REASONS

_USUAL_STATUSES = (200, 400, 401, 413, 429, 503)
_MAX_IDLE_PAIRS = 256
"""With more pairs of a tenant and a model, a pair's series start at its first request. Each pair has seven."""
_EXPORT_MARGIN_S = 0.5


class GatewayMetrics:
    """Counts one gateway's answers, routing decisions and usage. docs/operating.md lists the metrics."""

    def __init__(self, app: str, gateway: str, models: list[str]) -> None:
        self._tags = {"application": app, "gateway": gateway}
        tag_keys = tuple(self._tags)
        by_model = (*tag_keys, "model")
        self._answers = Counter("kvgrid_answers", "Answers on the model routes.", (*tag_keys, "status"))
        self._routed = Counter("kvgrid_routing_decisions", "Requests by why they went where.", (*by_model, "reason"))
        self._ttft = Histogram("kvgrid_ttft_seconds", "From arrival to first token.", LATENCY_BUCKETS_S, by_model)
        self._prediction_error = Histogram(
            "kvgrid_prediction_error_seconds", "How far the router's TTFT was off.", LATENCY_BUCKETS_S, by_model
        )
        self._waiting = Gauge("kvgrid_queued_requests", "Requests with no first token yet.", tag_keys)
        self._lag = Gauge("kvgrid_index_lag_seconds", "The age of the last index update on arrival.", tag_keys)
        self._index_up = Gauge("kvgrid_index_up", "1 while the gateway can read the index.", tag_keys)
        self._replicas = Gauge("kvgrid_replicas", "Running replicas, as this gateway knows them.", by_model)
        self._pool_split = Gauge("kvgrid_pool_split", "1 while a model's replicas have different namespaces.", by_model)
        by_tenant = (*by_model, "tenant")
        self._requests = Counter("kvgrid_usage_requests", "Requests that reached an engine.", by_tenant)
        self._prompt_tokens = Counter("kvgrid_usage_prompt_tokens", "Prompt tokens, cached or not.", by_tenant)
        self._cached_tokens = Counter("kvgrid_usage_cached_tokens", "Prompt tokens that hit.", (*by_tenant, "tier"))
        self._output_tokens = Counter("kvgrid_usage_output_tokens", "Generated tokens.", by_tenant)
        self._rate_limited = Counter(
            "kvgrid_rate_limited", "Requests over their tenant's limit.", (*tag_keys, "tenant")
        )
        self._least_replicas = Gauge("kvgrid_min_replicas", "The fewest replicas that the config allows.", by_model)
        self._least_by_model: dict[str, int] = {}
        self._used_at: float | None = None
        # These series start at 0, so that Prometheus sees their first step up.
        for status in _USUAL_STATUSES:
            add(self._answers, 0, self._tags | {"status": str(status)})
        for model in models:
            self._start_model(model)

    def configure(self, settings: Settings) -> None:
        """Starts the series of new models and tenants at 0. The counts so far stay."""
        self._least_by_model = {model.names[0]: model.least_replicas for model in settings.models}
        for model in self._least_by_model:
            self._start_model(model)
        tenants = settings.caches
        for tenant in tenants:
            add(self._rate_limited, 0, self._tags | {"tenant": tenant})
        if len(tenants) * len(settings.models) > _MAX_IDLE_PAIRS:
            return
        nothing = Usage(cached={tier.value: 0 for tier in Tier})
        for tenant in tenants:
            for model in self._least_by_model:
                self._add_usage(tenant, model, 0, nothing)

    def used(self, tenant: str, model: str, usage: Usage) -> None:
        """Counts one request."""
        self._add_usage(tenant, model, 1, usage)
        self._used_at = time.monotonic()

    def rate_limited(self, tenant: str) -> None:
        self._rate_limited.inc(1, self._tags | {"tenant": tenant})

    async def wait_for_export(self) -> None:
        """Ray exports a process's metrics at intervals, and not when Serve ends it. Await this before it does."""
        if self._used_at is not None:
            await asyncio.sleep(self._used_at + metrics_export_interval_s() + _EXPORT_MARGIN_S - time.monotonic())

    def answered(self, status: int | HTTPStatus) -> None:
        self._answers.inc(1, self._tags | {"status": str(int(status))})

    def first_token(self, model: str, reason: str, ttft_s: float, prediction_error_s: float | None) -> None:
        tags = self._tags | {"model": model}
        self._routed.inc(1, tags | {"reason": reason})
        self._ttft.observe(ttft_s, tags)
        if prediction_error_s is not None:
            self._prediction_error.observe(prediction_error_s, tags)

    def sample(self, mirror: Mirror, waiting: int, replicas: dict[str, int]) -> None:
        """Sets the gauges. `replicas` has the number of running replicas of each model."""
        self._waiting.set(waiting, self._tags)
        self._lag.set(mirror.lag_s, self._tags)
        self._index_up.set(int(mirror.error is None), self._tags)
        for model, count in replicas.items():
            self._replicas.set(count, self._tags | {"model": model})
        for model, count in self._least_by_model.items():
            self._least_replicas.set(count, self._tags | {"model": model})

    def set_pool_split(self, model: str, is_split: bool) -> None:
        self._pool_split.set(int(is_split), self._tags | {"model": model})

    def _start_model(self, model: str) -> None:
        for reason in REASONS:
            add(self._routed, 0, self._tags | {"model": model, "reason": reason})

    def _add_usage(self, tenant: str, model: str, requests: int, usage: Usage) -> None:
        tags = self._tags | {"model": model, "tenant": tenant}
        add(self._requests, requests, tags)
        add(self._prompt_tokens, usage.prompt_tokens, tags)
        add(self._output_tokens, usage.output_tokens, tags)
        for tier, tokens in usage.cached.items():
            add(self._cached_tokens, tokens, tags | {"tier": tier})
