"""Checks a Redis by using it as kvgrid does, in keys that it makes below the application's own and then removes."""

import asyncio
import re
import secrets
import shutil
import time
from contextlib import aclosing, suppress
from typing import Any

from redis import ResponseError

from kvgrid.responses.records import Record, Terms
from kvgrid.responses.redis_records import RedisRecords
from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid.tools.up.order import APP_NAME
from kvgrid_cache.index.feed import INDEX_FORMAT, ReplicaInfo, Update
from kvgrid_cache.index.redis_client import RedisClient
from kvgrid_cache.index.redis_feed import RedisFeed
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.json import JsonObject

TIMEOUT_S = 3.0
ACL_RULES = (
    "~kvgrid:* +multi +exec +get +incrby +expire +xadd +xread +zadd +zrange +sscan +select "
    "+evalsha +script|load +set +exists +unlink +pexpire +hget +hmget +hset +hdel +hexists +hincrby +hstrlen "
    "+zscore +zrem +zincrby +zrangebyscore +info +xrevrange"
)
_MIN_VERSION = (6, 2)
_NEEDED = "Redis 6.2 or later, with cluster mode off"
_ALLOW = f"Give its user these ACL rules: {ACL_RULES}"
_NAME_PRIMARY = "Name its primary endpoint in redis_url, or its sentinels, as in redis+sentinel://HOST,HOST/mymaster."
_FIXES = {
    "user or password": (
        "Correct them in redis_url, as in redis://USER:PASSWORD@HOST, with punctuation percent-encoded. "
        "Sentinels take ?sentinel_username= and ?sentinel_password=."
    ),
    "sentinel": "Check the sentinels' addresses and the primary's name in redis_url.",
    "read-only replica": _NAME_PRIMARY,
    "cluster mode": f"Use {_NEEDED}.",
    "DB index": "Correct the database number in redis_url.",
    "maxmemory": "Give it more memory.",
    "permission|ACL|NOPERM|can't run": _ALLOW,
    "refuses": f"It must be {_NEEDED}, take writes, and have these commands: {ACL_RULES}",
    "": "Start it, or correct redis_url (--redis-url). Every node must be able to reach it.",
}
"""The first pattern that an error's text has gives the advice."""
_TRIAL_LIFETIME_MS = 60_000
_TRIAL_BUDGET_BYTES = 1 << 20


def check_redis(url: str | None, application: str = APP_NAME) -> Finding:
    if url is not None:
        return asyncio.run(_examine(url, application))
    if server := shutil.which("redis-server"):
        return ok("redis", f"No URL is set, so `kvgrid up` starts {server}.")
    message = "No URL is set and redis-server is not on PATH, so the cache is limited to one node."
    return warning("redis", message, "Install redis-server, or set redis_url (--redis-url).")


async def _examine(url: str, application: str) -> Finding:
    app = f"{application}:doctor-{secrets.token_hex(4)}"  # an ACL may allow only the application's keys
    async with aclosing(RedisClient(url, TIMEOUT_S)) as client:
        name = client.url.name
        try:
            info = await client.call(_info)
        except ConnectionError as error:
            return failure("redis", f"{name} cannot be used: {error}.", _fix(error))
        if unfit := _judge_server(name, info):
            return unfit
        try:
            return await _try_all(client, url, app) or _summary(client, info, await client.sentinel_problems())
        finally:
            with suppress(ConnectionError):
                await _remove_keys(client, app)


async def _info(redis: Any) -> JsonObject:
    """The answer to INFO, whose members depend on the server. Empty if it is refused."""
    try:
        return dict(await redis.info())
    except ResponseError:
        return {}


def _judge_server(name: str, info: JsonObject) -> Finding | None:
    version = str(info.get("redis_version", ""))
    if version and tuple(int(part) for part in re.findall(r"\d+", version)) < _MIN_VERSION:
        return failure("redis", f"{name} is version {version}.", f"Use {_NEEDED}.")
    mode = info.get("redis_mode", info.get("server_mode", "standalone"))
    if mode == "sentinel":
        return failure("redis", f"{name} is a sentinel.", "Write redis_url as redis+sentinel://HOST,HOST/mymaster.")
    if mode != "standalone":
        return failure("redis", f"{name} runs in {mode} mode.", f"Use {_NEEDED}.")
    if info.get("role") == "slave":
        return failure("redis", f"{name} is a replica.", _NAME_PRIMARY)
    return None


async def _try_all(client: RedisClient, url: str, app: str) -> Finding | None:
    name = client.url.name
    try:
        await _try_index(client, url, app)
    except ConnectionError as error:
        return failure("redis", f"{name} cannot hold the index: {error}.", _fix(error))
    try:
        await _try_responses(client, url, app)
    except ConnectionError as error:
        return warning("redis", f"{name} can hold the index, but not stored responses: {error}.", _fix(error))
    try:
        await client.call(lambda redis: redis.xrevrange(_key(app, "none")))
    except ConnectionError as error:
        message = f"{name} works, but a failover to a server whose clock is behind would stall the index: {error}."
        return warning("redis", message, _fix(error))
    return None


async def _try_index(client: RedisClient, url: str, app: str) -> None:
    first, second = (Update("owner", 1, version, ReplicaInfo(), {Tier.HBM: bytes(32)}) for version in (1, 2))
    feed = RedisFeed(url, app, "trial")
    try:
        is_published = await feed.append(first) and await feed.append(second)
        page = await feed.read(None)
        log = await feed.read_log("owner", 1, after=0)
        epochs = await feed.merge_epochs({"disk": 1})
    finally:
        await feed.close()
    if not (is_published and page.updates == [first, second] and log and epochs == {"disk": 1}):
        raise ConnectionError("it lost what was just written, as it does when it is at its maxmemory")
    await client.call(lambda redis: redis.sscan(_key(app, "none")))  # for the owners of release f25a8d7


async def _try_responses(client: RedisClient, url: str, app: str) -> None:
    terms = Terms(time.time_ns() // 1_000_000, _TRIAL_LIFETIME_MS, _TRIAL_BUDGET_BYTES)
    await client.call(lambda redis: redis.script_load("return 1"))  # a new primary does not know the script
    async with aclosing(RedisRecords(url, app, TIMEOUT_S)) as records:
        for name, parent in (("first", ""), ("second", "first")):
            await records.put(terms, "tenant", Record(name, parent, b"turn", b"response"), terms.now_ms)
        await records.response(terms, "tenant", "second")
        await records.turns(terms, "tenant", "second")
        await records.delete(terms, "tenant", "second")
        await records.purge(terms, "tenant")


async def _remove_keys(client: RedisClient, app: str) -> None:
    names = ["epochs", "trial:changes"]
    names += [f"trial:owner:1:{part}" for part in ("version", "start", "log")]
    names += [f"responses:{part}" for part in ("sizes", "oldest", "tenant:records", "tenant:created", "tenant:purged")]

    async def remove(redis: Any) -> None:
        batch = redis.pipeline(transaction=False)
        for name in names:
            batch.expire(_key(app, name), 0)  # an ACL that is enough for the index may lack UNLINK
        await batch.execute()

    await client.call(remove)


def _key(app: str, name: str) -> str:
    return f"kvgrid:{INDEX_FORMAT}:{app}:{name}"


def _summary(client: RedisClient, info: JsonObject, sentinel_problems: list[str]) -> Finding:
    name = client.url.name
    if sentinel_problems:
        message = f"{name} works, but {'; '.join(sentinel_problems)}."
        return warning("redis", message, "Repair that sentinel, or take it out of redis_url.")
    if client.url.has_unused_path:
        message = f"{name} works, but the path in redis_url is not a database's number, so it has no effect."
        return warning("redis", message, "Remove it, or write a number there.")
    if not info:
        return warning("redis", f"{name} works, but does not tell this user whether it evicts keys.", "Allow it INFO.")
    if evicted := info.get("evicted_keys"):
        message = f"{name} has evicted {evicted} keys. That loses stored responses, and makes nodes publish again."
        return warning("redis", message, "Give it more memory.")
    message = f"{name} is version {info.get('redis_version')}, and can hold the index and stored responses."
    if client.url.overridden:
        message += f" kvgrid chooses the form of replies itself, in place of {' and '.join(client.url.overridden)}."
    return ok("redis", message)


def _fix(error: ConnectionError) -> str:
    return next(fix for pattern, fix in _FIXES.items() if re.search(pattern, str(error)))
