"""Cache control that concerns whole tiers, tenants, models or nodes."""

from collections.abc import Sequence
from http import HTTPStatus
from itertools import chain

from kvgrid.config.section import suggest
from kvgrid.gateway.admin.answers import (
    ClearAnswer,
    DrainAnswer,
    EvictAnswer,
    FlushAnswer,
    ShardEntry,
    Unreachable,
    UnreachableShard,
)
from kvgrid.gateway.admin.fleet import QUERY_TIMEOUT_S, WORK_TIMEOUT_S, Fleet
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.pool_split import short_node_id
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.shared.clears import tier_scope
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.epochs import model_scope, tenant_scope
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import model_tag, tenant_tag

_CATCH_UP_TIMEOUT_S = 3 * QUERY_TIMEOUT_S


def _find_node(name: str, shards: list[ShardEntry]) -> str:
    """The node that `name` stands for: a shard's id, or the start of a node's id."""
    nodes = [shard["node"] for shard in shards if name == shard["id"] or shard["node"].startswith(name)]
    if len(nodes) == 1:
        return nodes[0]
    known = ", ".join(sorted(short_node_id(shard["node"]) for shard in shards))
    if nodes:
        raise Refusal(HTTPStatus.CONFLICT, f"{name!r} names several nodes. The nodes with a shard are {known}.")
    raise Refusal(HTTPStatus.NOT_FOUND, f"{name!r} names no node. The nodes with a shard are {known}.")


def _not_yet(node: str, problem: str, undo: bool) -> Refusal:
    effect = "take chunks again" if undo else "drain"
    return Refusal(
        HTTPStatus.SERVICE_UNAVAILABLE,
        f"The shard of node {short_node_id(node)} does not answer ({problem}). It will {effect} when it is back, "
        "as `kvgrid status` will show.",
    )


class CacheControl:
    """Flushes, clears and drains the cache. Each method waits until the index shows what it has done."""

    def __init__(self, fleet: Fleet, shared_location: str | None) -> None:
        self._fleet = fleet
        self._shared_location = shared_location

    async def flush(self) -> FlushAnswer:
        replicas = await self._fleet.ask_replicas(lambda replica: replica.flush(), WORK_TIMEOUT_S)
        shards = await self._fleet.ask_shards(lambda shard: shard.flush(), WORK_TIMEOUT_S)
        if len(shards.answers) > 1:  # a shard that was done early may since have taken in another's chunks
            shards = await self._fleet.ask_shards(lambda shard: shard.flush(), WORK_TIMEOUT_S, shards.failures)
        marks = [mark for result in replicas.answers for mark in result.marks]
        marks += [result.mark for result in shards.answers]
        dropped = [result.dropped for result in replicas.answers] + [result.dropped for result in shards.answers]
        return FlushAnswer(
            dropped=sum(dropped),
            indexed=await self._fleet.wait_for(marks, shards.failures),
            unreachable=[*replicas.failures, *shards.failures],
        )

    async def clear(self, tiers: Sequence[Tier]) -> ClearAnswer:
        if Tier.DRAM in tiers and Tier.DISK not in tiers:
            await self.flush()  # the chunks that are on their way to disk must survive
        scopes = [tier.value for tier in tiers if tier is not Tier.HBM]
        if Tier.DISK in tiers and self._shared_location:
            scopes.append(tier_scope(self._shared_location))
        unreachable = await self._clear(scopes, hbm=Tier.HBM in tiers)
        return ClearAnswer(cleared=list(tiers), unreachable=unreachable)

    async def purge_tenant(self, tenant: str) -> EvictAnswer:
        """vLLM does not know whose blocks are whose, so every tenant loses what is in HBM."""
        unreachable = await self._clear([tenant_scope(tenant_tag(tenant))], hbm=True)
        unreachable += await self.released_shards()
        return EvictAnswer(tenant=tenant, unreachable=unreachable)

    async def evict_model(self, name: str) -> EvictAnswer:
        backends = {served: backend for backend in self._fleet.backends for served in backend.names}
        if name not in backends:
            raise Refusal(HTTPStatus.NOT_FOUND, f"There is no model {name!r}; {suggest(name, backends)}")
        backend = backends[name]
        # During a rolling update, the model has two namespaces.
        scopes = {model_scope(model_tag(geometry.namespace)) for geometry in backend.replicas.geometries}
        if not scopes:
            raise Refusal(HTTPStatus.CONFLICT, f"No replica of {name} uses the cache, so its chunks cannot be told.")
        unreachable = await self._clear(list(scopes), hbm=True, of=backend)
        return EvictAnswer(model=name, unreachable=unreachable)

    async def drain(self, name: str, undo: bool) -> DrainAnswer:
        """Copies a node's chunks to the other nodes' disks, and sends it no more. It may take as long as it needs."""
        shards = await self._fleet.ask_shards(lambda shard: shard.status(), QUERY_TIMEOUT_S)
        away = [*shards.failures, *await self.released_shards()]
        node = _find_node(name, [*shards.answers, *away])
        silent = [failure["problems"][0] for failure in away if failure["node"] == node]
        if undo or silent:
            await self._fleet.supervisor.within(WORK_TIMEOUT_S).place_drain(node, not undo)
        if silent:
            raise _not_yet(node, silent[0], undo)
        shard = self._fleet.shard(node)
        try:
            mark = await shard.within(WORK_TIMEOUT_S).set_draining(not undo)
            await self._fleet.wait_for([mark], shards.failures)
            if undo:
                return DrainAnswer(node=node, draining=False, moved=0, not_moved=0)
            await self.flush()
            try:
                counts = await shard.within(None).spread()
            except ConnectionError as error:
                raise _not_yet(node, str(error), undo) from None
        except SetupError as error:
            raise Refusal(HTTPStatus.CONFLICT, str(error)) from None
        await self.flush()
        return DrainAnswer(node=node, draining=True, **counts)

    async def released_shards(self) -> list[UnreachableShard]:
        """Their disks still hold their chunks, and they return if the autoscaler leaves their nodes."""
        try:
            overview = await self._fleet.supervisor.within(QUERY_TIMEOUT_S).overview()
        except ConnectionError:  # its successor gives every node a shard again
            return []
        problem = "its shard has stopped for the autoscaler, and returns if the node stays"
        return [
            UnreachableShard(id=None, node=note["node"], problems=[problem])
            for note in overview["nodes"]
            if note["state"] == "released"
        ]

    async def _clear(self, scopes: list[str], hbm: bool, of: Backend | None = None) -> list[Unreachable]:
        """Clears `scopes` on all shards. With `hbm` it also clears the engines `of` one model, or else of all."""
        marks: list[FeedMark | None] = []
        unreachable: list[Unreachable] = []
        if scopes:
            epochs = await self._fleet.supervisor.within(WORK_TIMEOUT_S).begin_clear(scopes)
            shards = await self._fleet.ask_shards(lambda shard: shard.catch_up(epochs), _CATCH_UP_TIMEOUT_S)
            marks += shards.answers
            unreachable += shards.failures
        if hbm:  # HBM comes last, or a request in between could load the cleared chunks back into it
            replicas = await self._fleet.ask_replicas(lambda replica: replica.clear_hbm(), WORK_TIMEOUT_S, of=of)
            marks += chain.from_iterable(replicas.answers)
            unreachable += replicas.failures
        await self._fleet.wait_for(marks, unreachable)
        return unreachable
