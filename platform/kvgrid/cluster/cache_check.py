"""Refuses a change that would leave the cache without shards or an index, before the running ones stop for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from redis.exceptions import NoPermissionError

from kvgrid.cluster.dram_check import require_room_for_change
from kvgrid.cluster.shard_settings import shards_on_machine
from kvgrid.config.settings import DRAM_LABEL, Settings
from kvgrid_cache.index.redis_client import RedisClient
from kvgrid_cache.types.errors import SetupError

_REDIS_TIMEOUT_S = 5.0
_NODE_TIMEOUT_S = 60.0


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
    if settings.cache.dram is not None and settings.cache.dram != before.cache.dram:
        _check_dram(settings.cache.dram, before.cache.dram, selector)
    if has_other_redis and settings.redis_url is not None:
        _ping(settings.redis_url)


def _check_dram(dram: int, dram_before: int | None, selector: dict[str, str]) -> None:
    """Asks each node that has no budget of its own. One that does not answer holds up no change."""
    nodes = [node for node in ray.nodes() if node["Alive"] and selector.items() <= node["Labels"].items()]
    nodes = [node for node in nodes if DRAM_LABEL not in node["Labels"]]
    tasks = {}
    for node in nodes:
        here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        check = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=here)(_find_dram_problem)
        tasks[check.remote(dram, dram_before, shards_on_machine(node, nodes))] = node["NodeID"]
    answered, late = ray.wait(list(tasks), num_returns=len(tasks), timeout=_NODE_TIMEOUT_S)
    for task in late:
        ray.cancel(task, force=True)
    for task in answered:
        with suppress(RayError):
            if problem := ray.get(task):
                raise SetupError(f"Invalid configuration: cache.dram does not fit node {tasks[task]}. {problem}")


def _find_dram_problem(dram: int, dram_before: int | None, shards: int) -> str | None:
    try:
        require_room_for_change(dram, dram_before, shards)
    except SetupError as error:
        return str(error)
    return None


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
        await client.aclose()
