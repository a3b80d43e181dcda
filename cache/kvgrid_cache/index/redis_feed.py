"""The feed in Redis: a stream of all updates, and for each owner a log of fingerprints for readers that catch up."""

from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from redis import RedisError, ResponseError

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
from kvgrid_cache.index.redis_client import RedisClient
from kvgrid_cache.types.chunk import HELD_TIERS
from kvgrid_cache.types.epochs import Epochs

_TIMEOUT_S = 3.0
_MS_PER_S = 1000
_UPDATES_PER_READ = 256
_KEYS_PER_SCAN = 4096
_OWNER_KEYS = ("version", "start", "log")
_REPAIR_MEMORY_S = 3600
_decoder = msgspec.msgpack.Decoder(Update)
_changes_decoder = msgspec.msgpack.Decoder(Changes)


class RedisFeed:
    """The `Feed` of a cluster with Redis. docs/architecture.md lists its Redis keys.

    Redis may evict any key, and a new primary may lack the last writes. So only a boot's first update makes its log,
    and an update is appended only to the version before it. A log that exists therefore has no hole.
    """

    def __init__(self, url: str, app: str, cluster: str) -> None:
        self._client = RedisClient(url, _TIMEOUT_S)
        self._epochs = f"kvgrid:{INDEX_FORMAT}:{app}:epochs"  # clears must outlive the cluster
        self._prefix = f"kvgrid:{INDEX_FORMAT}:{app}:{cluster}"
        self._stream = f"{self._prefix}:changes"
        self._server_time_ms = 0
        self._repaired_owners: set[str] = set()

    async def append(self, update: Update, changes: Changes | None = None, log_start: int | None = None, /) -> bool:
        return await self._client.call(partial(self._append, update, changes or Changes.of(update), log_start))

    async def read(self, cursor: str | None) -> FeedPage:
        return await self._client.call(partial(self._read, cursor))

    async def read_log(self, owner: str, boot: int, after: int) -> LogPage | None:
        name = f"{self._prefix}:{owner}:{boot}"

        async def read(redis: Any) -> Any:
            batch = redis.pipeline(transaction=True)
            batch.mget(f"{name}:version", f"{name}:start")
            batch.exists(f"{name}:log")
            batch.xrange(f"{name}:log", min=after + 1, count=LOG_PAGE_ENTRIES)
            return await batch.execute()

        (version, start), has_log, stored = await self._client.call(read)
        if version is None or not version.isdigit():
            return None
        if start is None and not has_log:
            return await self._read_key_sets(owner, name, int(version))
        if start is None or not start.isdigit() or not has_log:
            return None
        entries = []
        for _, fields in stored:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # it costs hints until the log is rewritten
                entries.append(_changes_decoder.decode(fields.get(b"changes", b"")))
        is_last = len(stored) < LOG_PAGE_ENTRIES
        reached = int(version) if is_last else _split_id(stored[-1][0].decode())[0]
        return LogPage(entries, reached, is_last, starts_over=after + 1 < int(start))

    async def merge_epochs(self, epochs: Epochs) -> Epochs:
        async def merge(redis: Any) -> Any:
            if epochs:
                await redis.zadd(self._epochs, epochs, gt=True)
            return await redis.zrange(self._epochs, 0, -1, withscores=True)

        return {scope.decode(): int(epoch) for scope, epoch in await self._client.call(merge)}

    async def close(self) -> None:
        await self._client.aclose()

    async def _append(self, update: Update, changes: Changes, log_start: int | None, redis: Any) -> bool:
        name = f"{self._prefix}:{update.owner}:{update.boot}"
        is_first = update.version == 1
        this_version = b"%d" % update.version
        version_before = None if is_first else b"%d" % (update.version - 1)
        if update.info is not None:  # an owner that leaves must be heard in any case
            stored_version = await redis.get(f"{name}:version")
            if stored_version != version_before:
                return bool(stored_version == this_version)  # if so, only the answer to an earlier try was lost

        batch = redis.pipeline(transaction=True)
        batch.set(f"{name}:version", update.version, xx=not is_first, get=True)
        oldest_id = max(0, self._server_time_ms - _MS_PER_S * UPDATE_LIFETIME_S)
        batch.xadd(self._stream, {"update": msgspec.msgpack.encode(update)}, minid=oldest_id, approximate=False)
        batch.expire(self._stream, UPDATE_LIFETIME_S)
        if is_first:
            batch.unlink(f"{name}:log")
            log_start = 1
        if changes.count or is_first:
            entry = {"changes": msgspec.msgpack.encode(changes)}
            batch.xadd(f"{name}:log", entry, id=f"{update.version}-0", nomkstream=not is_first)
        if log_start is not None:
            batch.set(f"{name}:start", log_start)
            batch.xtrim(f"{name}:log", minid=log_start, approximate=False)
        for part in _OWNER_KEYS:
            batch.expire(f"{name}:{part}", OWNER_LIFETIME_S if update.info else 0)
        previous, entry_id, *replies = await batch.execute(raise_on_error=False)

        if previous == this_version:
            return True  # an earlier try arrived late, and the log has refused this entry as a repeat
        for reply in (previous, entry_id, *replies):
            if isinstance(reply, RedisError):
                await redis.unlink(f"{name}:version")  # or the next try would take this one for a success
                raise reply
        self._server_time_ms, _ = _split_id(entry_id.decode())
        has_all_keys = all(replies[-len(_OWNER_KEYS) :])
        return previous == version_before and has_all_keys

    async def _read(self, cursor: str | None, redis: Any) -> FeedPage:
        wait_ms = int(_MS_PER_S * READ_WAIT_S)
        streams = await redis.xread({self._stream: cursor or "0"}, count=_UPDATES_PER_READ, block=wait_ms)
        if not streams:
            # A new primary whose clock is behind gives its entries ids that lie before the cursor.
            newest = await redis.xrevrange(self._stream, count=1)
            if cursor and newest:
                cursor = min(cursor, newest[0][0].decode(), key=_split_id)
            return FeedPage(cursor, [])
        updates = []
        _, entries = streams[0]
        for entry_id, fields in entries:
            cursor = entry_id.decode()
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # the mirror sees a gap, and reads the log
                updates.append(_decoder.decode(fields.get(b"update", b"")))
        return FeedPage(cursor, updates)

    async def _read_key_sets(self, owner: str, name: str, version: int) -> LogPage | None:
        """An owner of release f25a8d7 has no log, but a set of whole keys for each tier.

        It does not notice the loss of a set. It does notice that of its version, and then publishes everything again.
        """
        entries = []
        for tier in HELD_TIERS:
            cursor = None
            while cursor != 0:
                cursor, keys = await self._client.call(partial(_scan, f"{name}:{tier}", cursor or 0))
                entries.append(Changes(added={tier: packed_fingerprints(keys)}))
        is_empty = not any(changes.count for changes in entries)
        if is_empty or await self._client.call(partial(self._may_have_lost_a_set, owner)):
            await self._client.call(lambda redis: redis.unlink(f"{name}:version"))
            return None
        return LogPage(entries, version, is_last=True, starts_over=True)

    async def _may_have_lost_a_set(self, owner: str, redis: Any) -> bool:
        """Whether Redis has evicted any key since the owner's last repair. Each process repairs an owner only once."""
        if owner in self._repaired_owners:
            return False
        try:
            evictions = (await redis.info("stats")).get("evicted_keys", 0)
        except ResponseError:  # INFO is not allowed
            return False
        if not evictions:
            return False
        at_last_repair = await redis.set(f"{self._prefix}:{owner}:repaired", evictions, ex=_REPAIR_MEMORY_S, get=True)
        if at_last_repair == b"%d" % evictions:
            return False
        self._repaired_owners.add(owner)
        return True


async def _scan(key: str, cursor: int, redis: Any) -> Any:
    return await redis.sscan(key, cursor, count=_KEYS_PER_SCAN)


def _split_id(entry_id: str) -> tuple[int, ...]:
    """The first number is the server's time in the stream of updates, and the version in an owner's log."""
    return tuple(map(int, entry_id.split("-")))
