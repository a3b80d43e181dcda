"""The feed in Redis: a stream of all updates, and for each owner a log of fingerprints for readers that catch up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from redis import RedisError
from redis.asyncio import Redis

from kvgrid_cache.index.feed import (
    INDEX_FORMAT,
    LOG_PAGE_ENTRIES,
    OWNER_LIFETIME_S,
    READ_WAIT_S,
    UPDATE_LIFETIME_S,
    Changes,
    FeedPage,
    LogPage,
    Update,
)
from kvgrid_cache.index.fingerprints import packed_fingerprints
from kvgrid_cache.types.chunk import HELD_TIERS
from kvgrid_cache.types.epochs import Epochs

_TIMEOUT_S = 3.0
_MS_PER_S = 1000
_UPDATES_PER_READ = 256
_KEYS_PER_SCAN = 4096
_decoder = msgspec.msgpack.Decoder(Update)
_changes_decoder = msgspec.msgpack.Decoder(Changes)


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

    async def append(self, update: Update, changes: Changes | None = None, log_start: int | None = None, /) -> bool:
        owner = f"{self._prefix}:{update.owner}:{update.boot}"
        is_first = update.version == 1
        batch = self._redis.pipeline(transaction=True)
        batch.set(f"{owner}:version", update.version, xx=not is_first, get=True)
        oldest_id = max(0, self._server_time_ms - _MS_PER_S * UPDATE_LIFETIME_S)
        batch.xadd(self._stream, {"update": msgspec.msgpack.encode(update)}, minid=oldest_id, approximate=False)
        changes = changes or Changes.of(update)
        if changes.count:
            batch.xadd(f"{owner}:log", {"changes": msgspec.msgpack.encode(changes)}, id=f"{update.version}-0")
        if is_first:
            log_start = 1
        if log_start is not None:
            batch.set(f"{owner}:start", log_start)
            batch.xtrim(f"{owner}:log", minid=log_start, approximate=False)
        lifetime_s = OWNER_LIFETIME_S if update.info else 0  # an update with no info says that the owner has left
        for name in ("version", "start", "log"):
            batch.expire(f"{owner}:{name}", lifetime_s)
        batch.expire(self._stream, UPDATE_LIFETIME_S)
        async with _bounded():
            previous, entry_id, *replies = await batch.execute(raise_on_error=False)
            if previous == b"%d" % update.version:
                return True  # only the answer to the first try was lost, and the log has refused the entry as a repeat
            if previous != (None if is_first else b"%d" % (update.version - 1)):
                return False
            for reply in (entry_id, *replies):
                if isinstance(reply, RedisError):
                    raise reply
        self._server_time_ms = _time_or_version(entry_id)
        return True

    async def read(self, cursor: str | None) -> FeedPage:
        async with _bounded():
            streams = await self._redis.xread(
                {self._stream: cursor or "0"}, count=_UPDATES_PER_READ, block=int(_MS_PER_S * READ_WAIT_S)
            )
        updates = []
        _, entries = streams[0] if streams else (None, [])
        for entry_id, fields in entries:
            cursor = entry_id.decode()
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # the mirror sees a gap, and reads the log
                updates.append(_decoder.decode(fields.get(b"update", b"")))
        return FeedPage(cursor, updates)

    async def read_log(self, owner: str, boot: int, after: int) -> LogPage | None:
        name = f"{self._prefix}:{owner}:{boot}"
        batch = self._redis.pipeline(transaction=True)
        batch.mget(f"{name}:version", f"{name}:start")
        batch.xrange(f"{name}:log", min=after + 1, count=LOG_PAGE_ENTRIES)
        async with _bounded():
            (version, start), stored = await batch.execute()
        if version is None or not version.isdigit():
            return None
        if start is None or not start.isdigit():
            return LogPage(await self._read_key_sets(name), int(version), is_last=True, starts_over=True)
        entries = []
        for _, fields in stored:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # it costs hints until the log is rewritten
                entries.append(_changes_decoder.decode(fields.get(b"changes", b"")))
        is_last = len(stored) < LOG_PAGE_ENTRIES
        reached = int(version) if is_last else _time_or_version(stored[-1][0])
        return LogPage(entries, reached, is_last, starts_over=after + 1 < int(start))

    async def merge_epochs(self, epochs: Epochs) -> Epochs:
        async with _bounded():
            if epochs:
                await self._redis.zadd(self._epochs, epochs, gt=True)
            merged = await self._redis.zrange(self._epochs, 0, -1, withscores=True)
        return {scope.decode(): int(epoch) for scope, epoch in merged}

    async def close(self) -> None:
        await self._redis.aclose()

    async def _read_key_sets(self, name: str) -> list[Changes]:
        """An owner of release f25a8d7 has no log, but a set of whole keys for each tier."""
        entries = []
        for tier in HELD_TIERS:
            cursor = None
            while cursor != 0:
                async with _bounded():
                    cursor, keys = await self._redis.sscan(f"{name}:{tier}", cursor or 0, count=_KEYS_PER_SCAN)
                entries.append(Changes(added={tier: packed_fingerprints(keys)}))
        return entries


def _time_or_version(entry_id: bytes) -> int:
    """The start of an entry's id: the server's time in the stream of updates, and the version in an owner's log."""
    return int(entry_id.split(b"-")[0])
