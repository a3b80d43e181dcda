"""Who may call what, and as which tenant."""

import hashlib
import ipaddress
import re
from collections.abc import Collection, Mapping
from http import HTTPStatus
from typing import NamedTuple

from kvgrid.config.section import suggest
from kvgrid.config.settings import Settings
from kvgrid.gateway.errors import Refusal
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import DEFAULT_TENANT

_API_KEY_VARIABLE = "KVGRID_API_KEY"
_ADMIN_KEY_VARIABLE = "KVGRID_ADMIN_KEY"
KEY_VARIABLES = (_API_KEY_VARIABLE, _ADMIN_KEY_VARIABLE)
_ADMIN = "<admin>"
"""The holder of the admin key. No tenant can have this name."""


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def key_variables(environment: Mapping[str, str]) -> list[str]:
    """The names of the variables that give a key in this environment."""
    return [name for name in KEY_VARIABLES if environment.get(name, "").strip()]


def _is_from_another_site(headers: Mapping[str, str]) -> bool:
    """A browser says so in `sec-fetch-site`. If that site's name points at loopback, only `host` shows it."""
    host = re.sub(r":\d+$", "", headers.get("host", "localhost")).strip("[]")
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") or not is_loopback(host)


class _Holder(NamedTuple):
    """Whose a key is. If a request has two valid keys, the holder with the higher rank counts."""

    rank: int
    name: str


def _digest(key: bytes) -> bytes:
    """Keys are looked up by their digests, so that the time taken shows nothing of a key."""
    return hashlib.sha256(key).digest()


def _offered_keys(headers: Mapping[str, str]) -> list[str]:
    """OpenAI's clients send a bearer token, and Anthropic's an x-api-key header."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer_token = token.strip() if scheme.lower() == "bearer" else ""
    return [key for key in (headers.get("x-api-key"), bearer_token) if key]


def _no_valid_key(headers: Mapping[str, str]) -> Refusal:
    if _offered_keys(headers):
        return Refusal(HTTPStatus.UNAUTHORIZED, "The API key is wrong, or has been revoked.")
    return Refusal(HTTPStatus.UNAUTHORIZED, "A valid API key is required.")


def _admin_key(settings: Settings, environment: Mapping[str, str]) -> str:
    return settings.admin_key or environment.get(_ADMIN_KEY_VARIABLE, "").strip()


def _tenants_by_key(settings: Settings, environment: Mapping[str, str]) -> dict[str, str]:
    default_key = settings.api_key or environment.get(_API_KEY_VARIABLE, "").strip()
    keys_by_tenant = [(DEFAULT_TENANT, [default_key])]
    for name, tenant in settings.tenants.items():
        keys_in_variable = _keys_in(tenant.api_keys_env, environment)
        keys_by_tenant.append((name, [*tenant.api_keys, *keys_in_variable]))

    tenants: dict[str, str] = {}
    for name, keys in keys_by_tenant:
        for key in keys:
            if key and tenants.setdefault(key, name) != name:
                raise SetupError(f"The tenants {tenants[key]} and {name} have a key in common.")
    return tenants


def _keys_in(variable: str | None, environment: Mapping[str, str]) -> list[str]:
    return environment.get(variable or "", "").replace(",", " ").split()


def check_keys(settings: Settings, environment: Mapping[str, str], require_variables: bool = True) -> None:
    """Raises SetupError if the keys would not guard the server as its operator intends.

    Without `require_variables`, a key that `environment` lacks is taken to be set where the gateways run.
    """
    for name, tenant in settings.tenants.items():
        if require_variables and tenant.api_keys_env and not _keys_in(tenant.api_keys_env, environment):
            raise SetupError(f"tenants.{name}.api_keys_env names a variable that is not set.")
    tenants = _tenants_by_key(settings, environment)
    admin_key = _admin_key(settings, environment)
    if tenants.get(admin_key, DEFAULT_TENANT) != DEFAULT_TENANT:
        raise SetupError("A tenant's key is also the admin key.")
    if require_variables and settings.tenants and not admin_key:
        raise SetupError("With tenants, set admin_key (KVGRID_ADMIN_KEY), or each could control the others' cache.")
    if require_variables and environment.get("VLLM_API_KEY") and not (tenants or settings.tenants):
        raise SetupError("VLLM_API_KEY would not guard this server. Set KVGRID_API_KEY in its place, or unset it.")


class Access:
    """Checks a request's key, and tells its tenant. Every method that refuses a request raises `Refusal`."""

    def __init__(
        self, settings: Settings, environment: Mapping[str, str], loopback: bool, expected: Collection[str] = ()
    ) -> None:
        """Raises SetupError if the keys would not guard the server as its operator intends.

        `loopback` says whether the server listens on loopback alone. `expected` has the `key_variables` of the node
        that built the application.
        """
        missing = set(expected) - set(key_variables(environment))
        if missing:
            raise SetupError(f"{min(missing)} is set on another node and not on this gateway's. Set it on every node.")
        self._environment = environment
        self._loopback = loopback
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Replaces all keys and tenants. If it raises SetupError, the old ones stay."""
        check_keys(settings, self._environment)
        tenants = _tenants_by_key(settings, self._environment)
        admin_key = _admin_key(settings, self._environment)
        holders = {_digest(key.encode()): _Holder(rank, name) for rank, (key, name) in enumerate(tenants.items())}
        if admin_key:
            holders[_digest(admin_key.encode())] = _Holder(len(tenants), _ADMIN)
        self._holders = holders
        self._needs_key = bool(tenants or settings.tenants)
        self._has_admin_key = bool(admin_key)
        self._caches = settings.caches
        self._caches_in_use = {self._caches[name] for name in tenants.values()}

    def tenant(self, headers: Mapping[str, str]) -> str:
        """The tenant of the request's key. The admin is the default tenant, or the one that `x-kvgrid-tenant` names."""
        holder = self._key_holder(headers)
        if holder is None and self._needs_key:
            raise _no_valid_key(headers)
        named_tenant = headers.get("x-kvgrid-tenant")
        if named_tenant is not None:
            self.require_admin(headers)
            return named_tenant
        return DEFAULT_TENANT if holder in (None, _ADMIN) else holder

    def cache_owner(self, tenant: str) -> str:
        """The tenant whose cache `tenant` uses: itself, or the one that it `shares_with`."""
        if tenant not in self._caches:
            raise Refusal(HTTPStatus.NOT_FOUND, f"There is no tenant {tenant!r}; {suggest(tenant, self._caches)}")
        return self._caches[tenant]

    def has_clients(self, tenant: str) -> bool:
        """Whether requests can use this tenant's cache with an API key, or with none."""
        return not self._needs_key or self._caches.get(tenant) in self._caches_in_use

    def require_admin(self, headers: Mapping[str, str]) -> None:
        """With no admin key, every client of a server on loopback has admin rights."""
        holder = self._key_holder(headers)
        if self._has_admin_key:
            if holder is None and _offered_keys(headers):
                raise Refusal(HTTPStatus.UNAUTHORIZED, "The admin key is wrong.")
            if holder is None:
                raise Refusal(HTTPStatus.UNAUTHORIZED, "The admin key is required.")
            if holder != _ADMIN:
                raise Refusal(HTTPStatus.FORBIDDEN, f"The admin key is required. This is a key of the tenant {holder}.")
        elif not self._loopback:
            raise Refusal(HTTPStatus.FORBIDDEN, "Set admin_key: this server listens beyond loopback.")
        elif holder is None and self._needs_key:
            raise _no_valid_key(headers)
        elif holder is None and _is_from_another_site(headers):
            raise Refusal(
                HTTPStatus.FORBIDDEN,
                "With no admin_key, the cache is controlled from localhost alone, and not by other sites.",
            )

    def _key_holder(self, headers: Mapping[str, str]) -> str | None:
        digests = [_digest(key.encode("latin-1")) for key in _offered_keys(headers)]
        holders = [self._holders[digest] for digest in digests if digest in self._holders]
        return max(holders).name if holders else None
