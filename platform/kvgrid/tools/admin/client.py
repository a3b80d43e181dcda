"""Calls a running server's /cache routes. It imports nothing slow until it does."""

from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from kvgrid_cache.types.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
_CONNECT_TIMEOUT_S, _STATUS_TIMEOUT_S = 10.0, 60.0

Url = Annotated[str, typer.Option("--url", envvar="KVGRID_URL", help="The server.")]
AdminKey = Annotated[
    str | None,
    typer.Option(
        "--admin-key", envvar=["KVGRID_ADMIN_KEY", "KVGRID_API_KEY"], help="Or its API key, if it has no other."
    ),
]


class Refused(SetupError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def request(url: str, key: str | None, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """A GET if there is no `body`. A POST waits for as long as the work takes."""
    import httpx

    try:
        response = httpx.request(
            "GET" if body is None else "POST",
            url.rstrip("/") + path,
            json=body,
            headers={b"authorization": f"Bearer {key.strip()}".encode()} if key else {},
            timeout=httpx.Timeout(_STATUS_TIMEOUT_S if body is None else None, connect=_CONNECT_TIMEOUT_S),
            trust_env=urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1"),  # or a proxy would get the key
            verify=not url.startswith("http://"),  # loading the certificates takes longer than a call
        )
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        cause = "the key cannot be sent in a header" if isinstance(error, httpx.LocalProtocolError) else error
        raise SetupError(f"Cannot reach {url}: {cause}. Name the server with --url.") from None
    try:
        answer = dict(response.json())
        if response.is_success:
            return answer
        raise Refused(answer["error"]["message"], response.status_code)
    except (ValueError, TypeError, KeyError):
        raise SetupError(f"{url} is not a kvgrid server: {path} answered {response.status_code}.") from None
