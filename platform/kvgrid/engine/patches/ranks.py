"""Reaches one data-parallel rank's engine core."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from vllm.v1.engine.core_client import AsyncMPClient


def utility_caller(client: AsyncMPClient, rank: int) -> Callable[..., Awaitable[Any]]:
    """vLLM's public call goes to every rank. All would then release a lease that one is still copying from."""
    return partial(client._call_utility_async, engine=client.core_engines[rank])
