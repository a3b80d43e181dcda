"""Refuses a change that would leave the cache without shards or an index, before the running ones stop for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from redis.exceptions import NoPermissionError

from kvgrid.config.settings import Settings
from kvgrid_cache.index.redis_client import RedisClient
from kvgrid_cache.types.errors import SetupError

_REDIS_TIMEOUT_S = 5.0


def check_cache_change(before: Settings, settings: Settings) -> None:
    """It checks only what has changed, so that a lost node or a Redis that is down holds up no other change."""
    selector = settings.cache.node_selector
    has_other_redis = settings.redis_url != before.redis_url
    if has_other_redis or selector != before.cache.node_selector:
        nodes = sum(node["Alive"] and selector.items() <= node["Labels"].items() for node in ray.nodes())
        if not nodes:
            raise SetupError("Invalid configuration: no Ray node has the labels of cache.node_selector.")
        if nodes > 1 and settings.redis_url is None:
            raise SetupError(
                f"Invalid configuration: the cache would span {nodes} nodes, which needs Redis. "
                "Set redis_url, or choose one node with cache.node_selector."
            )
    if has_other_redis and settings.redis_url is not None:
        _ping(settings.redis_url)


def _ping(url: str) -> None:
    with ThreadPoolExecutor(1) as thread:  # the caller's thread may have an event loop already
        thread.submit(asyncio.run, _try_writing(url)).result()


async def _try_writing(url: str) -> None:
    async def write_nothing(redis: Any) -> None:
        with suppress(NoPermissionError):  # it answers, and knows the user, who may be limited to one application
            await redis.unlink("kvgrid:none")

    client = RedisClient(url, _REDIS_TIMEOUT_S)
    try:
        await client.call(write_nothing)
    except ConnectionError as error:
        raise SetupError(
            f"Invalid configuration: the new redis_url does not work: {error}. `kvgrid doctor CONFIG` says more."
        ) from None
    finally:
        await client.close()
