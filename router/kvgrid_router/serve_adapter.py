"""Makes Ray Serve follow the router's ranking. It decides nothing, because an exception here hangs the request."""

from typing import Any, NamedTuple

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from kvgrid_router.cost import Candidate
from kvgrid_router.roster import Roster, set_roster


class Preference(NamedTuple):
    """Pass it to a handle call as `prefer=`."""

    ranking: list[str]
    strict: bool = False
    """Wait for a ranked replica rather than take another."""


class RankedRouter(RequestRouter):
    def initialize_state(self, deployment: str) -> None:
        self._deployment = deployment

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._publish()

    def on_replica_actor_died(self, replica_id: Any) -> None:
        super().on_replica_actor_died(replica_id)
        self._publish()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        ranking, strict = pending_request.kwargs.get("prefer") or Preference([])
        others = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        ranks = [[others.pop(name)] for name in ranking if name in others]
        return ranks if strict else [*ranks, list(others.values())]

    def _publish(self) -> None:
        replicas = {replica_id.unique_id: replica for replica_id, replica in self.curr_replicas.items()}
        candidates = [Candidate(name, replica.node_id) for name, replica in replicas.items()]
        metadata = {name: replica.replica_metadata for name, replica in replicas.items()}
        set_roster(self._deployment, Roster(candidates, metadata))
