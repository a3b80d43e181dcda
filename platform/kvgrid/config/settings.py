"""The application's arguments, as docs/configuration.md describes them. Released keys must keep working."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from kvgrid.config.engine_flags import EngineFlags, check_flags, to_flags
from kvgrid.config.section import Commas as Commas  # SHIM
from kvgrid.config.section import Key as Key  # SHIM
from kvgrid.config.section import Section as Section  # SHIM
from kvgrid.config.section import Size as Size  # SHIM
from kvgrid.config.section import as_list as as_list  # SHIM
from kvgrid.config.section import problems_of as problems_of  # SHIM
from kvgrid.config.section import suggest as suggest  # SHIM
from kvgrid_cache.types.keys import DEFAULT_TENANT
from kvgrid_router.router import Policy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAM_LABEL, DISK_LABEL, SUBDIR_LABEL = "kvgrid/dram", "kvgrid/disk", "kvgrid/subdir"
_MIB = 1 << 20

Restore = Literal["auto", "always"]


class ModelSettings(Section):
    model: str = Field(min_length=1)
    replicas: int = Field(1, ge=1)
    autoscaling: dict[str, Any] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = Field(None, ge=1)
    node_selector: dict[str, str] = {}
    max_replicas_per_node: int | None = Field(None, ge=1, le=100)
    caching: Literal["proved", "unproved", "none"] = "proved"
    engine_args: Annotated[list[str], BeforeValidator(to_flags)] = []

    @field_validator("engine_args")
    @classmethod
    def _check_flags(cls, flags: list[str]) -> list[str]:
        return check_flags(flags)

    @field_validator("autoscaling")
    @classmethod
    def _check_least_replicas(cls, autoscaling: dict[str, Any] | None) -> dict[str, Any] | None:
        """Serve checks the other keys."""
        if type((autoscaling or {}).get("min_replicas", 1)) is not int:
            raise ValueError("min_replicas must be a whole number")
        return autoscaling

    @property
    def flags(self) -> EngineFlags:
        return EngineFlags.read(self.engine_args)

    @property
    def least_replicas(self) -> int:
        return self.replicas if self.autoscaling is None else self.autoscaling.get("min_replicas", 1)

    @property
    def names(self) -> list[str]:
        return self.flags.served_model_name or [self.model]


class CacheSettings(Section):
    dirs: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)] = Field(
        ["~/.cache/kvgrid"], min_length=1
    )
    dram: Size | None = None
    disk: Size | None = None
    """Where either is None, each shard sizes that tier from its own machine."""
    daily_writes: Size | None = None
    chunk_tokens: int = Field(256, ge=16, multiple_of=16)
    restore: Restore = "auto"
    restore_deadline_s: float = Field(10.0, gt=0)
    arena_wait_s: float = Field(10.0, ge=0, le=3600)
    io_threads: int = Field(8, ge=1, le=256)
    copies: int = Field(1, ge=1, le=3)
    transport: Literal["ray", "nixl", "auto"] = "ray"
    simulated_read_rate: Size | None = Field(None, gt=0)
    node_selector: dict[str, str] = {}

    @property
    def uses_disk(self) -> bool:
        return self.disk != 0

    @model_validator(mode="after")
    def _check_budgets(self) -> Self:
        if self.dram is not None and self.dram < _MIB:
            raise ValueError(f"dram is {self.dram} bytes, and must be at least 1MiB; is its unit missing?")
        if self.disk and self.disk < _MIB * len(self.dirs):
            raise ValueError(f"disk is {self.disk} bytes, and must be 0 or 1MiB per directory; is its unit missing?")
        if self.daily_writes is not None and self.daily_writes < _MIB:
            raise ValueError(
                f"daily_writes is {self.daily_writes} bytes, and must be at least 1MiB; is its unit missing?"
            )
        if len(set(self.dirs)) < len(self.dirs):
            raise ValueError("dirs names a directory twice")
        return self


class TenantSettings(Section):
    api_keys: Annotated[list[Key], BeforeValidator(as_list)] = Field([], repr=False)
    api_keys_env: str | None = Field(None, min_length=1)
    dram: Size | None = None
    disk: Size | None = None
    shares_with: str | None = None

    @model_validator(mode="after")
    def _check_quotas(self) -> Self:
        for tier, quota in (("dram", self.dram), ("disk", self.disk)):
            if quota is not None and self.shares_with is not None:
                raise ValueError(f"{tier} cannot be set with shares_with, since that tenant's quotas apply")
            if quota is not None and quota < _MIB and (quota or tier == "dram"):  # every chunk passes through DRAM
                raise ValueError(f"{tier} is {quota} bytes, and must be at least 1MiB; is its unit missing?")
        return self


class Limits(Section):
    body: Size = Field(64 << 20, ge=1024)
    json_depth: int = Field(128, ge=8, le=512)
    queued_requests: int = Field(1024, ge=1)
    stream: Size = Field(128 << 20, ge=1024)


class Settings(Section):
    models: list[ModelSettings] = Field(min_length=1)
    cache: CacheSettings = CacheSettings()
    routing: Policy = "cache_aware"
    gateways: int = Field(1, ge=1)
    token_cache: Size = 256 << 20
    record_dir: str | None = Field(None, min_length=1)
    redis_url: str | None = Field(None, repr=False)
    api_key: Key | None = Field(None, repr=False)
    admin_key: Key | None = Field(None, repr=False)
    tenants: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")], TenantSettings] = {}
    limits: Limits = Limits()

    @property
    def caches(self) -> dict[str, str]:
        """By tenant: the tenant whose cache it uses, which is itself unless it shares."""
        return {DEFAULT_TENANT: DEFAULT_TENANT} | {name: t.shares_with or name for name, t in self.tenants.items()}

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        caches = self.caches
        for name, owner in caches.items():
            if owner not in caches:
                raise ValueError(f"tenants.{name}.shares_with: unknown tenant {owner!r}; {suggest(owner, caches)}")
            if caches[owner] != owner:
                raise ValueError(f"tenants.{name}.shares_with: {owner!r} itself shares; name {caches[owner]!r}")
        return self

    @field_validator("redis_url")
    @classmethod
    def _check_redis_url(cls, url: str | None) -> str | None:
        if url is not None:
            try:
                parts = urlsplit(url)
            except ValueError:  # its message would quote the password
                raise ValueError("is not a URL; percent-encode its password") from None
            if parts.scheme not in ("redis", "rediss", "unix"):
                raise ValueError("must start with redis://, rediss:// or unix://")
            try:
                _ = parts.port
            except ValueError:
                raise ValueError("has a port that is not a number from 0 to 65535") from None
        return url

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [name for model in self.models for name in model.names]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"two models are served as {twice.pop()!r}; set engine_args.served_model_name on one")
        return self
