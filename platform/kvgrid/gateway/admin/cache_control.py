"""Cache control that concerns whole tiers, tenants, models or nodes."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from kvgrid.config.settings import suggest
from kvgrid.gateway.admin.fleet import QUICK_S, WORK_S, Fleet
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.errors import Refusal
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.epochs import model_scope, tenant_scope
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import model_tag, tenant_tag


def _choose_node(name: str, shards: list[dict[str, Any]]) -> str:
    """By shard id, or by the start of a node id."""
    nodes: list[str] = [shard["node"] for shard in shards if name == shard["id"] or shard["node"].startswith(name)]
    if len(nodes) != 1:
        known = ", ".join(sorted(shard["node"][:12] for shard in shards))
        status, found = (HTTPStatus.CONFLICT, "several nodes") if nodes else (HTTPStatus.NOT_FOUND, "no node")
        raise Refusal(status, f"{name!r} names {found}. The nodes with a shard are {known}.")
    return nodes[0]


class CacheControl:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def flush(self) -> dict[str, Any]:
        replicas = await self._fleet.ask_replicas("flush", WORK_S)
        shards = await self._fleet.ask_shards("flush", WORK_S)
        if len(shards.answers) > 1:  # a shard that was done early may since have taken in another's chunks
            shards = await self._fleet.ask_shards("flush", WORK_S, leave_out=shards.failures)
        answers = replicas.answers + shards.answers
        return {
            "dropped": sum(dropped for dropped, _ in answers),
            "indexed": await self._fleet.wait_for([mark for _, mark in answers], shards.failures),
            "unreachable": replicas.failures + shards.failures,
        }

    async def clear(self, tiers: Sequence[Tier]) -> dict[str, Any]:
        if Tier.DRAM in tiers and Tier.DISK not in tiers:
            await self.flush()  # what is on its way to disk is not being cleared
        scopes = [tier.value for tier in tiers if tier is not Tier.HBM]
        return {"cleared": list(tiers), "unreachable": await self._clear(scopes, Tier.HBM in tiers)}

    async def purge_tenant(self, tenant: str) -> dict[str, Any]:
        """vLLM does not know whose blocks are whose, so every tenant loses what is in HBM."""
        return {"tenant": tenant, "unreachable": await self._clear([tenant_scope(tenant_tag(tenant))], True)}

    async def evict_model(self, name: str) -> dict[str, Any]:
        backends = {served: backend for backend in self._fleet.backends for served in backend.names}
        if name not in backends:
            raise Refusal(HTTPStatus.NOT_FOUND, f"There is no model {name!r}; {suggest(name, backends)}")
        geometries = [meta.get("geometry") for meta in backends[name].roster.metadata.values()]  # an update runs two
        if not (scopes := {model_scope(model_tag(geometry.namespace)) for geometry in filter(None, geometries)}):
            raise Refusal(HTTPStatus.CONFLICT, f"No replica of {name} uses the cache, so its chunks cannot be told.")
        return {"model": name, "unreachable": await self._clear(list(scopes), True, backends[name])}

    async def drain(self, name: str, undo: bool) -> dict[str, Any]:
        """Copies a node's chunks to the other nodes' disks, and sends it no more. It may take as long as it needs."""
        shards = await self._fleet.ask_shards("status", QUICK_S)
        node = _choose_node(name, shards.answers + shards.failures)
        shard = self._fleet.shard(node)
        try:
            mark = await shard.call("set_draining", not undo, timeout_s=WORK_S)
        except SetupError as error:
            raise Refusal(HTTPStatus.CONFLICT, str(error)) from None
        await self._fleet.wait_for([mark], shards.failures)
        if undo:
            return {"node": node, "draining": False, "moved": 0, "not_moved": 0}
        await self.flush()
        counts = await shard.call("spread", timeout_s=None)
        await self.flush()
        return {"node": node, "draining": True, **counts}

    async def _clear(self, scopes: list[str], hbm: bool, of: Backend | None = None) -> list[dict[str, Any]]:
        """Returns who could not be reached."""
        replies = []
        if scopes:
            epochs = await self._fleet.supervisor.call("begin_clear", scopes, timeout_s=WORK_S)
            replies.append(await self._fleet.ask_shards("catch_up", 3 * QUICK_S, epochs))
        if hbm:  # last, or a request in between could load what is being cleared back into HBM
            replies.append(await self._fleet.ask_replicas("clear_hbm", WORK_S, of=of))
        unreachable = [failure for reply in replies for failure in reply.failures]
        await self._fleet.wait_for([mark for reply in replies for mark in reply.answers], unreachable)
        return unreachable
