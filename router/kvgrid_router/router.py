"""Orders the replicas for a request. Free of Ray, Redis and I/O."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from kvgrid_cache.index.feed import GatewayInfo, Load
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router.cost import Candidate, Estimate, Forecast, Prompt, forecast
from kvgrid_router.history import History, PreviousTurn
from kvgrid_router.loads import Booking, LoadBook

Policy = Literal["cache_aware", "least_loaded", "round_robin", "prefix_affinity"]
"""For `prefix_affinity` it ranks nothing, and Ray's router of that name chooses."""

REASONS = {
    "only_replica": "there is no other replica",
    "soonest": "its first token is predicted soonest",
    "longest_hbm_hit": "of the replicas that are about as fast, it has the most of the prompt in HBM",
    "previous_turn": "of the replicas that are about as fast, it served the turn before",
    "least_loaded": "of the replicas that are about as fast, it has been given the least work",
    "spreading_prefix": "many requests share this prefix, so it is worth restoring on one more replica",
    "round_robin": "it is next in turn",
    "prefix_affinity": "Ray's prefix router chooses",
    "unranked": "the router knew no replica, so Serve chose",
}

_TIE_SHARE, _TIE_S = 0.1, 0.002
"""Predictions this close to the best are within the model's error."""
_REQUESTS_PER_COPY = 3
"""A prefix earns a place in one more replica's HBM for every so many unrelated requests that start with it."""
_IDLE = Load()


class Decision(NamedTuple):
    ranking: list[str]
    forecast: Forecast
    reason: str = "unranked"
    """Why the first is first."""
    loads: Mapping[str, Load] = {}

    def predicted_s(self, replica: str) -> float | None:
        own = next((estimate for estimate in self.forecast.estimates if estimate.replica == replica), None)
        return own and self.loads.get(replica, _IDLE).queued_s + own.restore_s + own.prefill_s


NO_DECISION = Decision([], Forecast(0, []))


def _credit_last_blocks(prompt: Prompt, predicted: Forecast, previous: PreviousTurn) -> Forecast:
    """The index shows whole chunks. A replica that still holds all of those most likely holds the blocks after them."""
    chunks = predicted.cached_chunks
    indexed = chunks * prompt.chunk_tokens
    if not indexed < previous.tokens < indexed + prompt.chunk_tokens:
        return predicted
    left = (prompt.tokens - previous.tokens) / (prompt.tokens - indexed)
    return predicted._replace(
        estimates=[
            own._replace(prefill_s=own.prefill_s * left) if own[:2] == (previous.replica, chunks) else own
            for own in predicted.estimates
        ]
    )


def _soonest_first(
    predicted: Forecast, loads: dict[str, Load], previous: str | None, spread: bool
) -> tuple[list[str], str]:
    """The ranking, and what decided between its first two. With `spread`, restoring costs nothing."""
    seconds = [
        loads.get(estimate.replica, _IDLE).queued_s + estimate.prefill_s + (0 if spread else estimate.restore_s)
        for estimate in predicted.estimates
    ]
    tied_s = min(seconds) * (1 + _TIE_SHARE) + _TIE_S

    def order(predicted_s: float, estimate: Estimate) -> tuple[float, ...]:
        if predicted_s > tied_s:
            return (predicted_s,)
        load = loads.get(estimate.replica, _IDLE)
        return 0, 0 if spread else -estimate.hbm_chunks, estimate.replica != previous, load.active, load.recent

    orders = {e.replica: order(predicted_s, e) for predicted_s, e in zip(seconds, predicted.estimates, strict=True)}
    ranking = sorted(orders, key=orders.__getitem__)
    if len(ranking) == 1:
        return ranking, "only_replica"
    pairs = zip(("soonest", "longest_hbm_hit", "previous_turn"), orders[ranking[0]], orders[ranking[1]], strict=False)
    reason = next((name for name, first, second in pairs if first != second), "least_loaded")
    return ranking, "spreading_prefix" if spread else reason


class Router:
    def __init__(self, policy: Policy, mirror: Mirror, loads: LoadBook, always_restore: bool) -> None:
        """`mirror` must leave out this gateway's own updates, or its loads would count twice."""
        self.policy, self._mirror, self._always_restore = policy, mirror, always_restore
        self.loads = loads
        self.history = History()
        self._turn = 0

    def decide(self, prompt: Prompt, candidates: Sequence[Candidate], counts: bool = True) -> Decision:
        """A decision that does not count leaves no trace in later ones."""
        predicted = forecast(prompt, candidates, self._mirror, self.loads.computing, self._always_restore)
        loads = self.loads.total(
            owner.info.loads for owner in self._mirror.owners.values() if isinstance(owner.info, GatewayInfo)
        )
        replicas, reason = [candidate.replica for candidate in candidates], str(self.policy)
        if not replicas or self.policy == "prefix_affinity":
            ranking = []
        elif self.policy == "round_robin":
            replicas.sort()
            turn, self._turn = self._turn % len(replicas), self._turn + counts
            ranking = replicas[turn:] + replicas[:turn]
        elif self.policy == "least_loaded":
            ranking = sorted(replicas, key=lambda r: (loads.get(r, _IDLE).active, loads.get(r, _IDLE).recent))
        else:
            previous = self.history.previous_turn(prompt, predicted.cached_chunks, counts)
            if previous is not None:
                predicted = _credit_last_blocks(prompt, predicted, previous)
            spread = previous is None and self._deserves_another_copy(prompt, predicted, counts)
            ranking, reason = _soonest_first(predicted, loads, previous.replica if previous else None, spread)
        return Decision(ranking, predicted, reason if replicas else "unranked", loads)

    def heard_from(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        """Leaves out replicas that have fallen silent, unless all have. Serve takes far longer to notice."""
        return [candidate for candidate in candidates if candidate.replica in self._mirror.owners] or candidates

    def book(self, prompt: Prompt, decision: Decision, replica: str) -> Booking:
        """Counts a request against the replica it is sent to."""
        self.history.record(prompt, replica)
        own = next((estimate for estimate in decision.forecast.estimates if estimate.replica == replica), None)
        work_s = own.restore_s + own.prefill_s if own else 0.0
        return self.loads.book(replica, work_s, prompt.keys[decision.forecast.cached_chunks :])

    def _deserves_another_copy(self, prompt: Prompt, predicted: Forecast, counts: bool) -> bool:
        """Bringing a popular prefix to one more replica is paid once and used often, so no request is charged it."""
        if not predicted.cached_chunks or prompt.keys[predicted.cached_chunks - 1] in self.loads.computing:
            return False  # a second replica would have to compute it too
        copies = sum(estimate.hbm_chunks >= predicted.cached_chunks for estimate in predicted.estimates)
        branches = self.history.branch(prompt.keys[predicted.cached_chunks - 1], counts)
        return branches >= _REQUESTS_PER_COPY * max(1, copies)
