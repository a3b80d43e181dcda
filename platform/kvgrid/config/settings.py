"""The application's arguments, as docs/configuration.md describes them. Released keys must keep working.

Each section has its own module, and may be imported from here.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from kvgrid.config.cache_settings import (
    DISK_LABEL,
    DRAM_LABEL,
    STORAGE_LABEL,
    SUBDIR_LABEL,
    CacheSettings,
    Restore,
    ScaleDownSettings,
    SharedLocation,
)
from kvgrid.config.engine_flags import flag_warnings
from kvgrid.config.gateway_settings import Limits, ResponsesSettings, TenantSettings
from kvgrid.config.model_settings import DEFAULT_MODEL, MAX_REPLICAS_PER_NODE, SERVER_VARIABLES, ModelSettings
from kvgrid.config.ray_llm_keys import TOP_LEVEL_HINTS
from kvgrid.config.redis_url import REDIS_URL_VARIABLE, check_redis_url
from kvgrid.config.section import MIB, Key, Section, Size, refuse_all, suggest
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import DEFAULT_TENANT
from kvgrid_router.router import Policy

__all__ = [
    "DEFAULT_MODEL",
    "DISK_LABEL",
    "DRAM_LABEL",
    "MAX_REPLICAS_PER_NODE",
    "REDIS_URL_VARIABLE",
    "SERVER_VARIABLES",
    "STORAGE_LABEL",
    "SUBDIR_LABEL",
    "CacheSettings",
    "Limits",
    "ModelSettings",
    "ResponsesSettings",
    "Restore",
    "ScaleDownSettings",
    "Settings",
    "SharedLocation",
    "TenantSettings",
]

_TenantName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]


class Settings(Section):
    """All arguments of `kvgrid.app:build`."""

    hints = TOP_LEVEL_HINTS

    models: list[ModelSettings] = Field(min_length=1)
    cache: CacheSettings = CacheSettings()
    routing: Policy = "cache_aware"
    gateways: int = Field(1, ge=1)
    token_cache: Size = 256 * MIB
    sort_tool_keys: bool = False
    record_dir: str | None = Field(None, min_length=1)
    redis_url: Annotated[str, AfterValidator(check_redis_url)] | None = Field(None, repr=False)
    api_key: Key | None = Field(None, repr=False)
    admin_key: Key | None = Field(None, repr=False)
    tenants: dict[_TenantName, TenantSettings] = Field({})
    limits: Limits = Limits()
    responses: ResponsesSettings = ResponsesSettings()

    @property
    def caches(self) -> dict[str, str]:
        """Maps each tenant to the tenant whose cache it uses. That is its own name, unless it sets `shares_with`."""
        owners = {DEFAULT_TENANT: DEFAULT_TENANT}
        for name, tenant in self.tenants.items():
            owners[name] = tenant.shares_with or name
        return owners

    @property
    def warnings(self) -> list[str]:
        """The settings that have no effect, but that a release has accepted."""
        warnings = []
        for position, model in enumerate(self.models):
            if model.autoscaling is not None and "replicas" in model.model_fields_set:
                warnings.append(
                    f"models.{position}.replicas has no effect beside autoscaling. "
                    "Remove it, or move it to autoscaling.initial_replicas."
                )
            warnings += [
                f"models.{position}.engine_args: {text}. Remove it." for text in flag_warnings(model.engine_args)
            ]
        return warnings

    def with_redis_from(self, environment: Mapping[str, str]) -> Self:
        """Takes `redis_url` from its variable, unless the config gives one."""
        url = environment.get(REDIS_URL_VARIABLE, "").strip()
        if self.redis_url is not None or not url:
            return self
        try:
            return self.model_copy(update={"redis_url": check_redis_url(url)})
        except ValueError as error:
            raise SetupError(f"Invalid configuration: {REDIS_URL_VARIABLE} {error}") from None

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        refuse_all([*self._sharing_problems(), *self._name_problems()])
        return self

    def _sharing_problems(self) -> Iterator[str]:
        caches = self.caches
        for name, owner in caches.items():
            if owner not in caches:
                yield f"tenants.{name}.shares_with: unknown tenant {owner!r}; {suggest(owner, caches)}"
            elif caches[owner] != owner:
                yield f"tenants.{name}.shares_with: {owner!r} itself shares; name {caches[owner]!r}"

    def _name_problems(self) -> Iterator[str]:
        names = [name for model in self.models for name in model.names]
        for name in sorted({name for name in names if names.count(name) > 1}):
            yield f"two models are served as {name!r}; give one an alias of its own"
        names += [name for model in self.models for name in model.flags.adapter_names]
        for tenant_name, tenant in self.tenants.items():
            for name in tenant.models or ():
                if name not in names:
                    yield f"tenants.{tenant_name}.models: nothing is served as {name!r}; {suggest(name, names)}"
