"""Asks all replicas or all shards at once. One that does not answer is named, and stops nothing."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from kvgrid.gateway.backend import Backend
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.named_actor import NamedActor, shard_name

QUICK_S, WORK_S = 5.0, 120.0
"""Timeouts, for a question and for work."""


class Replies(NamedTuple):
    answers: list[Any]
    failures: list[dict[str, Any]]


async def _collect(calls: list[tuple[dict[str, Any], Awaitable[Any]]]) -> Replies:
    results = await asyncio.gather(*(call for _, call in calls), return_exceptions=True)
    replies = Replies([], [])
    for (who, _), result in zip(calls, results, strict=True):
        if isinstance(result, BaseException):
            lines = str(result).strip().splitlines()
            replies.failures.append(who | {"problems": [lines[-1] if lines else "it did not answer in time"]})
        else:
            replies.answers.append(result)
    return replies


class Fleet:
    def __init__(self, app: str, backends: Sequence[Backend], supervisor: NamedActor, mirror: Mirror) -> None:
        self._app, self.backends, self.supervisor, self.mirror = app, backends, supervisor, mirror
        self._shard_problems: dict[str, str | None] = {}
        self.supervisor_error: str | None = None

    def backend_for(self, model: str | None) -> Backend:
        """An unknown model goes to the first, whose vLLM words the error."""
        return next((backend for backend in self.backends if backend.serves(model)), self.backends[0])

    def shard(self, node: str) -> NamedActor:
        return NamedActor(shard_name(self._app, node))

    async def ask_replicas(
        self, method: str, timeout_s: float, *arguments: object, of: Backend | None = None
    ) -> Replies:
        return await _collect(
            [
                (
                    {"id": replica, "node": node, "model": backend.names[0]},
                    backend.call(replica, method, *arguments, timeout_s=timeout_s),
                )
                for backend in ([of] if of else self.backends)
                for replica, node in backend.roster.candidates
            ]
        )

    async def ask_shards(
        self, method: str, timeout_s: float, *arguments: object, leave_out: Sequence[dict[str, Any]] = ()
    ) -> Replies:
        """`leave_out` takes the failures of an earlier round, so that nobody is waited for twice."""

        async def ask(node: str, problem: str | None) -> Any:
            try:
                return await self.shard(node).call(method, *arguments, timeout_s=timeout_s)
            except ConnectionError as error:
                raise ConnectionError(problem or str(error)) from None

        try:
            self._shard_problems, self.supervisor_error = await self.supervisor.call("shards", timeout_s=QUICK_S), None
        except ConnectionError as error:
            if not self._shard_problems:
                raise
            self.supervisor_error = str(error)
        failed = {failure["node"]: failure for failure in leave_out if failure["id"] is None}
        asked = {node: problem for node, problem in self._shard_problems.items() if node not in failed}
        answers, failures = await _collect([({"id": None, "node": node}, ask(node, asked[node])) for node in asked])
        return Replies(answers, [*failed.values(), *failures])

    async def wait_for(self, marks: list[FeedMark | None], unreachable: Sequence[dict[str, Any]]) -> bool:
        """Whether this gateway's mirror, and that of every shard that answers, came to show `marks`."""
        known = list(filter(None, marks))
        with suppress(TimeoutError):
            async with asyncio.timeout(QUICK_S):
                for mark in known:
                    await self.mirror.wait_for(mark)
            shards = await self.ask_shards("wait_for", QUICK_S, known, QUICK_S, leave_out=unreachable)
            return None not in marks and all(failure in unreachable for failure in shards.failures)
        return False
