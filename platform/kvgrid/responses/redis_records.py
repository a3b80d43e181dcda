"""`Records` in Redis. Each call is one run of records.lua."""

import asyncio
from importlib.resources import files
from typing import Any, cast

from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis

from kvgrid.responses.records import MAX_DROPS, RECORD_OVERHEAD_BYTES, Outcome, Record, Terms

_FORMAT = 1
_MAX_CONNECTIONS = 16


class RedisRecords:
    """The records of an application with Redis, which outlive its cluster. `Records` describes its methods."""

    def __init__(self, url: str, app: str, timeout_s: float) -> None:
        pool = BlockingConnectionPool.from_url(url, protocol=2, max_connections=_MAX_CONNECTIONS)
        source = files(__package__).joinpath("records.lua").read_text()
        self._script: Any = Redis.from_pool(pool).register_script(source)
        self._prefix = f"kvgrid:{_FORMAT}:{app}:responses"
        self._timeout_s = timeout_s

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

    async def _run(self, method: str, terms: Terms, *arguments: str | bytes | int) -> Any:
        all_arguments = [method, MAX_DROPS, RECORD_OVERHEAD_BYTES, *terms, *arguments]
        try:
            async with asyncio.timeout(self._timeout_s):
                return await self._script([self._prefix], all_arguments)
        except ResponseError as error:
            raise ConnectionError(f"Redis refuses: {error}") from None
        except (RedisError, OSError) as error:  # its text has the address, and may have a part of the password
            raise ConnectionError(f"Redis does not answer ({type(error).__name__})") from None
        finally:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise asyncio.CancelledError  # the client can swallow a cancellation that coincides with a reply
