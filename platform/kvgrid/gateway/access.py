"""Who may call what, and as which tenant."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection, Mapping
from http import HTTPStatus

from kvgrid.config.settings import Settings, suggest
from kvgrid.gateway.errors import Refusal
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import DEFAULT_TENANT

_ADMIN = "<admin>"
"""No tenant can have this name."""


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_from_another_site(headers: Mapping[str, str]) -> bool:
    """A browser says so, unless that site's name has been pointed at loopback."""
    host = re.sub(r":\d+$", "", headers.get("host", "localhost")).strip("[]")
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") or not is_loopback(host)


def _digest(key: bytes) -> bytes:
    """Keys are compared as digests, so that not even their length shows in the time taken."""
    return hashlib.sha256(key).digest()


def _key_holders(settings: Settings, environment: Mapping[str, str]) -> list[tuple[str, str]]:
    holders = [(DEFAULT_TENANT, settings.api_key or environment.get("KVGRID_API_KEY", "").strip())]
    for name, tenant in settings.tenants.items():
        listed = environment.get(tenant.api_keys_env or "", "").replace(",", " ").split()
        if tenant.api_keys_env and not listed:
            raise SetupError(f"tenants.{name}.api_keys_env names a variable that is not set.")
        holders += [(name, key) for key in (*tenant.api_keys, *listed)]
    owners: dict[str, str] = {}
    for name, key in holders:
        if key and owners.setdefault(key, name) != name:
            raise SetupError(f"The tenants {owners[key]} and {name} have a key in common.")
    return [(name, key) for key, name in owners.items()]


def key_variables(environment: Mapping[str, str]) -> list[str]:
    return [name for name in ("KVGRID_API_KEY", "KVGRID_ADMIN_KEY") if environment.get(name, "").strip()]


class Access:
    def __init__(
        self, settings: Settings, environment: Mapping[str, str], loopback: bool, expected: Collection[str] = ()
    ) -> None:
        """`expected` has the `key_variables` of the node that built the application."""
        for name in sorted({*expected} - {*key_variables(environment)}):
            raise SetupError(f"{name} is set on another node and not on this gateway's. Set it on every node.")
        holders, admin_key = (
            _key_holders(settings, environment),
            settings.admin_key or environment.get("KVGRID_ADMIN_KEY", "").strip(),
        )
        if settings.tenants and not admin_key:
            raise SetupError("With tenants, set admin_key (KVGRID_ADMIN_KEY), or each could control the others' cache.")
        if any(key == admin_key and name != DEFAULT_TENANT for name, key in holders):
            raise SetupError("A tenant's key is also the admin key.")
        if environment.get("VLLM_API_KEY") and not (holders or settings.tenants):
            raise SetupError("VLLM_API_KEY would not guard this server. Set KVGRID_API_KEY in its place, or unset it.")
        self._caches, self._loopback = settings.caches, loopback
        self._open, self._has_admin = not (holders or settings.tenants), bool(admin_key)
        holders += [(_ADMIN, admin_key)] if admin_key else []
        self._holders = [(name, _digest(key.encode())) for name, key in holders]

    def tenant(self, headers: Mapping[str, str]) -> str:
        """Refuses a stranger. The admin is the default tenant, or the one that `x-kvgrid-tenant` names."""
        holder = self._holder(headers)
        if holder is None and not self._open:
            raise Refusal(HTTPStatus.UNAUTHORIZED, "A valid API key is required.")
        if (named := headers.get("x-kvgrid-tenant")) is not None:
            self.require_admin(headers)
            return named
        return DEFAULT_TENANT if holder in (None, _ADMIN) else holder

    def cache_owner(self, tenant: str) -> str:
        if tenant not in self._caches:
            raise Refusal(HTTPStatus.NOT_FOUND, f"There is no tenant {tenant!r}; {suggest(tenant, self._caches)}")
        return self._caches[tenant]

    def require_admin(self, headers: Mapping[str, str]) -> None:
        holder = self._holder(headers)
        if self._has_admin:
            if holder != _ADMIN:
                raise Refusal(HTTPStatus.FORBIDDEN if holder else HTTPStatus.UNAUTHORIZED, "The admin key is required.")
        elif not self._loopback:
            raise Refusal(HTTPStatus.FORBIDDEN, "Set admin_key: this server listens beyond loopback.")
        elif holder is None and not self._open:
            raise Refusal(HTTPStatus.UNAUTHORIZED, "A valid API key is required.")
        elif holder is None and _is_from_another_site(headers):
            raise Refusal(
                HTTPStatus.FORBIDDEN,
                "With no admin_key, the cache is controlled from localhost alone, and not by other sites.",
            )

    def _holder(self, headers: Mapping[str, str]) -> str | None:
        """OpenAI's clients send a bearer token, and Anthropic's an x-api-key header. Every key is always compared."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        digests = [_digest(value.encode("latin-1")) for value in offered]
        matches = [name for name, key in self._holders for digest in digests if hmac.compare_digest(digest, key)]
        return matches[-1] if matches else None
