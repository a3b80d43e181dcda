"""Makes Ray Serve follow the router's ranking. It decides nothing, because an exception here hangs the request."""

from typing import NamedTuple

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from kvgrid_router.cost import Candidate
from kvgrid_router.roster import Roster, set_roster


class Preference(NamedTuple):
    """The replicas that a call should go to, best first. Pass it to a handle's call as `prefer=`."""

    ranking: list[str]
    strict: bool = False
    """If true, the call waits for a ranked replica and takes no other."""


class RankedRouter(RequestRouter):
    """Sends each call where its `Preference` says, and keeps the deployment's roster up to date.

    Serve makes one for each deployment that a process calls, and calls its methods on the handle's event loop.
    """

    def initialize_state(self, deployment: str) -> None:
        self._deployment = deployment

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._update_roster()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._update_roster()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns groups of replicas. Serve tries the groups in order."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        ranking, strict = pending_request.kwargs.get("prefer") or Preference([])
        others = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        ranks = [[others.pop(name)] for name in ranking if name in others]
        if not strict:
            ranks.append(list(others.values()))
        return ranks

    def _update_roster(self) -> None:
        replicas = {replica_id.unique_id: replica for replica_id, replica in self.curr_replicas.items()}
        candidates = [Candidate(name, replica.node_id) for name, replica in replicas.items()]
        metadata = {name: replica.replica_metadata for name, replica in replicas.items()}
        set_roster(self._deployment, Roster(candidates, metadata))
