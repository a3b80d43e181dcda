"""Orders the replicas for a request. Free of Ray, Redis and I/O."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from kvgrid_cache.index.mirror import Mirror
from kvgrid_router.cached_prefix import CachedPrefix
from kvgrid_router.cost import NO_FORECAST, Candidate, Forecast, Prompt, forecast
from kvgrid_router.history import History, PreviousTurn
from kvgrid_router.lineup import Lineup
from kvgrid_router.loads import Booking, LoadBook, Loads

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
_REQUESTS_PER_COPY = 3
"""A prefix earns a place in one more replica's HBM each time that this many unrelated requests have started with it."""


class Decision(NamedTuple):
    """The router's answer for one request."""

    ranking: list[str]
    """The replicas, best first. Empty if Serve must choose."""
    forecast: Forecast
    reason: str = "unranked"
    """Why the first replica is first: a key of `REASONS`."""
    loads: Loads | None = None

    def queued_s(self, replica: str) -> float:
        index = self.forecast.index_of.get(replica)
        return 0.0 if index is None or self.loads is None else float(self.loads.queued_s[index])

    def active(self, replica: str) -> int:
        index = self.forecast.index_of.get(replica)
        return 0 if index is None or self.loads is None else int(self.loads.active[index])

    def predicted_s(self, replica: str) -> float | None:
        """The predicted time to first token. None if the replica was no candidate."""
        estimate = self.forecast.estimate_for(replica)
        if estimate is None:
            return None
        return self.queued_s(replica) + estimate.restore_s + estimate.prefill_s


NO_DECISION = Decision([], NO_FORECAST)


class Router:
    """Ranks one model's replicas for each request, by one `Policy`. Use it from one event loop."""

    def __init__(self, policy: Policy, mirror: Mirror, loads: LoadBook, always_restore: bool) -> None:
        """`mirror` must leave out this gateway's own updates, or its loads would count twice."""
        self.policy = policy
        self.loads = loads
        self.history = History()
        self._mirror = mirror
        self._always_restore = always_restore
        self._lineup = Lineup([], mirror, loads)
        self._next_turn = 0

    def decide(
        self, prompt: Prompt, candidates: Sequence[Candidate], counts: bool = True, queue_share: float = 1.0
    ) -> Decision:
        """A decision that does not count leaves no trace in later ones.

        The request would wait for `queue_share` of the queued work, and pass the rest.
        """
        lineup = self._lineup = self._lineup.updated(candidates)
        self.loads.take_reports(self._mirror.gateways)
        loads = self.loads.total(lineup.load_columns)
        if queue_share < 1:
            loads = loads._replace(queued_s=loads.queued_s * queue_share, reads_s=loads.reads_s * queue_share)
        routed_chunks = self._routed_chunks(prompt) if self._uses_shared_tier(prompt) else None
        prefix = CachedPrefix(prompt.keys, self._mirror, lineup, routed_chunks)
        predicted = forecast(prompt, prefix, lineup, loads, self.loads.computing, self._always_restore)
        if not candidates:
            return Decision([], predicted, "unranked", loads)
        if self.policy == "prefix_affinity":
            ranking = []
        elif self.policy == "round_robin":
            ranking = self._in_turn(candidates, counts)
        elif self.policy == "least_loaded":
            ranking = lineup.replicas[np.lexsort((loads.recent, loads.active))].tolist()
        else:
            return self._decide_by_cache(prompt, predicted, loads, counts)
        return Decision(ranking, predicted, self.policy, loads)

    def heard_from(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        """Leaves out replicas that have fallen silent, unless all have. Serve takes far longer to notice."""
        if self._lineup.is_current(candidates) and self._lineup.is_heard_from:
            return candidates
        owners = self._mirror.owners
        return [candidate for candidate in candidates if candidate.replica in owners] or candidates

    def book(self, prompt: Prompt, decision: Decision, replica: str) -> Booking:
        """Counts a request against the replica it is sent to. The caller must end that with `loads.finished`."""
        new_keys = prompt.keys[decision.forecast.cached_chunks :]
        self.history.record(prompt, replica)
        if self._uses_shared_tier(prompt):
            self.history.record_chunks(new_keys)
        estimate = decision.forecast.estimate_for(replica)
        if estimate is None:
            return self.loads.book(replica, 0.0, new_keys)
        return self.loads.book(replica, estimate.engine_s, new_keys, estimate.node, estimate.reads_s)

    def _uses_shared_tier(self, prompt: Prompt) -> bool:
        return self._lineup.has_shared_tier and prompt.chunk_bytes > 0

    def _routed_chunks(self, prompt: Prompt) -> int:
        """The leading chunks that an earlier request has computed, as far as this gateway remembers."""
        chunks = self.history.routed_chunks(prompt.keys)
        return 0 if chunks and prompt.keys[chunks - 1] in self.loads.computing else chunks

    def _in_turn(self, candidates: Sequence[Candidate], counts: bool) -> list[str]:
        replicas = sorted(candidate.replica for candidate in candidates)
        first = self._next_turn % len(replicas)
        if counts:
            self._next_turn += 1
        return replicas[first:] + replicas[:first]

    def _decide_by_cache(self, prompt: Prompt, predicted: Forecast, loads: Loads, counts: bool) -> Decision:
        previous = self.history.previous_turn(prompt, predicted.cached_chunks, counts)
        if previous is not None:
            _credit_last_blocks(prompt, predicted, previous)
            return self._soonest_first(predicted, loads, previous.replica, spread=False)
        spread = self._deserves_another_copy(prompt, predicted, counts)
        return self._soonest_first(predicted, loads, None, spread)

    def _deserves_another_copy(self, prompt: Prompt, predicted: Forecast, counts: bool) -> bool:
        """Bringing a popular prefix to one more replica is paid once and used often, so no request is charged it."""
        if not predicted.cached_chunks:
            return False
        last_key = prompt.keys[predicted.cached_chunks - 1]
        if last_key in self.loads.computing:  # a second replica would have to compute it too
            return False
        copies = int(np.count_nonzero(predicted.hbm_chunks >= predicted.cached_chunks))
        branches = self.history.branch(last_key, counts)
        return branches >= _REQUESTS_PER_COPY * max(1, copies)

    def _soonest_first(self, predicted: Forecast, loads: Loads, previous_replica: str | None, spread: bool) -> Decision:
        """Ranks by predicted time to first token. With `spread`, a restore is free and an HBM hit breaks no tie."""
        predictions_s = loads.queued_s + predicted.prefill_s
        if not spread:
            predictions_s += predicted.restores.total_s
        order = predictions_s.argsort()
        (tied,) = (predictions_s <= predictions_s[order[0]] * (1 + _TIE_SHARE) + _TIE_S).nonzero()
        reason = "soonest"
        if len(tied) > 1:
            sort_keys = {
                "longest_hbm_hit": predicted.hbm_chunks[tied] * (0 if spread else -1),
                "previous_turn": tied != predicted.index_of.get(previous_replica or "", -1),
            }
            tied_order = np.lexsort((loads.recent[tied], loads.active[tied], *reversed(sort_keys.values())))
            order[: len(tied)] = tied[tied_order]
            first, second = tied_order[:2]
            reason = next((name for name, key in sort_keys.items() if key[first] != key[second]), "least_loaded")

        if len(order) == 1:
            reason = "only_replica"
        elif spread:
            reason = "spreading_prefix"
        return Decision(self._lineup.replicas[order].tolist(), predicted, reason, loads)


def _credit_last_blocks(prompt: Prompt, predicted: Forecast, previous: PreviousTurn) -> None:
    """Shortens the prefill of the replica that served the turn before, if that turn ended within the next chunk.

    The index shows only whole chunks. A replica that still holds all of those most likely holds the blocks after them.
    """
    indexed_tokens = predicted.cached_chunks * prompt.chunk_tokens
    if not indexed_tokens < previous.tokens < indexed_tokens + prompt.chunk_tokens:
        return
    index = predicted.index_of.get(previous.replica)
    if index is not None and predicted.hbm_chunks[index] == predicted.cached_chunks:
        predicted.prefill_s[index] *= (prompt.tokens - previous.tokens) / (prompt.tokens - indexed_tokens)
