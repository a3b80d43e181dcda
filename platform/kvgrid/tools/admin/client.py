"""Calls a running server's /cache routes. It imports nothing slow until the first call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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

_Answer = TypeVar("_Answer")

Url = Annotated[str, typer.Option("--url", envvar="KVGRID_URL", help="The server.")]
AdminKey = Annotated[
    str | None,
    typer.Option(
        "--admin-key", envvar=["KVGRID_ADMIN_KEY", "KVGRID_API_KEY"], help="Or its API key, if it has no other."
    ),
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
            raise SetupError(f"Cannot reach {self.url}: {cause}. Name the server with --url.") from None
        try:
            answer = dict(response.json())
            if not response.is_success:
                raise Refused(answer["error"]["message"], response.status_code)
        except (ValueError, TypeError, KeyError):
            raise SetupError(f"{self.url} is not a kvgrid server: {path} answered {response.status_code}.") from None
        return cast(_Answer, answer)
