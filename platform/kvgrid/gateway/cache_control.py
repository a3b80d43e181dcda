"""The /cache routes' work, across all replicas and shards. One that does not answer is named, and stops nothing."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

from kvgrid.gateway.backend import Backend
from kvgrid.gateway.errors import Refusal
from kvgrid_cache.chunk import Tier
from kvgrid_cache.errors import SetupError
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.index.publisher import Position
from kvgrid_cache.named_actor import NamedActor, shard_name

_STATUS_TIMEOUT_S = 5.0
_WORK_TIMEOUT_S = 120.0
_MIRROR_TIMEOUT_S = 5.0


class _Replies(NamedTuple):
    answers: list[Any]
    failures: list[dict[str, Any]]


async def _collect(calls: list[tuple[dict[str, Any], Any]]) -> _Replies:
    results = await asyncio.gather(*(call for _, call in calls), return_exceptions=True)
    replies = _Replies([], [])
    for (who, _), result in zip(calls, results, strict=True):
        if isinstance(result, BaseException):
            lines = str(result).strip().splitlines()
            replies.failures.append(who | {"problems": [lines[-1] if lines else "it did not answer in time"]})
        else:
            replies.answers.append(result)
    return replies


def _choose_node(name: str, shards: list[dict[str, Any]]) -> str:
    """By shard id, or by the start of a node id."""
    nodes: list[str] = [shard["node"] for shard in shards if name == shard["id"] or shard["node"].startswith(name)]
    if len(nodes) != 1:
        known = ", ".join(sorted(shard["node"][:12] for shard in shards))
        status, found = (HTTPStatus.CONFLICT, "several nodes") if nodes else (HTTPStatus.NOT_FOUND, "no node")
        raise Refusal(status, f"{name!r} names {found}. The nodes with a shard are {known}.")
    return nodes[0]


class CacheControl:
    def __init__(self, index: IndexAddress, backends: Sequence[Backend], supervisor: NamedActor, mirror: Mirror):
        self._index, self._backends, self._supervisor, self._mirror = index, backends, supervisor, mirror

    async def status(self) -> dict[str, Any]:
        replicas, shards = await asyncio.gather(
            self._ask_replicas("status", _STATUS_TIMEOUT_S), self._ask_shards("status", _STATUS_TIMEOUT_S)
        )
        index = {
            "kind": "redis" if self._index.redis_url else "embedded",
            "chunks": len(self._mirror),
            "problems": [self._mirror.error] if self._mirror.error else [],
        }
        return {
            "replicas": sorted(replicas.answers + replicas.failures, key=lambda replica: replica["id"]),
            "shards": sorted(shards.answers + shards.failures, key=lambda shard: shard["node"]),
            "index": index,
            "reuses_tokens": {backend.names[0]: backend.reuses_tokens for backend in self._backends},
        }

    async def flush(self) -> dict[str, Any]:
        replicas = await self._ask_replicas("flush", _WORK_TIMEOUT_S)
        shards = await self._ask_shards("flush", _WORK_TIMEOUT_S)
        if len(shards.answers) > 1:  # a shard that was done early may since have taken in another's chunks
            shards = await self._ask_shards("flush", _WORK_TIMEOUT_S, leave_out=shards.failures)
        answers = replicas.answers + shards.answers
        return {
            "dropped": sum(dropped for dropped, _ in answers),
            "indexed": await self._reach([position for _, position in answers], shards.failures),
            "unreachable": replicas.failures + shards.failures,
        }

    async def clear(self, tiers: Sequence[Tier]) -> dict[str, Any]:
        replies = []
        if Tier.DRAM in tiers and Tier.DISK not in tiers:
            await self.flush()  # what is on its way to disk is not being cleared
        if stored := [tier for tier in tiers if tier is not Tier.HBM]:
            epochs = await self._supervisor.call("begin_clear", stored, timeout_s=_WORK_TIMEOUT_S)
            replies.append(await self._ask_shards("catch_up", _STATUS_TIMEOUT_S * 3, epochs))
        # Last, or a request in between could load what is being cleared back into HBM.
        if Tier.HBM in tiers:
            replies.append(await self._ask_replicas("clear_hbm", _WORK_TIMEOUT_S))
        unreachable = [failure for reply in replies for failure in reply.failures]
        await self._reach([position for reply in replies for position in reply.answers], unreachable)
        return {"cleared": list(tiers), "unreachable": unreachable}

    async def drain(self, name: str, undo: bool) -> dict[str, Any]:
        """Copies a node's chunks to the other nodes' disks, and sends it no more. It may take as long as it needs."""
        shards = await self._ask_shards("status", _STATUS_TIMEOUT_S)
        node = _choose_node(name, shards.answers + shards.failures)
        shard = NamedActor(shard_name(self._index.app, node))
        try:
            position = await shard.call("set_draining", not undo, timeout_s=_WORK_TIMEOUT_S)
        except SetupError as error:
            raise Refusal(HTTPStatus.CONFLICT, str(error)) from None
        await self._reach([position], shards.failures)
        if undo:
            return {"node": node, "draining": False, "moved": 0, "not_moved": 0}
        await self.flush()
        counts = await shard.call("spread", timeout_s=None)
        await self.flush()
        return {"node": node, "draining": True, **counts}

    async def _ask_replicas(self, method: str, timeout_s: float) -> _Replies:
        return await _collect(
            [
                ({"id": replica, "node": node}, backend.call(replica, method, timeout_s=timeout_s))
                for backend in self._backends
                for replica, node in backend.roster.candidates
            ]
        )

    async def _ask_shards(
        self, method: str, timeout_s: float, *arguments: object, leave_out: Sequence[dict[str, Any]] = ()
    ) -> _Replies:
        """`leave_out` takes the failures of an earlier round, so that nobody is waited for twice."""

        async def ask(node: str, problem: str | None) -> Any:
            try:
                return await NamedActor(shard_name(self._index.app, node)).call(method, *arguments, timeout_s=timeout_s)
            except ConnectionError as error:
                raise ConnectionError(problem or str(error)) from None

        states = await self._supervisor.call("shards", timeout_s=_STATUS_TIMEOUT_S * 3)
        failed = {failure["node"]: failure for failure in leave_out if failure["id"] is None}
        answers, failures = await _collect(
            [({"id": None, "node": node}, ask(node, problem)) for node, problem in states.items() if node not in failed]
        )
        return _Replies(answers, [*failed.values(), *failures])

    async def _reach(self, positions: list[Position | None], unreachable: Sequence[dict[str, Any]]) -> bool:
        """Whether this gateway's mirror, and that of every shard that answers, came to show `positions`."""
        known = list(filter(None, positions))
        with suppress(TimeoutError):
            async with asyncio.timeout(_MIRROR_TIMEOUT_S):
                for position in known:
                    await self._mirror.reach(position)
            shards = await self._ask_shards("reach", _MIRROR_TIMEOUT_S, known, _MIRROR_TIMEOUT_S, leave_out=unreachable)
            return None not in positions and all(failure in unreachable for failure in shards.failures)
        return False
