"""Calls a detached Ray actor by name, so that its successor is found when it is replaced."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kvgrid_cache.types.errors import SetupError

NAMESPACE = "kvgrid"


def supervisor_name(app: str) -> str:
    return f"{app}:supervisor"


def shard_name(app: str, node: str) -> str:
    return f"{app}:shard:{node}"


class NamedActor:
    def __init__(self, name: str) -> None:
        self.name = name
        self._handle: Any = None

    async def call(self, method: str, *arguments: object, timeout_s: float | None) -> Any:
        """Raises ConnectionError if the actor is missing, dies, fails or is late; a SetupError passes through."""
        try:
            async with asyncio.timeout(timeout_s):
                if self._handle is None:
                    self._handle = await asyncio.to_thread(ray.get_actor, self.name, NAMESPACE)
                return await getattr(self._handle, method).remote(*arguments)
        except RayTaskError as error:
            if isinstance(error.cause, SetupError):
                raise error.cause from None
            raise ConnectionError(f"{self.name} failed: {error.cause!r}") from error
        except TimeoutError as error:
            raise ConnectionError(f"{self.name} did not answer in time") from error
        except (RayError, ValueError) as error:
            self._handle = None
            raise ConnectionError(f"{self.name} is not running") from error
