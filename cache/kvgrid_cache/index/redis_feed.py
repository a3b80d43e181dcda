"""The feed in Redis: a stream of changes, and a set of keys per owner and tier for readers that must catch up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from redis import RedisError
from redis.asyncio import Redis

from kvgrid_cache.index.feed import INDEX_FORMAT, OWNER_LIFETIME_S, READ_WAIT_S, FeedPage, Snapshot, Update
from kvgrid_cache.types.chunk import HELD_TIERS
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.keys import split_keys

_TIMEOUT_S = 3.0
_MS_PER_S = 1000
_UPDATES_PER_READ = 64
_KEYS_PER_SCAN = 8192
_decoder = msgspec.msgpack.Decoder(Update)


@asynccontextmanager
async def _bounded() -> AsyncIterator[None]:
    """Limits a Redis call's time, and turns each of its failures into ConnectionError."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            yield
    except (RedisError, OSError) as error:
        raise ConnectionError(str(error) or "Redis did not answer in time") from error
    finally:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise asyncio.CancelledError  # the client can swallow a cancellation that coincides with a reply


class RedisFeed:
    """The `Feed` of a cluster with Redis. docs/architecture.md lists its Redis keys."""

    def __init__(self, url: str, app: str, cluster: str) -> None:
        self._redis: Any = Redis.from_url(url, protocol=2)
        self._epochs = f"kvgrid:{INDEX_FORMAT}:{app}:epochs"  # clears must outlive the cluster
        self._prefix = f"kvgrid:{INDEX_FORMAT}:{app}:{cluster}"
        self._stream = f"{self._prefix}:changes"
        self._server_time_ms = 0

    async def append(self, update: Update) -> bool:
        owner = f"{self._prefix}:{update.owner}:{update.boot}"
        batch = self._redis.pipeline(transaction=True)
        batch.incr(f"{owner}:version")
        oldest_id = max(0, self._server_time_ms - _MS_PER_S * OWNER_LIFETIME_S)
        batch.xadd(self._stream, {"update": msgspec.msgpack.encode(update)}, minid=oldest_id, approximate=False)
        for tier, keys in update.added.items():
            batch.sadd(f"{owner}:{tier}", *split_keys(keys))
        for tier, keys in update.removed.items():
            batch.srem(f"{owner}:{tier}", *split_keys(keys))
        lifetime_s = OWNER_LIFETIME_S if update.info else 0  # an update with no info says that the owner has left
        for name in ("version", *HELD_TIERS):
            batch.expire(f"{owner}:{name}", lifetime_s)
        batch.expire(self._stream, OWNER_LIFETIME_S)
        async with _bounded():
            version, entry_id, *_ = await batch.execute()
        self._server_time_ms = int(entry_id.split(b"-")[0])  # an id starts with the server's time
        return bool(version == update.version)

    async def read(self, cursor: str | None) -> FeedPage:
        async with _bounded():
            streams = await self._redis.xread(
                {self._stream: cursor or "0"}, count=_UPDATES_PER_READ, block=int(_MS_PER_S * READ_WAIT_S)
            )
        updates = []
        _, entries = streams[0] if streams else (None, [])
        for entry_id, fields in entries:
            cursor = entry_id.decode()
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # the mirror sees a gap, and resynchronises
                updates.append(_decoder.decode(fields.get(b"update", b"")))
        return FeedPage(cursor, updates)

    async def snapshot(self, owner: str, boot: int) -> Snapshot | None:
        name = f"{self._prefix}:{owner}:{boot}"
        async with _bounded():
            version = await self._redis.get(f"{name}:version")
        if version is None or not version.isdigit():
            return None
        keys = {tier: await self._members(f"{name}:{tier}") for tier in HELD_TIERS}
        return Snapshot(int(version), keys)

    async def merge_epochs(self, epochs: Epochs) -> Epochs:
        async with _bounded():
            if epochs:
                await self._redis.zadd(self._epochs, epochs, gt=True)
            merged = await self._redis.zrange(self._epochs, 0, -1, withscores=True)
        return {scope.decode(): int(epoch) for scope, epoch in merged}

    async def close(self) -> None:
        await self._redis.aclose()

    async def _members(self, name: str) -> list[bytes]:
        cursor = 0
        members = []
        while True:
            async with _bounded():
                cursor, page = await self._redis.sscan(name, cursor, count=_KEYS_PER_SCAN)
            members += page
            if not cursor:
                return members
