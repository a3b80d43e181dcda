"""`Records` in Redis. Each call is one run of records.lua."""

from collections import deque
from importlib.resources import files
from typing import Any, NamedTuple, cast

from kvgrid.responses.records import MAX_DROPS, RECORD_OVERHEAD_BYTES, Outcome, Record, Terms
from kvgrid_cache.index.redis_client import RedisClient

_FORMAT = 1
_REMOVAL_MEMORY_MS = 15 * 60 * 1000
_MAX_REMOVALS = 10_000


class _Removal(NamedTuple):
    """A deletion, or with no name a purge."""

    tenant: str
    name: str
    at_ms: int


class RedisRecords:
    """The records of an application with Redis, which outlive its cluster. `Records` describes its methods.

    After a failover the new primary may lack the last removals. So `trim` repeats those that this process made lately.
    """

    def __init__(self, url: str, app: str, timeout_s: float) -> None:
        self._client = RedisClient(url, timeout_s)
        self._script = files(__package__).joinpath("records.lua").read_bytes()
        self._prefix = f"kvgrid:{_FORMAT}:{app}:responses"
        self._deletions = deque[_Removal](maxlen=_MAX_REMOVALS)
        self._purges = deque[_Removal](maxlen=_MAX_REMOVALS)

    async def put(self, terms: Terms, tenant: str, record: Record, began_ms: int) -> Outcome:
        outcome = await self._run("put", terms, tenant, began_ms, *record)
        return cast(Outcome, outcome.decode())

    async def response(self, terms: Terms, tenant: str, name: str) -> bytes | None:
        return cast(bytes | None, await self._run("response", terms, tenant, name))

    async def turns(self, terms: Terms, tenant: str, name: str) -> list[bytes]:
        return cast(list[bytes], await self._run("turns", terms, tenant, name))

    async def delete(self, terms: Terms, tenant: str, name: str) -> bool:
        was_there = bool(await self._run("delete", terms, tenant, name))
        if was_there:
            self._deletions.append(_Removal(tenant, name, terms.now_ms))
        return was_there

    async def purge(self, terms: Terms, tenant: str) -> None:
        await self._run("purge", terms, tenant)
        self._purges.append(_Removal(tenant, "", terms.now_ms))

    async def trim(self, terms: Terms) -> bool:
        if await self._run("trim", terms):
            return True
        await self._remove_again(terms, self._purges)
        await self._remove_again(terms, self._deletions)
        return False

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _remove_again(self, terms: Terms, removals: deque[_Removal]) -> None:
        pending = list(removals)
        for start in range(0, len(pending), MAX_DROPS):
            arguments: list[str | int] = []
            for removal in pending[start : start + MAX_DROPS]:
                arguments += [removal.tenant, removal.name, removal.at_ms]
            await self._run("remove_again", terms, *arguments)
        while removals and terms.now_ms - removals[0].at_ms > _REMOVAL_MEMORY_MS:
            removals.popleft()

    async def _run(self, method: str, terms: Terms, *arguments: str | bytes | int) -> Any:
        all_arguments = [method, MAX_DROPS, RECORD_OVERHEAD_BYTES, *terms, *arguments]
        return await self._client.call(lambda redis: redis.register_script(self._script)([self._prefix], all_arguments))
