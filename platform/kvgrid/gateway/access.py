"""Who may call what."""

import hmac
import ipaddress
from collections.abc import Mapping
from http import HTTPStatus

from kvgrid.gateway.errors import Refusal


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _presents(headers: Mapping[str, str], key: str | None) -> bool:
    """OpenAI's clients send a bearer token, and Anthropic's an x-api-key header."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
    return key is not None and any(hmac.compare_digest(value.encode("latin-1"), key.encode()) for value in offered)


class Access:
    def __init__(self, api_key: str | None, admin_key: str | None, loopback: bool) -> None:
        self._api_key, self._admin_key, self._loopback = api_key, admin_key, loopback

    def require_user(self, headers: Mapping[str, str]) -> None:
        if self._api_key and not (_presents(headers, self._api_key) or _presents(headers, self._admin_key)):
            raise Refusal(HTTPStatus.UNAUTHORIZED, "A valid API key is required.")

    def require_admin(self, headers: Mapping[str, str]) -> None:
        if self._admin_key is None:
            if not self._loopback:
                raise Refusal(HTTPStatus.FORBIDDEN, "Set admin_key: this server listens beyond loopback.")
            self.require_user(headers)
        elif not _presents(headers, self._admin_key):
            known = _presents(headers, self._api_key)
            raise Refusal(HTTPStatus.FORBIDDEN if known else HTTPStatus.UNAUTHORIZED, "The admin key is required.")
