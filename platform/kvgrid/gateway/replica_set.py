"""One model's replicas, as Serve shows them to a gateway."""

import asyncio
from contextvars import Context

from ray.serve.handle import DeploymentHandle

from kvgrid.messages import Call, Geometry, rank_name
from kvgrid.replica.api import Identity, ReplicaApi, ReplicaMetadata
from kvgrid_cache.named_actor import proxy
from kvgrid_router.cost import Candidate
from kvgrid_router.roster import Roster, get_roster
from kvgrid_router.serve_adapter import Preference


class ReplicaSet:
    """Knows which replicas of a deployment run and what they have published, and calls them through Serve."""

    def __init__(self, deployment: str, handle: DeploymentHandle) -> None:
        self._deployment = deployment
        self._handle = handle
        handle.options()  # this starts the handle's router, which keeps the roster
        self._ranks_of: Roster[ReplicaMetadata] | None = None
        self._ranks: list[Candidate] = []

    @property
    def roster(self) -> Roster[ReplicaMetadata]:
        return get_roster(self._deployment)

    @property
    def running(self) -> list[Candidate]:
        return self.roster.candidates

    @property
    def ranks(self) -> list[Candidate]:
        """What the router chooses among: each data-parallel rank, by its `rank_name`."""
        roster = self.roster
        if roster is not self._ranks_of:  # Serve's router replaces the roster when anything changes
            self._ranks_of = roster
            self._ranks = [rank for replica in roster.candidates for rank in _ranks(replica, roster)]
        return self._ranks

    @property
    def geometries(self) -> list[Geometry]:
        """One for each replica that uses the cache. They can differ during a rolling update."""
        published = (metadata.get("geometry") for metadata in self.roster.metadata.values())
        return [geometry for geometry in published if geometry is not None]

    @property
    def geometry(self) -> Geometry | None:
        """The geometry that the gateway derives keys for. None if no running replica uses the cache."""
        for metadata in self.roster.metadata.values():
            geometry = metadata.get("geometry")
            if geometry is not None:
                return geometry
        return None

    @property
    def routing_geometry(self) -> Geometry | None:
        """For keys that serve routing alone. None unless a replica bypasses the cache, but keeps prefixes."""
        published = (metadata.get("routing_geometry") for metadata in self.roster.metadata.values())
        return next(filter(None, published), None)

    @property
    def adapters(self) -> dict[str, str | None]:
        """The content digest of each LoRA adapter, by name. None for an adapter that bypasses the cache."""
        adapters: dict[str, str | None] = {}
        for metadata in self.roster.metadata.values():
            adapters.update(metadata.get("adapters", {}))
        return adapters

    def has(self, name: str) -> bool:
        """Whether a replica or a rank of this name is running."""
        return any(candidate.replica == name for candidate in (*self.running, *self.ranks))

    def replica(self, replica: str, timeout_s: float) -> ReplicaApi:
        """The methods of one replica. A call raises TimeoutError after `timeout_s`, or else any error of Serve's."""
        return self._api(Preference([replica], strict=True), timeout_s)

    async def let_serve_choose(self, call: Call, preference: Preference) -> Identity:
        """Serve holds the call while no replica is running, and its autoscaler then counts the call as queued."""
        return await self._api(preference, timeout_s=None).identify(call)

    def _api(self, preference: Preference, timeout_s: float | None) -> ReplicaApi:
        async def send(method: str, *arguments: object, **keywords: object) -> object:
            async with asyncio.timeout(timeout_s):
                # Each call gets a context of its own. Serve's router mixes up concurrent calls that share a request's
                # id, and spins on them.
                remote = self._handle.options(method_name=method).remote
                response = Context().run(remote, *arguments, prefer=preference, **keywords)
                try:
                    return await response
                except BaseException:
                    response.cancel()
                    raise

        return proxy(ReplicaApi, send)


def _ranks(replica: Candidate, roster: Roster[ReplicaMetadata]) -> list[Candidate]:
    nodes = roster.metadata.get(replica.replica, {}).get("rank_nodes", [])
    return [Candidate(rank_name(replica.replica, rank), node) for rank, node in enumerate(nodes)] or [replica]
