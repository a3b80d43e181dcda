"""Ray's head, as the store of ledgers uses it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import ray
from ray.exceptions import RayError

from kvgrid.cluster.ray_compat import key_value_client
from kvgrid_cache.named_actor import NAMESPACE

_NAMESPACE = NAMESPACE.encode()
_TIMEOUT_S = 3.0


@asynccontextmanager
async def _bounded() -> AsyncIterator[None]:
    """Limits a call's time, and turns each of its failures into ConnectionError."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            yield
    except (RayError, TimeoutError) as error:
        raise ConnectionError("Ray's head, which holds the usage totals, did not answer") from error


class RayHead:
    """The `Cluster` of a process that is connected to Ray."""

    def __init__(self) -> None:
        self._client = key_value_client()

    async def put(self, key: str, value: bytes, overwrite: bool) -> None:
        async with _bounded():
            await self._client.async_internal_kv_put(key.encode(), value, overwrite, _NAMESPACE, timeout=_TIMEOUT_S)

    async def get(self, keys: list[str]) -> dict[str, bytes]:
        encoded_keys = [key.encode() for key in keys]
        async with _bounded():
            values = await self._client.async_internal_kv_multi_get(encoded_keys, _NAMESPACE, timeout=_TIMEOUT_S)
        return {key.decode(): value for key, value in values.items()}

    async def keys(self, prefix: str) -> list[str]:
        async with _bounded():
            keys = await self._client.async_internal_kv_keys(prefix.encode(), _NAMESPACE, timeout=_TIMEOUT_S)
        return [key.decode() for key in keys]

    async def delete(self, key: str) -> None:
        async with _bounded():
            await self._client.async_internal_kv_del(key.encode(), False, _NAMESPACE, timeout=_TIMEOUT_S)

    async def actor_names(self) -> set[str]:
        async with _bounded():
            actors = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        return {actor["name"] for actor in actors}
