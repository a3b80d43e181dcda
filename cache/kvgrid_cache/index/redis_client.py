"""Makes all of kvgrid's connections to Redis, and keeps them on the primary."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from redis import RedisError, ResponseError
from redis.asyncio import ConnectionPool, Redis

from kvgrid_cache.index.redis_errors import describe, is_from_replica
from kvgrid_cache.index.redis_url import Options, RedisUrl, Server, parse_redis_url

_MAX_CONNECTIONS = 16
_CONNECTION_LIFETIME_S = 30.0
"""An endpoint can move while the old server goes on answering. Only a new connection shows that."""
_CLOSE_TIMEOUT_S = 0.1
_SENTINEL_INTERVAL_S = 1.0
_SENTINEL_TIMEOUT_S = 1.0
_SENTINEL_WAIT_S = 0.1
"""How long a call waits for the sentinels if it already knows a primary."""

T = TypeVar("T")


class _NoPrimary(ConnectionError):
    """No sentinel has named a primary."""


class _Connection:
    """One connection, for one call at a time. It opens on demand, and keeps its TLS context, which is slow to make."""

    def __init__(self, options: Options, server: Server | None) -> None:
        self.server = server
        self.redis: Any = Redis.from_pool(ConnectionPool(**options | (server._asdict() if server else {})))
        self.opened_at = time.monotonic()

    async def close(self) -> None:
        """The next command opens it again."""
        self.opened_at = time.monotonic()
        pool = self.redis.connection_pool
        with suppress(RedisError, OSError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):  # TLS would wait for a dead server to answer
                await pool.disconnect()


@dataclass(slots=True)
class _Sentinels:
    """Asks the sentinels for the primary. While none answers, the last answer holds."""

    url: RedisUrl
    connections: deque[_Connection]
    """The first is asked first."""
    primary: Server | None = None
    problem: str = ""
    asked_at: float = -math.inf
    asking: asyncio.Task[None] | None = None

    async def find_primary(self) -> Server:
        is_asking = self.asking is not None and not self.asking.done()
        if not is_asking and time.monotonic() - self.asked_at > _SENTINEL_INTERVAL_S:
            self.asking = asyncio.create_task(self._ask_in_turn())
            await asyncio.wait([self.asking], timeout=_SENTINEL_WAIT_S)
        if self.primary is None and self.asking is not None:
            await asyncio.wait([self.asking])
        if self.primary is None:
            raise _NoPrimary(self.problem)
        return self.primary

    def doubt(self) -> None:
        """The primary has failed. The next call asks another sentinel, since this one may be cut off from the rest."""
        self.asked_at = -math.inf
        self.connections.rotate(-1)

    async def close(self) -> None:
        if self.asking is not None:
            self.asking.cancel()
        for connection in list(self.connections):
            await connection.close()

    async def _ask_in_turn(self) -> None:
        problems = []
        for connection in list(self.connections):
            try:
                self.primary = await _ask_sentinel(self.url, connection)
                self.connections.rotate(-self.connections.index(connection))
                break
            except ConnectionError as error:
                problems.append(str(error))
        self.problem = "No sentinel names Redis's primary: " + "; ".join(dict.fromkeys(problems))
        self.asked_at = time.monotonic()


async def _ask_sentinel(url: RedisUrl, connection: _Connection) -> Server:
    try:
        async with asyncio.timeout(_SENTINEL_TIMEOUT_S):
            address = await connection.redis.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", url.service)
    except (RedisError, OSError) as error:
        raise ConnectionError(f"a sentinel {describe(error, url)}") from None
    if not address:
        raise ConnectionError(f"a sentinel knows no primary called {url.service!r}")
    host, port = address
    return Server(host.decode(), int(port))


class RedisClient:
    """Calls the primary, from one event loop. When it loses the primary, it opens all connections anew."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.url = parse_redis_url(url)
        self._timeout_s = timeout_s
        self._free_connections = asyncio.Semaphore(self.url.options.get("max_connections") or _MAX_CONNECTIONS)
        self._idle: list[_Connection] = []
        self._failed_at = -math.inf
        sentinels = deque(_Connection(self.url.sentinel_options, server) for server in self.url.sentinels)
        self._sentinels = _Sentinels(self.url, sentinels) if sentinels else None

    async def call(self, commands: Callable[[Any], Awaitable[T]]) -> T:
        """Runs `commands` with a redis-py client, and once more if it met a demoted primary.

        Raises ConnectionError for every failure, also when the time is up.
        """
        try:
            async with asyncio.timeout(self._timeout_s), self._free_connections:
                try:
                    return await self._try(commands)
                except RedisError as error:
                    if not is_from_replica(error):
                        raise
                self._doubt_connections()
                return await self._try(commands)
        except _NoPrimary:
            raise
        except (RedisError, OSError) as error:
            if not isinstance(error, ResponseError):
                self._doubt_connections()
            raise ConnectionError(f"Redis {describe(error, self.url)}") from None
        finally:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise asyncio.CancelledError  # redis-py can swallow a cancellation that coincides with a reply

    async def sentinel_problems(self) -> list[str]:
        """Asks every sentinel, though a call needs only one."""
        problems = []
        for server in self.url.sentinels:
            connection = _Connection(self.url.sentinel_options, server)
            try:
                await _ask_sentinel(self.url, connection)
            except ConnectionError as error:
                problems.append(f"at {server} {error}")
            finally:
                await connection.close()
        return problems

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().close()
        if self._sentinels:
            await self._sentinels.close()

    def _doubt_connections(self) -> None:
        self._failed_at = time.monotonic()
        if self._sentinels:
            self._sentinels.doubt()

    async def _try(self, commands: Callable[[Any], Awaitable[T]]) -> T:
        connection = await self._take_connection()
        try:
            return await commands(connection.redis)
        finally:
            self._idle.append(connection)

    async def _take_connection(self) -> _Connection:
        primary = await self._sentinels.find_primary() if self._sentinels else None
        while self._idle:
            connection = self._idle.pop()
            opened_before = max(self._failed_at, time.monotonic() - _CONNECTION_LIFETIME_S)
            if connection.server != primary or connection.opened_at <= opened_before:
                await connection.close()
            if connection.server == primary:
                return connection
        return _Connection(self.url.options, primary)
