"""Typed calls to a detached Ray actor. The actor is found by name, so its successor is found when it is replaced.

An actor's interface is a Protocol of async methods, and mypy checks both the calls and the actor's class against it:

    shard = NamedActor(shard_name(app, node), ShardApi)
    status = await shard.within(5.0).status()

During a rolling update, caller and actor can run different releases. So a method keeps its name and its arguments,
and each class that Ray pickles for a call keeps its module, its name and the order of its fields. When Ray restarts an
actor under newer code, it looks up every method that the actor's class had, so private methods keep their names too.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar, cast

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from kvgrid_cache.types.errors import SetupError

NAMESPACE = "kvgrid"
_MAX_OPEN_QUESTIONS = 1024
_question_threads = ThreadPoolExecutor(_MAX_OPEN_QUESTIONS, thread_name_prefix="ask-head")
_open_questions: dict[Hashable, Future[Any]] = {}

T = TypeVar("T")
Api = TypeVar("Api", covariant=True)
Send = Callable[..., Awaitable[Any]]
"""Takes a method's name and then its arguments, and calls the method wherever it runs."""


def supervisor_name(app: str) -> str:
    return f"{app}:supervisor"


def shard_name(app: str, node: str) -> str:
    return f"{app}:shard:{node}"


async def ask_head(function: Callable[..., T], *arguments: Hashable) -> T:
    """Runs a call of Ray's that only reads, and that blocks for as long as the head is away.

    With `asyncio.to_thread`, callers that give up and try again would soon hold all the threads that requests need.
    So these calls have threads of their own, and a caller joins an equal call that is under way.
    """
    question = (function, arguments)
    answer: Future[T] | None = _open_questions.get(question)
    if answer is None or answer.done():
        answer = _open_questions[question] = _question_threads.submit(function, *arguments)
        answer.add_done_callback(lambda _: _open_questions.pop(question, None))
    return await asyncio.shield(asyncio.wrap_future(answer))


class Remote(Protocol[Api]):
    """Something in another process that implements `Api`. NamedActor is one, and tests supply their own."""

    def within(self, timeout_s: float | None) -> Api:
        """The interface, on which each call may take `timeout_s`. With None, a call waits as long as it takes.

        A call raises ConnectionError if the other side is missing, dies, fails or is late. A SetupError passes through.
        """


class NamedActor(Generic[Api]):
    """A Ray actor as a `Remote`. Any event loop may call it."""

    def __init__(self, name: str, api: Callable[..., Api]) -> None:
        """`api` is the Protocol class. It is typed as a callable because mypy refuses a Protocol as `type[Api]`."""
        self.name = name
        self._api = api
        self._handle: Any = None

    def within(self, timeout_s: float | None) -> Api:
        return proxy(self._api, functools.partial(self._send, timeout_s))

    async def _send(self, timeout_s: float | None, method: str, /, *arguments: object, **keywords: object) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                if self._handle is None:
                    self._handle = await ask_head(ray.get_actor, self.name, NAMESPACE)
                return await getattr(self._handle, method).remote(*arguments, **keywords)
        except RayTaskError as error:
            if isinstance(error.cause, SetupError):
                raise error.cause from None
            raise ConnectionError(f"{self.name} failed: {error.cause!r}") from error
        except TimeoutError as error:
            raise ConnectionError(f"{self.name} did not answer in time") from error
        except ActorUnavailableError as error:  # it may still live, and only the head could give another handle
            raise ConnectionError(f"{self.name} is not running") from error
        except (RayError, ValueError) as error:
            self._handle = None
            raise ConnectionError(f"{self.name} is not running") from error


def proxy(api: Callable[..., Api], send: Send) -> Api:
    """An object with the methods of the Protocol `api`, each of which goes through `send`."""
    return cast(Api, _Proxy(api, send))


class _Proxy:
    """Turns a call of one of a Protocol's methods into a call of `send`."""

    def __init__(self, api: object, send: Send) -> None:
        self._api = api
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        getattr(self._api, method)  # raises AttributeError for a name that is not in the interface
        return functools.partial(self._send, method)
