"""`Records` in Redis. Each call is one run of records.lua."""

from importlib.resources import files
from typing import Any, cast

from kvgrid.responses.records import MAX_DROPS, RECORD_OVERHEAD_BYTES, Outcome, Record, Terms
from kvgrid_cache.index.redis_client import RedisClient

_FORMAT = 1


class RedisRecords:
    """The records of an application with Redis, which outlive its cluster. `Records` describes its methods."""

    def __init__(self, url: str, app: str, timeout_s: float) -> None:
        self._client = RedisClient(url, timeout_s)
        self._script = files(__package__).joinpath("records.lua").read_bytes()
        self._prefix = f"kvgrid:{_FORMAT}:{app}:responses"

    async def put(self, terms: Terms, tenant: str, record: Record, began_ms: int) -> Outcome:
        outcome = await self._run("put", terms, tenant, began_ms, *record)
        return cast(Outcome, outcome.decode())

    async def response(self, terms: Terms, tenant: str, name: str) -> bytes | None:
        return cast(bytes | None, await self._run("response", terms, tenant, name))

    async def turns(self, terms: Terms, tenant: str, name: str) -> list[bytes]:
        return cast(list[bytes], await self._run("turns", terms, tenant, name))

    async def delete(self, terms: Terms, tenant: str, name: str) -> bool:
        return bool(await self._run("delete", terms, tenant, name))

    async def purge(self, terms: Terms, tenant: str) -> None:
        await self._run("purge", terms, tenant)

    async def trim(self, terms: Terms) -> bool:
        return bool(await self._run("trim", terms))

    async def close(self) -> None:
        await self._client.close()

    async def _run(self, method: str, terms: Terms, *arguments: str | bytes | int) -> Any:
        all_arguments = [method, MAX_DROPS, RECORD_OVERHEAD_BYTES, *terms, *arguments]
        return await self._client.call(lambda redis: redis.register_script(self._script)([self._prefix], all_arguments))
