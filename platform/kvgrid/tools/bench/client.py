"""Talks to an OpenAI-compatible server, and times its streams."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec

from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

UNKNOWN_TIER = "unknown"
"""It stands in for a tier where a server gives only the number of cached tokens."""
_ERROR_CHARACTERS = 300
_LONGEST_EVENT_BYTES = 1 << 22
_OPENING_CHARACTERS = 32
_KEEP_ALIVE_S = 2
"""Shorter than servers' own keep-alive, or a request could fail on a connection that is just closing."""


class Target(NamedTuple):
    """The server or servers to measure."""

    arm: str
    urls: Sequence[str]
    """Several URLs are replicas that know nothing of each other."""
    gpus: int
    api_key: str | None = None
    unnamed_tier: str = UNKNOWN_TIER
    """The tier that cached tokens count toward if the server gives only their count."""
    steps_folder: Path | None = None
    """Where a paced arm's engines count their steps."""


class Model(NamedTuple):
    """A model as the server lists it."""

    name: str
    context_tokens: int | None


@dataclass(slots=True)
class Answer:
    """What the client saw of one request."""

    ttft_s: float | None = None
    total_s: float = 0.0
    prompt_tokens: int | None = None
    output_tokens: int = 0
    cached: dict[str, int] | None = None
    """Cached prompt tokens by tier. None if the server does not say."""
    replica: str | None = None
    shortfall: str | None = None
    error: str | None = None
    stalled: bool = False
    opening: str = ""
    """The first few tokens of the text."""


class _PromptDetails(msgspec.Struct):
    """OpenAI's `prompt_tokens_details`."""

    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    """OpenAI's token counts, which come in a stream's last event."""

    prompt_tokens: int
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _KvgridMember(msgspec.Struct):
    """What kvgrid adds to the event that carries usage."""

    replica: str
    cached: dict[str, int]
    shortfall: str | None = None


class _Choice(msgspec.Struct):
    """A piece of the output. A completion has `text`, and a chat has `delta`."""

    text: str | None = None
    delta: JsonObject | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        """A chat may open with an event that only names the role."""
        if not self.delta or "role" not in self.delta:
            return True
        return any(value for name, value in self.delta.items() if name != "role")

    @property
    def content(self) -> str:
        delta = self.delta or {}
        return self.text or str(delta.get("content") or "")


class _Event(msgspec.Struct):
    """One server-sent event of a stream, with the members that the client reads."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    kvgrid: _KvgridMember | None = None
    error: object = None
    """Servers give it different shapes."""


_event_decoder = msgspec.json.Decoder(_Event)


class _RequestFailed(Exception):
    """Ends a request that the server refused or broke off. It never leaves `Client.send`."""


_REQUEST_ERRORS = (_RequestFailed, aiohttp.ClientError, aiohttp.http.HttpProcessingError, msgspec.DecodeError, OSError)


class Client:
    """Sends requests to a target, and times them. Make it with `open`, and use it on that event loop."""

    def __init__(self, target: Target, http: aiohttp.ClientSession, stall_s: float) -> None:
        self._target = target
        self._http = http
        self._stall_s = stall_s
        self._urls = [url.rstrip("/").removesuffix("/v1") for url in target.urls]

    @classmethod
    @asynccontextmanager
    async def open(cls, target: Target, stall_s: float) -> AsyncIterator["Client"]:
        """A request fails once it has had no event for `stall_s`. Leaving the block closes the connections."""
        headers = {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}
        headers["content-type"] = "application/json"
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            headers=headers,
            read_bufsize=_LONGEST_EVENT_BYTES,
        ) as http:
            yield cls(target, http, stall_s)

    @property
    def servers(self) -> int:
        return len(self._urls)

    async def model(self, name: str | None) -> Model:
        """The named model, or the server's first."""
        url = f"{self._urls[0]}/v1/models"
        try:
            async with asyncio.timeout(self._stall_s), self._http.get(url) as response:
                if response.status != HTTPStatus.OK:
                    needs_key = response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
                    hint = " Pass --api-key." if needs_key else ""
                    raise SetupError(f"{url} answered {response.status}.{hint}")
                listing = await response.json()
            context_by_name = {entry["id"]: entry.get("max_model_len") for entry in listing["data"]}
            name = name or next(iter(context_by_name))
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise SetupError(f"{self._urls[0]} is not a URL like http://127.0.0.1:8000.") from None
        except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError, AttributeError, StopIteration):
            raise SetupError(f"{url} lists no models as an OpenAI-compatible server would.") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"Cannot reach {self._urls[0]}: {str(error) or 'it does not answer'}.") from None
        if name not in context_by_name:
            raise SetupError(f"{self._urls[0]} does not serve {name}, only {', '.join(context_by_name)}.")
        return Model(name, context_by_name[name])

    async def send(self, path: str, body: JsonObject, server: int = 0) -> Answer:
        """Streams one request to its end. It does not raise: a failure is part of the answer."""
        url = self._urls[server % len(self._urls)] + path
        content = msgspec.json.encode(body)
        answer = Answer()
        began = time.perf_counter()
        try:
            await self._stream(url, content, answer, began)
        except TimeoutError:
            answer.error = f"no token for {self._stall_s:g} s"
            answer.stalled = True
        except _REQUEST_ERRORS as error:
            message = str(error) or type(error).__name__
            on_one_line = " ".join(message.split())
            answer.error = on_one_line[:_ERROR_CHARACTERS]
        answer.total_s = time.perf_counter() - began
        return answer

    async def _stream(self, url: str, content: bytes, answer: Answer, began: float) -> None:
        """Fills `answer` in as the events arrive."""
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(self._stall_s) as deadline, self._http.post(url, data=content) as response:
            if response.status != HTTPStatus.OK:
                raise _RequestFailed(f"HTTP {response.status}: {await response.text(errors='replace')}")
            finished = False
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    continue
                event = _event_decoder.decode(data)
                self._apply(event, answer, elapsed_s=time.perf_counter() - began)
                finished = finished or any(choice.finish_reason for choice in event.choices or ())
                deadline.reschedule(loop.time() + self._stall_s)
            if not finished or answer.ttft_s is None:
                raise _RequestFailed("the stream ended before the answer did")

    def _apply(self, event: _Event, answer: Answer, elapsed_s: float) -> None:
        if event.error:
            raise _RequestFailed(f"error in the stream: {event.error}")
        if event.choices and any(choice.has_token for choice in event.choices):
            answer.ttft_s = answer.ttft_s or elapsed_s
            answer.output_tokens += 1  # an estimate, which the usage replaces
            if len(answer.opening) < _OPENING_CHARACTERS:
                answer.opening += event.choices[0].content
        if event.usage:
            answer.prompt_tokens = event.usage.prompt_tokens
            answer.output_tokens = event.usage.completion_tokens
            details = event.usage.prompt_tokens_details
            if details and details.cached_tokens is not None:
                answer.cached = {self._target.unnamed_tier: details.cached_tokens}
        if event.kvgrid:
            answer.cached = event.kvgrid.cached
            answer.replica = event.kvgrid.replica
            answer.shortfall = event.kvgrid.shortfall
