"""Keeps a gateway that is frozen or cut off from stalling the replicas that stream to it.

When a streaming task ends, Ray blocks the whole actor until the caller has acknowledged every item. No other
gateway's call starts meanwhile, and no health check. So a stream ends only once its gateway has answered a call, or
is known to be dead.
"""

import asyncio
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

_SERVE_NAMESPACE = "serve"
_RETRY_S = 0.5


class Callers:
    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}

    async def wait_until_awake_or_dead(self, caller: str) -> None:
        """`caller` is the name of the gateway's actor."""
        while True:
            try:
                if caller not in self._actors:
                    self._actors[caller] = await asyncio.to_thread(ray.get_actor, caller, _SERVE_NAMESPACE)
                await self._actors[caller].__ray_ready__.options(enable_task_events=False).remote()
                return
            except ActorUnavailableError:
                await asyncio.sleep(_RETRY_S)
            except (RayError, ValueError):  # get_actor raises the latter for a dead actor
                self._actors.pop(caller, None)
                return
