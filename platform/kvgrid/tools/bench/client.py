"""Talks to an OpenAI-compatible server, and times its streams."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec

from kvgrid_cache.types.errors import SetupError

_ERROR_CHARACTERS = 300
_LONGEST_EVENT_BYTES = 1 << 22
_OPENING_CHARACTERS = 32


class Target(NamedTuple):
    arm: str
    urls: Sequence[str]
    """Several are replicas that know nothing of each other."""
    gpus: int
    api_key: str | None = None
    unnamed_tier: str = "unknown"
    """Where cached tokens lay, if the server gives only their count."""
    steps_folder: Path | None = None
    """Where a paced arm's engines count their steps."""


class Model(NamedTuple):
    name: str
    context_tokens: int | None


@dataclass(slots=True)
class Answer:
    ttft_s: float | None = None
    total_s: float = 0.0
    prompt_tokens: int | None = None
    output_tokens: int = 0
    cached: dict[str, int] | None = None
    replica: str | None = None
    shortfall: str | None = None
    error: str | None = None
    stalled: bool = False
    opening: str = ""
    """The first few tokens of the text."""


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Grid(msgspec.Struct):
    replica: str
    cached: dict[str, int]
    shortfall: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        """A chat may open with an event that only names the role."""
        return not self.delta or "role" not in self.delta or any(self.delta[k] for k in self.delta if k != "role")


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    kvgrid: _Grid | None = None
    error: Any = None


_events = msgspec.json.Decoder(_Event)


class _Failed(Exception):
    pass


class Client:
    def __init__(self, target: Target, http: aiohttp.ClientSession, stall_s: float) -> None:
        self._target, self._http, self._stall_s = target, http, stall_s
        self._urls = [url.rstrip("/").removesuffix("/v1") for url in target.urls]

    @classmethod
    @asynccontextmanager
    async def open(cls, target: Target, stall_s: float) -> AsyncIterator["Client"]:
        headers = {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}
        async with aiohttp.ClientSession(
            # Shorter than servers' own keep-alive, or a request could fail on a connection that is just closing.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(),
            headers=headers | {"content-type": "application/json"},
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
                if response.status != 200:
                    hint = " Pass --api-key." if response.status in (401, 403) else ""
                    raise SetupError(f"{url} answered {response.status}.{hint}")
                listed = {entry["id"]: entry.get("max_model_len") for entry in (await response.json())["data"]}
            name = name or next(iter(listed))
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise SetupError(f"{self._urls[0]} is not a URL like http://127.0.0.1:8000.") from None
        except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError, AttributeError, StopIteration):
            raise SetupError(f"{url} lists no models as an OpenAI-compatible server would.") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"Cannot reach {self._urls[0]}: {str(error) or 'it does not answer'}.") from None
        if name not in listed:
            raise SetupError(f"{self._urls[0]} does not serve {name}, only {', '.join(listed)}.")
        return Model(name, listed[name])

    async def send(self, path: str, body: dict[str, Any], server: int = 0) -> Answer:
        """Never raises: a failure is part of the answer."""
        answer, content = Answer(), msgspec.json.encode(body)
        began = time.perf_counter()
        try:
            async with (
                asyncio.timeout(self._stall_s) as deadline,
                self._http.post(self._urls[server % len(self._urls)] + path, data=content) as response,
            ):
                if response.status != 200:
                    raise _Failed(f"HTTP {response.status}: {await response.text(errors='replace')}")
                finished = False
                async for line in response.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        finished |= self._take(_events.decode(data), answer, time.perf_counter() - began)
                        deadline.reschedule(asyncio.get_running_loop().time() + self._stall_s)
                if not finished or answer.ttft_s is None:
                    raise _Failed("the stream ended before the answer did")
        except TimeoutError:
            answer.error, answer.stalled = f"no token for {self._stall_s:g} s", True
        except (_Failed, aiohttp.ClientError, aiohttp.http.HttpProcessingError, msgspec.DecodeError, OSError) as error:
            answer.error = " ".join((str(error) or type(error).__name__).split())[:_ERROR_CHARACTERS]
        answer.total_s = time.perf_counter() - began
        return answer

    def _take(self, event: _Event, answer: Answer, elapsed_s: float) -> bool:
        """Says whether the event ends the answer."""
        if event.error:
            raise _Failed(f"error in the stream: {event.error}")
        if any(choice.has_token for choice in event.choices or ()):
            answer.ttft_s = answer.ttft_s or elapsed_s
            answer.output_tokens += 1  # until the usage says better
            if event.choices and len(answer.opening) < _OPENING_CHARACTERS:
                choice = event.choices[0]
                answer.opening += choice.text or str((choice.delta or {}).get("content") or "")
        if usage := event.usage:
            answer.prompt_tokens, answer.output_tokens = usage.prompt_tokens, usage.completion_tokens
            if usage.prompt_tokens_details and (cached := usage.prompt_tokens_details.cached_tokens) is not None:
                answer.cached = {self._target.unnamed_tier: cached}
        if grid := event.kvgrid:
            answer.cached, answer.replica, answer.shortfall = grid.cached, grid.replica, grid.shortfall
        return any(choice.finish_reason for choice in event.choices or ())
