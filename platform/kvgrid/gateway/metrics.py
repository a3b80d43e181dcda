"""One gateway's Ray metrics."""

from http import HTTPStatus

from ray.util.metrics import Counter, Gauge, Histogram

from kvgrid.replica.metrics import LATENCY_BUCKETS_S
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.shard.counters import add
from kvgrid_router.router import REASONS

_USUAL_STATUSES = (200, 400, 401, 413, 429, 503)


class GatewayMetrics:
    """Counts one gateway's answers and routing decisions. docs/operating.md lists the metrics."""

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
        # These series start at 0, so that Prometheus sees their first step up.
        for status in _USUAL_STATUSES:
            add(self._answers, 0, self._tags | {"status": str(status)})
        for model in models:
            for reason in REASONS:
                add(self._routed, 0, self._tags | {"model": model, "reason": reason})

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
