"""Reaches one data-parallel rank's engine core."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from vllm.v1.engine.core_client import AsyncMPClient


def utility_caller(client: AsyncMPClient, rank: int) -> Callable[..., Awaitable[Any]]:
    """vLLM's public call goes to every rank. All would then release a lease that one is still copying from."""
    return partial(client._call_utility_async, engine=client.core_engines[rank])


def cache_resetter(client: AsyncMPClient, rank: int) -> Callable[[bool], Awaitable[bool]]:
    """vLLM's public call fails unless no rank has a load in flight, and each try preempts the requests of all."""
    reset_running_requests = True
    return partial(utility_caller(client, rank), "reset_prefix_cache", reset_running_requests)
