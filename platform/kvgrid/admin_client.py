"""Calls a running server's /cache routes for the command line."""

from typing import Any

import httpx

from kvgrid_cache.errors import SetupError

_CONNECT_TIMEOUT_S = 10.0


def post(url: str, key: str | None, path: str, body: dict[str, Any]) -> dict[str, Any]:
    """Waits for as long as the work takes."""
    try:
        response = httpx.post(
            url.rstrip("/") + path,
            json=body,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"Cannot reach {url}: {error}. Name the server with --url.") from None
    try:
        answer = dict(response.json())
        if response.is_success:
            return answer
        raise SetupError(answer["error"]["message"])
    except (ValueError, TypeError, KeyError):
        raise SetupError(f"{url} is not a kvgrid server: {path} answered {response.status_code}.") from None
