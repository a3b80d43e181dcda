"""Calls a running server's /cache routes. It imports nothing slow until the first call."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, TypeVar, cast
from urllib.parse import urlsplit

import typer

from kvgrid.gateway.admin.answers import (
    ClearAnswer,
    DrainAnswer,
    EvictAnswer,
    ExplainAnswer,
    FlushAnswer,
    PinAnswer,
    StatusAnswer,
    UnpinAnswer,
    WarmAnswer,
)
from kvgrid.tools.admin.request_files import Prompt
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

DEFAULT_URL = "http://127.0.0.1:8000"
_CONNECT_TIMEOUT_S = 10.0
_STATUS_TIMEOUT_S = 60.0
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
_KEY_VARIABLES = ["KVGRID_ADMIN_KEY", "KVGRID_API_KEY"]
_SERVE_HAS_NO_ROUTE = "/-/routes"
"""Both of Serve's proxies name this path in their own 404."""

_Answer = TypeVar("_Answer")

Url = Annotated[str, typer.Option("--url", envvar="KVGRID_URL", help="The server.")]
AdminKey = Annotated[
    str | None,
    typer.Option("--admin-key", envvar=_KEY_VARIABLES, help="Or its API key, if it has no other."),
]


class Refused(SetupError):
    """The server answered with an error, whose HTTP status is `status`."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class AdminClient:
    """One method for each /cache route of one server. Several threads may call it at once.

    A method raises `Refused` if the server answers with an error, and `SetupError` if no kvgrid server answers.
    """

    url: str
    key: str | None = field(repr=False)

    def status(self) -> StatusAnswer:
        """A server of kvgrid 0.1 gives no `warnings`, `proxy` or `reuses_tokens`."""
        answer = self._call("/cache/status", StatusAnswer)
        if "degraded" not in answer:
            raise SetupError(f"{self.url} is not a kvgrid server of this version: /cache/status gave something else.")
        return answer

    def explain(self, prompt: Prompt, tenant: str | None) -> ExplainAnswer:
        return self._call("/cache/explain", ExplainAnswer, {**prompt, "tenant": tenant})

    def warm(self, prompt: Prompt, tenant: str | None) -> WarmAnswer:
        return self._call("/cache/warm", WarmAnswer, {**prompt, "tenant": tenant})

    def pin(self, prompt: Prompt, tenant: str | None, ttl: str) -> PinAnswer:
        return self._call("/cache/pin", PinAnswer, {**prompt, "tenant": tenant, "ttl": ttl})

    def unpin_prompt(self, prompt: Prompt, tenant: str | None) -> UnpinAnswer:
        return self._call("/cache/unpin", UnpinAnswer, {**prompt, "tenant": tenant})

    def unpin_name(self, name: str) -> UnpinAnswer:
        return self._call("/cache/unpin", UnpinAnswer, {"pin": name})

    def evict(self, prompt: Prompt | None, *, tenant: str | None, model: str | None, force: bool) -> EvictAnswer:
        body: JsonObject = {} if prompt is None else dict(prompt)
        body |= {"tenant": tenant, "model": model, "force": force}
        return self._call("/cache/evict", EvictAnswer, body)

    def flush(self) -> FlushAnswer:
        return self._call("/cache/flush", FlushAnswer, {})

    def clear(self, tiers: Sequence[Tier]) -> ClearAnswer:
        return self._call("/cache/clear", ClearAnswer, {"tiers": tiers})

    def drain(self, node: str, *, undo: bool) -> DrainAnswer:
        return self._call("/cache/drain", DrainAnswer, {"node": node, "undo": undo})

    def _call(self, path: str, answer_type: type[_Answer], body: JsonObject | None = None) -> _Answer:
        """Sends a GET if there is no `body`. Otherwise it sends a POST, and waits for as long as the work takes.

        The answer is not validated against `answer_type`. The server may be of another release, with more or fewer
        members, and `--json` must print them as they came.
        """
        import httpx

        method = "GET" if body is None else "POST"
        timeout_s = _STATUS_TIMEOUT_S if body is None else None
        try:
            headers = {b"authorization": f"Bearer {self.key.strip()}".encode()} if self.key else {}
            response = httpx.request(
                method,
                self.url.rstrip("/") + path,
                json=body,
                headers=headers,
                timeout=httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S),
                trust_env=urlsplit(self.url).hostname not in _LOOPBACK_NAMES,  # or a proxy would get the key
                verify=not self.url.startswith("http://"),  # loading the certificates takes longer than a call
            )
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            cause = "the key cannot be sent in a header" if isinstance(error, httpx.LocalProtocolError) else error
            raise SetupError(
                f"Cannot reach {self.url}: {cause}. If it is starting, wait; or name it with --url."
            ) from None
        try:
            answer = dict(response.json())
            if not response.is_success:
                message = answer["error"]["message"]
                if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                    message += f" {self._key_origin()}"
                raise Refused(message, response.status_code)
        except (ValueError, TypeError, KeyError):
            raise SetupError(self._no_gateway(path, response.status_code, response.text)) from None
        return cast(_Answer, answer)

    def _key_origin(self) -> str:
        """A key that was left in the environment is easily overlooked."""
        if not self.key:
            return f"No key was sent: pass --admin-key, or set {_KEY_VARIABLES[0]}."
        origin = next((name for name in _KEY_VARIABLES if os.environ.get(name) == self.key), "--admin-key")
        return f"The key that was sent came from {origin}."

    def _no_gateway(self, path: str, status: int, text: str) -> str:
        """Until a gateway is ready, Serve's proxy answers in its place."""
        if status == HTTPStatus.NOT_FOUND and _SERVE_HAS_NO_ROUTE in text:
            return (
                f"Ray Serve runs at {self.url}, but nothing serves {path} yet. kvgrid is still starting, or "
                "`serve status` shows why not. If it has a route_prefix, add that to --url."
            )
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return (
                f"No gateway answered at {self.url}: {path} gave {status}. kvgrid may be starting or restarting. "
                "If this lasts, see `serve status` and the gateway's log."
            )
        return f"{self.url} is not a kvgrid server: {path} answered {status}."
