"""Orders the replicas for a request. Free of Ray, Redis and I/O."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from kvgrid_cache.index.feed import GatewayInfo, Load
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router.cost import Candidate, Forecast, Prompt, forecast
from kvgrid_router.history import History, PreviousTurn
from kvgrid_router.loads import Booking, LoadBook

Policy = Literal["cache_aware", "least_loaded", "round_robin", "prefix_affinity"]
"""For `prefix_affinity` the router ranks nothing, and Ray's own router of that name chooses."""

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
"""Each reason for a decision, with the words in which /cache/explain gives it."""

_TIE_SHARE = 0.1
_TIE_S = 0.002
"""A prediction ties with the best if it is within this share of it, plus these seconds. That is the model's error."""
_TIE_BREAKERS = ("soonest", "longest_hbm_hit", "previous_turn")
"""The reason that each of the first members of a sort key in `_soonest_first` stands for."""
_REQUESTS_PER_COPY = 3
"""A prefix earns a place in one more replica's HBM each time that this many unrelated requests have started with it."""
_IDLE = Load()


class Decision(NamedTuple):
    """The router's answer for one request."""

    ranking: list[str]
    """The replicas, best first. Empty if Serve must choose."""
    forecast: Forecast
    reason: str = "unranked"
    """Why the first replica is first: a key of `REASONS`."""
    loads: Mapping[str, Load] = {}

    def queued_s(self, replica: str) -> float:
        return self.loads.get(replica, _IDLE).queued_s

    def predicted_s(self, replica: str) -> float | None:
        """The predicted time to first token. None if the replica was no candidate."""
        estimate = self.forecast.estimate_for(replica)
        if estimate is None:
            return None
        return self.queued_s(replica) + estimate.restore_s + estimate.prefill_s


NO_DECISION = Decision([], Forecast(0, []))


class Router:
    """Ranks one model's replicas for each request, by one `Policy`. Use it from one event loop."""

    def __init__(self, policy: Policy, mirror: Mirror, loads: LoadBook, always_restore: bool) -> None:
        """`mirror` must leave out this gateway's own updates, or its loads would count twice."""
        self.policy = policy
        self.loads = loads
        self.history = History()
        self._mirror = mirror
        self._always_restore = always_restore
        self._next_turn = 0

    def decide(self, prompt: Prompt, candidates: Sequence[Candidate], counts: bool = True) -> Decision:
        """A decision that does not count leaves no trace in later ones."""
        predicted = forecast(prompt, candidates, self._mirror, self.loads.computing, self._always_restore)
        loads = self.loads.total(
            owner.info.loads for owner in self._mirror.owners.values() if isinstance(owner.info, GatewayInfo)
        )
        if not candidates:
            return Decision([], predicted, "unranked", loads)
        if self.policy == "prefix_affinity":
            ranking = []
        elif self.policy == "round_robin":
            ranking = self._in_turn(candidates, counts)
        elif self.policy == "least_loaded":
            ranking = _least_loaded_first(candidates, loads)
        else:
            return self._decide_by_cache(prompt, predicted, loads, counts)
        return Decision(ranking, predicted, self.policy, loads)

    def heard_from(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        """Leaves out replicas that have fallen silent, unless all have. Serve takes far longer to notice."""
        return [candidate for candidate in candidates if candidate.replica in self._mirror.owners] or candidates

    def book(self, prompt: Prompt, decision: Decision, replica: str) -> Booking:
        """Counts a request against the replica it is sent to. The caller must end that with `loads.finished`."""
        self.history.record(prompt, replica)
        estimate = decision.forecast.estimate_for(replica)
        work_s = estimate.restore_s + estimate.prefill_s if estimate else 0.0
        new_keys = prompt.keys[decision.forecast.cached_chunks :]
        return self.loads.book(replica, work_s, new_keys)

    def _in_turn(self, candidates: Sequence[Candidate], counts: bool) -> list[str]:
        replicas = sorted(candidate.replica for candidate in candidates)
        first = self._next_turn % len(replicas)
        if counts:
            self._next_turn += 1
        return replicas[first:] + replicas[:first]

    def _decide_by_cache(self, prompt: Prompt, predicted: Forecast, loads: dict[str, Load], counts: bool) -> Decision:
        previous = self.history.previous_turn(prompt, predicted.cached_chunks, counts)
        if previous is not None:
            predicted = _credit_last_blocks(prompt, predicted, previous)
            return _soonest_first(predicted, loads, previous.replica, spread=False)
        spread = self._deserves_another_copy(prompt, predicted, counts)
        return _soonest_first(predicted, loads, None, spread)

    def _deserves_another_copy(self, prompt: Prompt, predicted: Forecast, counts: bool) -> bool:
        """Bringing a popular prefix to one more replica is paid once and used often, so no request is charged it."""
        if not predicted.cached_chunks:
            return False
        last_key = prompt.keys[predicted.cached_chunks - 1]
        if last_key in self.loads.computing:  # a second replica would have to compute it too
            return False
        copies = sum(estimate.hbm_chunks >= predicted.cached_chunks for estimate in predicted.estimates)
        branches = self.history.branch(last_key, counts)
        return branches >= _REQUESTS_PER_COPY * max(1, copies)


def _least_loaded_first(candidates: Sequence[Candidate], loads: dict[str, Load]) -> list[str]:
    def sort_key(replica: str) -> tuple[int, float]:
        load = loads.get(replica, _IDLE)
        return load.active, load.recent

    return sorted([candidate.replica for candidate in candidates], key=sort_key)


def _credit_last_blocks(prompt: Prompt, predicted: Forecast, previous: PreviousTurn) -> Forecast:
    """Shortens the prefill of the replica that served the turn before, if that turn ended within the next chunk.

    The index shows only whole chunks. A replica that still holds all of those most likely holds the blocks after them.
    """
    indexed_tokens = predicted.cached_chunks * prompt.chunk_tokens
    if not indexed_tokens < previous.tokens < indexed_tokens + prompt.chunk_tokens:
        return predicted
    share_left = (prompt.tokens - previous.tokens) / (prompt.tokens - indexed_tokens)
    estimates = []
    for estimate in predicted.estimates:
        if estimate.replica == previous.replica and estimate.hbm_chunks == predicted.cached_chunks:
            estimate = estimate._replace(prefill_s=estimate.prefill_s * share_left)
        estimates.append(estimate)
    return predicted._replace(estimates=estimates)


def _soonest_first(predicted: Forecast, loads: dict[str, Load], previous_replica: str | None, spread: bool) -> Decision:
    """Ranks by predicted time to first token. With `spread`, a restore costs nothing and an HBM hit breaks no tie."""
    predictions_s = []
    for estimate in predicted.estimates:
        restore_s = 0 if spread else estimate.restore_s
        predictions_s.append(loads.get(estimate.replica, _IDLE).queued_s + estimate.prefill_s + restore_s)
    tied_s = min(predictions_s) * (1 + _TIE_SHARE) + _TIE_S

    sort_keys: dict[str, tuple[float, ...]] = {}
    for predicted_s, estimate in zip(predictions_s, predicted.estimates, strict=True):
        if predicted_s > tied_s:
            sort_keys[estimate.replica] = (predicted_s,)
            continue
        load = loads.get(estimate.replica, _IDLE)
        hbm_chunks = 0 if spread else estimate.hbm_chunks
        is_another_replica = estimate.replica != previous_replica
        sort_keys[estimate.replica] = (0, -hbm_chunks, is_another_replica, load.active, load.recent)
    ranking = sorted(sort_keys, key=sort_keys.__getitem__)

    if len(ranking) == 1:
        reason = "only_replica"
    elif spread:
        reason = "spreading_prefix"
    else:
        reason = _deciding_reason(sort_keys[ranking[0]], sort_keys[ranking[1]])
    return Decision(ranking, predicted, reason, loads)


def _deciding_reason(first: tuple[float, ...], second: tuple[float, ...]) -> str:
    """Names the first member in which the sort keys of the two best replicas differ."""
    for reason, of_first, of_second in zip(_TIE_BREAKERS, first, second, strict=False):
        if of_first != of_second:
            return reason
    return "least_loaded"
