"""The application's arguments, as docs/configuration.md describes them. Released keys must keep working."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from kvgrid.config.engine_flags import EngineFlags, check_flags, to_flags
from kvgrid.config.section import Key, Section, Size, as_list, suggest
from kvgrid_cache.shared.storage import S3_SCHEME
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.json import JsonObject
from kvgrid_cache.types.keys import DEFAULT_TENANT
from kvgrid_router.router import Policy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_REPLICAS_PER_NODE = 100
"""Serve refuses a higher limit."""

# Labels of a Ray node. They override the budgets of its shard, and name its folder inside each cache directory.
DRAM_LABEL = "kvgrid/dram"
DISK_LABEL = "kvgrid/disk"
SUBDIR_LABEL = "kvgrid/subdir"

_MIB = 1 << 20

Restore = Literal["auto", "always"]
_Directory = Annotated[str, Field(min_length=1)]
_TenantName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]


def _require_a_mebibyte(key: str, size: int | None) -> None:
    if size is not None and size < _MIB:
        raise ValueError(f"{key} is {size} bytes, and must be at least 1MiB; is its unit missing?")


def _check_shared_location(location: str) -> str:
    """The message leaves the location out, in case it holds a password."""
    if location != location.strip():
        raise ValueError("must not begin or end with a space")
    is_address = re.match(r"[^/]*:", location)  # a URL, or a file server's HOST:/EXPORT
    if is_address and not re.fullmatch(rf"{S3_SCHEME}[\w.-]+(/[^?#]*)?", location):
        raise ValueError(
            "must be a folder or s3://BUCKET/PREFIX; a file server must be mounted first, "
            "and an S3 server's address goes in AWS_ENDPOINT_URL"
        )
    return location


SharedLocation = Annotated[_Directory, AfterValidator(_check_shared_location)]


class ModelSettings(Section):
    """One entry of `models`: what to serve, on how many replicas, and with which flags for vLLM."""

    model: str = Field(min_length=1)
    replicas: int = Field(1, ge=1)
    autoscaling: JsonObject | None = None
    """Serve's `autoscaling_config`. If it is set, `replicas` is ignored."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = Field(None, ge=1)
    node_selector: dict[str, str] = Field({})
    max_replicas_per_node: int | None = Field(None, ge=1, le=MAX_REPLICAS_PER_NODE)
    caching: Literal["proved", "unproved", "none"] = "proved"
    engine_args: Annotated[list[str], BeforeValidator(to_flags)] = Field([], repr=False)  # it may hold a token

    @field_validator("engine_args")
    @classmethod
    def _check_flags(cls, flags: list[str]) -> list[str]:
        return check_flags(flags, allow_connector=True)

    @field_validator("autoscaling")
    @classmethod
    def _check_min_replicas(cls, autoscaling: JsonObject | None) -> JsonObject | None:
        """Serve checks the other keys."""
        if autoscaling is None:
            return None
        min_replicas = autoscaling.get("min_replicas", 1)
        if type(min_replicas) is not int:  # `isinstance` would accept True
            raise ValueError("min_replicas must be a whole number")
        return autoscaling

    @property
    def flags(self) -> EngineFlags:
        return EngineFlags.read(self.engine_args)

    @property
    def least_replicas(self) -> int:
        """The fewest replicas that Serve runs."""
        if self.autoscaling is None:
            return self.replicas
        return int(self.autoscaling.get("min_replicas", 1))

    @property
    def names(self) -> list[str]:
        """The names by which clients ask for this model."""
        return self.flags.served_model_name or [self.model]


class CacheSettings(Section):
    """The `cache` section: each node's budgets, and how chunks are stored, copied and restored."""

    dirs: Annotated[list[_Directory], BeforeValidator(as_list)] = Field(["~/.cache/kvgrid"], min_length=1)
    dram: Size | None = None
    """If None, each shard chooses a budget from its machine's memory."""
    disk: Size | None = None
    """If None, each shard chooses a budget from its drives' free space. 0 turns the disk tier off."""
    daily_writes: Size | None = None
    shared: SharedLocation | None = None
    """A folder or `s3://BUCKET/PREFIX` that all nodes, and other clusters, use at once."""
    shared_size: Size | None = None
    """The cap of all its users together. If None, the cap that the tier has recorded holds, or a new tier's default."""
    chunk_tokens: int = Field(256, ge=16, multiple_of=16)
    restore: Restore = "auto"
    restore_deadline_s: float = Field(10.0, gt=0)
    arena_wait_s: float = Field(10.0, ge=0, le=3600)
    io_threads: int = Field(8, ge=1, le=256)
    copies: int = Field(1, ge=1, le=3)
    transport: Literal["tcp", "ray", "nixl", "auto"] = "tcp"
    simulated_read_rate: Size | None = Field(None, gt=0)
    node_selector: dict[str, str] = Field({})

    @property
    def uses_disk(self) -> bool:
        return self.disk != 0

    @model_validator(mode="after")
    def _check_budgets(self) -> Self:
        _require_a_mebibyte("dram", self.dram)
        if self.disk and self.disk < _MIB * len(self.dirs):
            raise ValueError(f"disk is {self.disk} bytes, and must be 0 or 1MiB per directory; is its unit missing?")
        _require_a_mebibyte("daily_writes", self.daily_writes)
        _require_a_mebibyte("shared_size", self.shared_size)
        if self.shared_size is not None and self.shared is None:
            raise ValueError("shared_size is the cap of the shared tier, so it needs shared (--shared-dir)")
        if len(set(self.dirs)) < len(self.dirs):
            raise ValueError("dirs names a directory twice")
        return self


class TenantSettings(Section):
    """One entry of `tenants`: its API keys, and its quotas or the tenant whose cache it shares."""

    api_keys: Annotated[list[Key], BeforeValidator(as_list)] = Field([], repr=False)
    api_keys_env: str | None = Field(None, min_length=1)
    dram: Size | None = None
    disk: Size | None = None
    shares_with: str | None = None

    @model_validator(mode="after")
    def _check_quotas(self) -> Self:
        for tier, quota in ((Tier.DRAM, self.dram), (Tier.DISK, self.disk)):
            if quota is None:
                continue
            if self.shares_with is not None:
                raise ValueError(f"{tier} cannot be set with shares_with, since that tenant's quotas apply")
            # A tenant can do without disk. It cannot do without DRAM, because every chunk passes through DRAM.
            uses_no_disk = tier is Tier.DISK and quota == 0
            if not uses_no_disk:
                _require_a_mebibyte(tier, quota)
        return self


class Limits(Section):
    """The `limits` section: how much clients may make a gateway parse, queue and buffer."""

    body: Size = Field(64 * _MIB, ge=1024)
    json_depth: int = Field(128, ge=8, le=512)
    queued_requests: int = Field(1024, ge=1)
    stream: Size = Field(128 * _MIB, ge=1024)


class Settings(Section):
    """All arguments of `kvgrid.app:build`."""

    models: list[ModelSettings] = Field(min_length=1)
    cache: CacheSettings = CacheSettings()
    routing: Policy = "cache_aware"
    gateways: int = Field(1, ge=1)
    token_cache: Size = 256 * _MIB
    record_dir: str | None = Field(None, min_length=1)
    redis_url: str | None = Field(None, repr=False)
    api_key: Key | None = Field(None, repr=False)
    admin_key: Key | None = Field(None, repr=False)
    tenants: dict[_TenantName, TenantSettings] = Field({})
    limits: Limits = Limits()

    @property
    def caches(self) -> dict[str, str]:
        """Maps each tenant to the tenant whose cache it uses. That is its own name, unless it sets `shares_with`."""
        owners = {DEFAULT_TENANT: DEFAULT_TENANT}
        for name, tenant in self.tenants.items():
            owners[name] = tenant.shares_with or name
        return owners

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
        if url is None:
            return None
        try:
            parts = urlsplit(url)
        except ValueError:  # its message would quote the password
            raise ValueError("is not a URL; percent-encode its password") from None
        if parts.scheme not in ("redis", "rediss", "unix"):
            raise ValueError("must start with redis://, rediss:// or unix://")
        try:
            _ = parts.port  # the port is parsed only when it is read
        except ValueError:
            raise ValueError("has a port that is not a number from 0 to 65535") from None
        return url

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [name for model in self.models for name in model.names]
        repeated = {name for name in names if names.count(name) > 1}
        if repeated:
            raise ValueError(f"two models are served as {repeated.pop()!r}; set engine_args.served_model_name on one")
        return self
