"""The feed in Redis: a stream of all updates, and for each owner a log of fingerprints for readers that catch up."""

from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from redis import RedisError, ResponseError
from redis.exceptions import NoPermissionError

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
from kvgrid_cache.index.log_tail import LogEntry, LogTail
from kvgrid_cache.index.redis_client import RedisClient
from kvgrid_cache.types.chunk import HELD_TIERS
from kvgrid_cache.types.epochs import Epochs

_TIMEOUT_S = 3.0
_MS_PER_S = 1000
_UPDATES_PER_READ = 256
_KEYS_PER_SCAN = 4096
_OWNER_KEYS = ("version", "start", "log")
_REPAIR_INTERVAL_S = 600
_decoder = msgspec.msgpack.Decoder(Update)
_changes_decoder = msgspec.msgpack.Decoder(Changes)


class RedisFeed:
    """The `Feed` of a cluster with Redis. docs/architecture.md lists its Redis keys.

    Redis may evict any key, and a new primary may lack the last writes. So only a boot's first update makes its log,
    and an update is appended only to the version before it. A log that exists therefore has no hole.

    It needs no command that release f25a8d7 did not need, so that an ACL written for that release still works. That is
    why it reads ranges with XREAD, writes numbers with INCRBY, and removes keys with EXPIRE.
    """

    def __init__(self, url: str, app: str, cluster: str) -> None:
        self._client = RedisClient(url, _TIMEOUT_S)
        self._epochs = f"kvgrid:{INDEX_FORMAT}:{app}:epochs"  # clears must outlive the cluster
        self._prefix = f"kvgrid:{INDEX_FORMAT}:{app}:{cluster}"
        self._stream = f"{self._prefix}:changes"
        self._server_time_ms = 0
        self._tails: dict[str, LogTail] = {}
        self._repaired_owners: set[str] = set()
        socket_timeout_s = self._client.url.options.get("socket_timeout") or _TIMEOUT_S
        self._read_wait_s = min(READ_WAIT_S, socket_timeout_s / 2)

    async def append(self, update: Update, changes: Changes | None = None, log_start: int | None = None, /) -> bool:
        tail = self._tails.get(update.owner)
        if tail is None or tail.boot != update.boot:
            tail = LogTail(update.boot, base_version=update.version - 1)
            self._tails[update.owner] = tail
        if update.version == 1:
            log_start = 1
        changes = changes or Changes.of(update)
        entry = None
        if changes.count or log_start is not None:  # a log is never cut to nothing, since it would then seem lost
            entry = LogEntry(update.version, msgspec.msgpack.encode(changes))

        is_appended = await self._client.call(partial(self._append, update, entry, log_start, tail))
        if is_appended:
            tail.confirm(update.version, entry)
        else:  # the next boot needs the memory
            await self._client.call(partial(_remove_boot, self._boot_name(update.owner, update.boot)))
        return is_appended

    async def read(self, cursor: str | None) -> FeedPage:
        return await self._client.call(partial(self._read, cursor))

    async def read_log(self, owner: str, boot: int, after: int) -> LogPage | None:
        name = self._boot_name(owner, boot)

        async def read(redis: Any) -> Any:
            batch = redis.pipeline(transaction=True)
            batch.get(f"{name}:version")
            batch.get(f"{name}:start")
            batch.xread({f"{name}:log": after}, count=LOG_PAGE_ENTRIES)
            version, start, streams = await batch.execute()
            has_log = bool(streams or await redis.xread({f"{name}:log": 0}, count=1))
            return version, start, has_log, _entries_of(streams)

        version, start, has_log, stored = await self._client.call(read)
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

    def _boot_name(self, owner: str, boot: int) -> str:
        return f"{self._prefix}:{owner}:{boot}"

    async def _append(
        self, update: Update, entry: LogEntry | None, log_start: int | None, tail: LogTail, redis: Any
    ) -> bool:
        name = self._boot_name(update.owner, update.boot)
        stored_version = update.version - 1
        if update.info is not None:  # an owner that leaves must be heard in any case
            stored = await redis.get(f"{name}:version") or b"0"
            if not stored.isdigit():
                return False
            stored_version = int(stored)
        if stored_version == update.version == tail.sent_version:
            return True  # only the answer to an earlier try was lost
        lost_entries = tail.between(stored_version, update.version)
        if lost_entries is None:
            return False

        batch = redis.pipeline(transaction=True)
        batch.incrby(f"{name}:version", update.version - stored_version)
        oldest_id = max(0, self._server_time_ms - _MS_PER_S * UPDATE_LIFETIME_S)
        batch.xadd(self._stream, {"update": msgspec.msgpack.encode(update)}, minid=oldest_id, approximate=False)
        batch.expire(self._stream, UPDATE_LIFETIME_S)
        add_to_log = partial(batch.xadd, f"{name}:log", nomkstream=update.version > 1, approximate=False)
        if update.version == 1:
            batch.expire(f"{name}:log", 0)
        for lost in lost_entries:
            add_to_log({"changes": lost.changes}, id=f"{lost.version}-0")
        if entry is not None:
            add_to_log({"changes": entry.changes}, id=f"{entry.version}-0", minid=log_start)
        if log_start is not None:
            batch.expire(f"{name}:start", 0)
            batch.incrby(f"{name}:start", log_start)
        for part in _OWNER_KEYS:
            batch.expire(f"{name}:{part}", OWNER_LIFETIME_S if update.info else 0)
        tail.sent_version = update.version
        version, entry_id, *replies = await batch.execute(raise_on_error=False)

        for reply in (version, entry_id, *replies):
            if isinstance(reply, RedisError):
                await _remove_boot(name, redis)  # or the next try would take this one for a success
                raise reply
        self._server_time_ms, _ = _split_id(entry_id.decode())
        has_all_keys = all(replies[-len(_OWNER_KEYS) :])
        return version == update.version and has_all_keys

    async def _read(self, cursor: str | None, redis: Any) -> FeedPage:
        wait_ms = max(1, int(_MS_PER_S * self._read_wait_s))
        entries = _entries_of(await redis.xread({self._stream: cursor or "0"}, count=_UPDATES_PER_READ, block=wait_ms))
        if cursor and not entries:
            # A new primary whose clock is behind gives its entries ids that lie before the cursor.
            with suppress(NoPermissionError):  # then the mirror hears nothing until that clock has caught up
                if newest := await redis.xrevrange(self._stream, count=1):
                    cursor = min(cursor, newest[0][0].decode(), key=_split_id)
        updates = []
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
            await self._client.call(lambda redis: redis.expire(f"{name}:version", 0))
            return None
        return LogPage(entries, version, is_last=True, starts_over=True)

    async def _may_have_lost_a_set(self, owner: str, redis: Any) -> bool:
        """Whether Redis has evicted any key, unless this process has ever repaired the owner, or another has lately.

        Hundreds of mirrors start in an update, and each repair takes more of a Redis that is already full.
        """
        if owner in self._repaired_owners:
            return False
        with suppress(ResponseError):  # INFO or SET is not allowed
            has_evicted = (await redis.info("stats")).get("evicted_keys")
            if has_evicted and await redis.set(f"{self._prefix}:{owner}:repaired", 1, ex=_REPAIR_INTERVAL_S, nx=True):
                self._repaired_owners.add(owner)
                return True
        return False


async def _remove_boot(name: str, redis: Any) -> None:
    for part in _OWNER_KEYS:
        await redis.expire(f"{name}:{part}", 0)


def _entries_of(streams: Any) -> Any:
    """The ids and fields in the answer to an XREAD of one stream."""
    return streams[0][1] if streams else []


async def _scan(key: str, cursor: int, redis: Any) -> Any:
    return await redis.sscan(key, cursor, count=_KEYS_PER_SCAN)


def _split_id(entry_id: str) -> tuple[int, ...]:
    """The first number is the server's time in the stream of updates, and the version in an owner's log."""
    return tuple(map(int, entry_id.split("-")))
