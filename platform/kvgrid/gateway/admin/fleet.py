"""Asks all replicas or all shards at once. One that does not answer is named, and stops nothing."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from kvgrid.cluster.supervisor_api import ShardProblems, SupervisorApi
from kvgrid.gateway.admin.answers import Unreachable, UnreachableReplica, UnreachableShard
from kvgrid.gateway.backend import Backend
from kvgrid.replica.api import ReplicaApi
from kvgrid_cache.index.feed import ShardInfo
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.named_actor import Remote
from kvgrid_cache.pool.greeting import greet_shards
from kvgrid_cache.shard.api import ShardApi, shard_actor

QUERY_TIMEOUT_S = 5.0
"""For a call that only reads."""
WORK_TIMEOUT_S = 120.0
"""For a call that may have to wait for drives or for an engine."""

Result = TypeVar("Result")
Failure = TypeVar("Failure", bound=Unreachable)


class Replies(NamedTuple, Generic[Result, Failure]):
    """What came of one call to many replicas or shards."""

    answers: list[Result]
    failures: list[Failure]


def _problem(error: BaseException) -> str:
    """The last line of an error, since Ray puts a traceback before it. A TimeoutError has no text."""
    lines = str(error).strip().splitlines()
    return lines[-1] if lines else "it did not answer in time"


class Fleet:
    """All replicas and shards of the application, as one gateway knows them."""

    def __init__(
        self, app: str, backends: Sequence[Backend], supervisor: Remote[SupervisorApi], mirror: Mirror
    ) -> None:
        self._app = app
        self.backends = backends
        self.supervisor = supervisor
        self.mirror = mirror
        self._shard_problems: ShardProblems = {}
        """The supervisor's last answer. While the supervisor is away, the shards in the index are added to it."""
        self.supervisor_error: str | None = None
        """Why the last call for the list of shards failed, if it did."""

    def backend_for(self, model: str | None) -> Backend:
        """An unknown model goes to the first backend, whose vLLM words the error."""
        for backend in self.backends:
            if backend.serves(model):
                return backend
        return self.backends[0]

    def shard(self, node: str) -> Remote[ShardApi]:
        return shard_actor(self._app, node)

    async def greet_shards(self) -> None:
        """Runs until it is cancelled, so that the shards can be asked while Ray's head is away."""
        await greet_shards(self.mirror, self.shard)

    async def ask_replicas(
        self, call: Callable[[ReplicaApi], Awaitable[Result]], timeout_s: float, of: Backend | None = None
    ) -> Replies[Result, UnreachableReplica]:
        """Makes `call` on the replicas `of` one model, or else on those of all models."""
        backends = [of] if of else self.backends
        asked = [(backend, candidate) for backend in backends for candidate in backend.replicas.running]
        calls = [call(backend.replicas.replica(candidate.replica, timeout_s)) for backend, candidate in asked]
        results = await asyncio.gather(*calls, return_exceptions=True)

        replies: Replies[Result, UnreachableReplica] = Replies([], [])
        for (backend, candidate), result in zip(asked, results, strict=True):
            if isinstance(result, BaseException):
                failure = UnreachableReplica(
                    id=candidate.replica, node=candidate.node, model=backend.name, problems=[_problem(result)]
                )
                replies.failures.append(failure)
            else:
                replies.answers.append(result)
        return replies

    async def ask_shards(
        self, call: Callable[[ShardApi], Awaitable[Result]], timeout_s: float, leave_out: Sequence[Unreachable] = ()
    ) -> Replies[Result, UnreachableShard]:
        """Makes `call` on every shard. Raises ConnectionError if neither the supervisor nor the index has named one.

        `leave_out` takes the failures of an earlier call. Those shards are not waited for again, and count as failed.
        """

        async def ask(node: str, known_problem: str | None) -> Result:
            try:
                return await call(self.shard(node).within(timeout_s))
            except ConnectionError as error:
                raise ConnectionError(known_problem or str(error)) from None

        await self._refresh_shards()
        left_out = {failure["node"]: failure for failure in leave_out if failure["id"] is None}
        asked = {node: problem for node, problem in self._shard_problems.items() if node not in left_out}
        results = await asyncio.gather(*(ask(node, problem) for node, problem in asked.items()), return_exceptions=True)

        replies: Replies[Result, UnreachableShard] = Replies([], list(left_out.values()))
        for node, result in zip(asked, results, strict=True):
            if isinstance(result, BaseException):
                replies.failures.append(UnreachableShard(id=None, node=node, problems=[_problem(result)]))
            else:
                replies.answers.append(result)
        return replies

    async def wait_for(self, marks: Sequence[FeedMark | None], unreachable: Sequence[Unreachable]) -> bool:
        """Waits until this gateway's mirror and those of the shards show `marks`. Returns whether all came to.

        The shards among `unreachable` are not waited for. A mark of None can never be shown.
        """
        known = [mark for mark in marks if mark is not None]
        try:
            async with asyncio.timeout(QUERY_TIMEOUT_S):
                for mark in known:
                    await self.mirror.wait_for(mark)
        except TimeoutError:
            return False
        shards = await self.ask_shards(
            lambda shard: shard.wait_for(known, QUERY_TIMEOUT_S), QUERY_TIMEOUT_S, leave_out=unreachable
        )
        return None not in marks and all(failure in unreachable for failure in shards.failures)

    async def _refresh_shards(self) -> None:
        try:
            self._shard_problems = await self.supervisor.within(QUERY_TIMEOUT_S).shards()
            self.supervisor_error = None
        except ConnectionError as error:
            for owner in self.mirror.owners.values():
                if isinstance(owner.info, ShardInfo):
                    self._shard_problems.setdefault(owner.info.node, None)
            if not self._shard_problems:
                raise
            self.supervisor_error = str(error)
