"""Orders the replicas for a request. Free of Ray, Redis and I/O."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvgrid_cache.index.feed import GatewayInfo, Load
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router.cost import Candidate, Estimate, Forecast, Prompt, forecast
from kvgrid_router.history import History, Home
from kvgrid_router.loads import Booking, LoadBook

Policy = Literal["cache_aware", "least_loaded", "round_robin", "prefix_affinity"]
"""For `prefix_affinity` it ranks nothing, and Ray's router of that name chooses."""

_TIE_SHARE, _TIE_S = 0.1, 0.002
"""Predictions this close to the best are within the model's error."""
_REQUESTS_PER_COPY = 3
"""A prefix earns a place in one more replica's HBM for every so many unrelated requests that start with it."""
_IDLE = Load()


class Decision(NamedTuple):
    ranking: list[str]
    forecast: Forecast


NO_DECISION = Decision([], Forecast(0, []))


def _credit_last_blocks(prompt: Prompt, predicted: Forecast, home: Home) -> Forecast:
    """The index shows whole chunks. A replica that still holds all of those most likely holds the blocks after them."""
    chunks = predicted.cached_chunks
    indexed = chunks * prompt.chunk_tokens
    if not indexed < home.tokens < indexed + prompt.chunk_tokens:
        return predicted
    left = (prompt.tokens - home.tokens) / (prompt.tokens - indexed)
    return predicted._replace(
        estimates=[
            own._replace(prefill_s=own.prefill_s * left) if own[:2] == (home.replica, chunks) else own
            for own in predicted.estimates
        ]
    )


class Router:
    def __init__(self, policy: Policy, mirror: Mirror, loads: LoadBook, always_restore: bool) -> None:
        """`mirror` must leave out this gateway's own updates, or its loads would count twice."""
        self._policy, self._mirror, self._always_restore = policy, mirror, always_restore
        self.loads = loads
        self.history = History()
        self._turns = itertools.count()

    def decide(self, prompt: Prompt, candidates: Sequence[Candidate]) -> Decision:
        predicted = forecast(prompt, candidates, self._mirror, self.loads.computing, self._always_restore)
        loads = self.loads.total(
            owner.info.loads for owner in self._mirror.owners.values() if isinstance(owner.info, GatewayInfo)
        )
        replicas = [candidate.replica for candidate in candidates]
        if not replicas or self._policy == "prefix_affinity":
            ranking = []
        elif self._policy == "round_robin":
            replicas.sort()
            turn = next(self._turns) % len(replicas)
            ranking = replicas[turn:] + replicas[:turn]
        elif self._policy == "least_loaded":
            ranking = sorted(replicas, key=lambda r: (loads.get(r, _IDLE).active, loads.get(r, _IDLE).recent))
        else:
            home = self.history.home(prompt, predicted.cached_chunks)
            if home is not None:
                predicted = _credit_last_blocks(prompt, predicted, home)
            ranking = self._soonest_first(prompt, predicted, loads, home.replica if home else None)
        return Decision(ranking, predicted)

    def book(self, prompt: Prompt, decision: Decision, replica: str) -> Booking:
        """Counts a request against the replica it is sent to."""
        self.history.record(prompt, replica)
        own = next((estimate for estimate in decision.forecast.estimates if estimate.replica == replica), None)
        work_s = own.restore_s + own.prefill_s if own else 0.0
        return self.loads.book(replica, work_s, prompt.keys[decision.forecast.cached_chunks :])

    def _soonest_first(
        self, prompt: Prompt, predicted: Forecast, loads: dict[str, Load], home: str | None
    ) -> list[str]:
        spread = home is None and self._deserves_another_copy(prompt, predicted)
        seconds = [
            loads.get(estimate.replica, _IDLE).queued_s + estimate.prefill_s + (0 if spread else estimate.restore_s)
            for estimate in predicted.estimates
        ]
        tied_s = min(seconds) * (1 + _TIE_SHARE) + _TIE_S

        def order(entry: tuple[float, Estimate]) -> tuple[float, ...]:
            predicted_s, estimate = entry
            if predicted_s > tied_s:
                return (predicted_s,)
            load = loads.get(estimate.replica, _IDLE)
            return 0, 0 if spread else -estimate.hbm_chunks, estimate.replica != home, load.active, load.recent

        return [estimate.replica for _, estimate in sorted(zip(seconds, predicted.estimates, strict=True), key=order)]

    def _deserves_another_copy(self, prompt: Prompt, predicted: Forecast) -> bool:
        """Bringing a popular prefix to one more replica is paid once and used often, so no request is charged it."""
        if not predicted.cached_chunks or prompt.keys[predicted.cached_chunks - 1] in self.loads.computing:
            return False  # a second replica would have to compute it too
        copies = sum(estimate.hbm_chunks >= predicted.cached_chunks for estimate in predicted.estimates)
        return self.history.branch(prompt.keys[predicted.cached_chunks - 1]) >= _REQUESTS_PER_COPY * max(1, copies)
