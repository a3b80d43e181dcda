"""The application's arguments, as docs/configuration.md describes them. Released keys must keep working."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from kvgrid.config.engine_flags import EngineFlags, flag_problems, to_flags, with_file_inlined
from kvgrid.config.ray_llm_keys import MODEL_HINTS, TOP_LEVEL_HINTS
from kvgrid.config.section import Key, NotBool, Section, Size, as_list, refuse_all, suggest
from kvgrid.units import parse_seconds
from kvgrid_cache.shared.storage import S3_SCHEME
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject
from kvgrid_cache.types.keys import DEFAULT_TENANT
from kvgrid_router.router import Policy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_REPLICAS_PER_NODE = 100
"""Serve refuses a higher limit."""
REDIS_URL_VARIABLE = "KVGRID_REDIS_URL"
SERVER_VARIABLES = ("KVGRID_API_KEY", "KVGRID_ADMIN_KEY", REDIS_URL_VARIABLE)
"""They are for the whole application. As one model's, they would have no effect."""

# Labels of a Ray node. They override the budgets of its shard, and name its folder inside each cache directory.
DRAM_LABEL = "kvgrid/dram"
DISK_LABEL = "kvgrid/disk"
SUBDIR_LABEL = "kvgrid/subdir"
STORAGE_LABEL = "kvgrid/storage"
"""`true` keeps a node for its cache, and `false` lets Ray's autoscaler remove it when it is idle."""

_MIB = 1 << 20
_DAY_S = 86_400
_MIN_GPU_FRACTION = 0.01

Restore = Literal["auto", "always"]
_Directory = Annotated[str, Field(min_length=1)]
_Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]
_Count = Annotated[int, NotBool, Field(ge=1)]
_TenantName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")]


def _under_a_mebibyte(key: str, size: int | None) -> Iterator[str]:
    if size is not None and size < _MIB:
        yield f"{key} is {size} bytes, and must be at least 1MiB; is its unit missing?"


def _check_redis_url(url: str) -> str:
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

    hints = MODEL_HINTS

    model: str = Field(min_length=1)
    alias: _Names = Field([])
    """The names by which clients ask for the model, in place of `model`."""
    replicas: int = Field(1, ge=1)
    autoscaling: JsonObject | None = None
    """Serve's `autoscaling_config`. If it is set, `replicas` has no effect, and `Settings.warnings` says so."""
    max_ongoing_requests: _Count | None = None
    """How many requests one replica gives its engine at a time."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    accelerator_type: str | None = Field(None, pattern=r"^[\w.-]+$")
    gpu_fraction: Annotated[float, NotBool] | None = Field(None, ge=_MIN_GPU_FRACTION, le=1)
    runtime_env: JsonObject = Field({}, repr=False)  # it may hold a token
    """Laid over the application's, for this model's replicas."""
    threads: int | None = Field(None, ge=1)
    node_selector: dict[str, str] = Field({})
    max_replicas_per_node: int | None = Field(None, ge=1, le=MAX_REPLICAS_PER_NODE)
    caching: Literal["proved", "unproved", "none"] = "proved"
    fair_scheduling: bool = True
    restart: Annotated[int, NotBool] = Field(0, ge=0)
    """Changing it restarts the model's engines, as for new weights at the same path."""
    engine_args: Annotated[list[str], BeforeValidator(to_flags)] = Field([], repr=False)  # it may hold a token

    @field_validator("engine_args")
    @classmethod
    def _check_flags(cls, flags: list[str]) -> list[str]:
        flags = with_file_inlined(flags)
        refuse_all(flag_problems(flags, allow_connector=True))
        return flags

    @field_validator("runtime_env")
    @classmethod
    def _check_env_vars(cls, runtime_env: JsonObject) -> JsonObject:
        """Ray checks the other keys."""
        variables = runtime_env.get("env_vars", {})
        if not isinstance(variables, dict):
            raise ValueError("env_vars must be a mapping of names to values")
        not_text = [name for name, value in variables.items() if not isinstance(value, str)]
        refuse_all(f"env_vars.{name} must be text; put it in quotes" for name in not_text)
        refuse_all(
            f"env_vars.{name} has no effect on one model; "
            f"set {name.replace('VLLM', 'KVGRID')} on every node, or in the application's runtime_env"
            for name in (*SERVER_VARIABLES, "VLLM_API_KEY")
            if name in variables
        )
        return runtime_env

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

    @model_validator(mode="before")
    @classmethod
    def _imply_a_gpu(cls, data: object) -> object:
        if not isinstance(data, Mapping) or data.get("device", "auto") != "auto":
            return data
        asks_for_a_gpu = data.get("accelerator_type") or data.get("gpu_fraction")
        return {**data, "device": "cuda"} if asks_for_a_gpu else data

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        refuse_all(self._placement_problems())
        return self

    def _placement_problems(self) -> Iterator[str]:
        flags = self.flags
        for key in ("accelerator_type", "gpu_fraction"):
            if self.device == "cpu" and getattr(self, key) is not None:
                yield f"{key} cannot be set with `device: cpu`"
        if self.gpu_fraction is not None and flags.gpus > 1:
            yield f"gpu_fraction is for a replica on one GPU, and the parallel sizes in engine_args take {flags.gpus}"
        if self.max_replicas_per_node is not None and flags.topology.nodes > 1:
            yield f"a replica spans {flags.topology.nodes} nodes, and Serve then allows no max_replicas_per_node"

    @model_serializer(mode="wrap")
    def _omit_unused_default(self, dump: SerializerFunctionWrapHandler) -> JsonObject:
        """Otherwise a dump would read as if the user had given both `replicas` and `autoscaling`."""
        fields: JsonObject = dump(self)
        if self.autoscaling is not None and "replicas" not in self.model_fields_set:
            fields.pop("replicas", None)
        return fields

    @property
    def env_vars(self) -> dict[str, str]:
        return dict(self.runtime_env.get("env_vars", {}))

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
        given = [*self.alias, *(self.flags.served_model_name or ())]
        return list(dict.fromkeys(given)) or [self.model]


class ScaleDownSettings(Section):
    """The `cache.scale_down` section: when an idle node gives up its shard, so that Ray's autoscaler can remove it."""

    enabled: bool = True
    idle_s: Annotated[float, NotBool] = Field(300.0, ge=1)
    drain_s: Annotated[float, NotBool] = Field(600.0, ge=1)
    wait_s: Annotated[float, NotBool] | None = Field(None, ge=1)
    """If None, the autoscaler's idle timeout and 2 minutes, or 15 minutes if that timeout cannot be read."""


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
    scale_down: ScaleDownSettings = ScaleDownSettings()

    @property
    def uses_disk(self) -> bool:
        return self.disk != 0

    @model_validator(mode="after")
    def _check_budgets(self) -> Self:
        refuse_all(self._budget_problems())
        return self

    def _budget_problems(self) -> Iterator[str]:
        yield from _under_a_mebibyte("dram", self.dram)
        if self.disk and self.disk < _MIB * len(self.dirs):
            yield f"disk is {self.disk} bytes, and must be 0 or 1MiB per directory; is its unit missing?"
        yield from _under_a_mebibyte("daily_writes", self.daily_writes)
        yield from _under_a_mebibyte("shared_size", self.shared_size)
        if self.shared_size is not None and self.shared is None:
            yield "shared_size is the cap of the shared tier, so it needs shared (--shared-dir)"
        if len(set(self.dirs)) < len(self.dirs):
            yield "dirs names a directory twice"


class TenantSettings(Section):
    """One entry of `tenants`: its API keys and limits, and its quotas or the tenant whose cache it shares."""

    api_keys: Annotated[list[Key], BeforeValidator(as_list)] = Field([], repr=False)
    api_keys_env: str | None = Field(None, min_length=1)
    dram: Size | None = None
    disk: Size | None = None
    shares_with: str | None = None
    requests_per_minute: _Count | None = None
    """Over all gateways together."""
    tokens_per_minute: _Count | None = None
    """Prompt and output tokens, over all gateways together."""
    priority: Annotated[int, NotBool] = Field(0, ge=-100, le=100)
    """A higher one goes first in every engine."""
    low_latency: bool = True
    """While this tenant is active on an engine, another's flood runs there in short steps."""
    models: _Names | None = Field(None, min_length=1)
    """The models and adapters that the tenant may use, each by any of its names. None allows all."""

    @model_validator(mode="after")
    def _check_quotas(self) -> Self:
        refuse_all(self._quota_problems())
        return self

    def _quota_problems(self) -> Iterator[str]:
        for tier, quota in ((Tier.DRAM, self.dram), (Tier.DISK, self.disk)):
            if quota is None:
                continue
            if self.shares_with is not None:
                yield f"{tier} cannot be set with shares_with, since that tenant's quotas apply"
            # A tenant can do without disk. It cannot do without DRAM, because every chunk passes through DRAM.
            uses_no_disk = tier is Tier.DISK and quota == 0
            if not uses_no_disk:
                yield from _under_a_mebibyte(tier, quota)


class Limits(Section):
    """The `limits` section: how much clients may make a gateway parse, queue and buffer."""

    body: Size = Field(64 * _MIB, ge=1024)
    json_depth: int = Field(128, ge=8, le=512)
    queued_requests: int = Field(1024, ge=1)
    stream: Size = Field(128 * _MIB, ge=1024)


class ResponsesSettings(Section):
    """The `responses` section: how long, and in how many bytes, responses are kept for `previous_response_id`."""

    lifetime: Annotated[float, BeforeValidator(parse_seconds)] = Field(float(_DAY_S), ge=1, le=365 * _DAY_S)
    """In seconds."""
    size: Size = 1024 * _MIB
    """For all tenants together. 0 stores nothing."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        refuse_all(_under_a_mebibyte("size", self.size or None))
        return self


class Settings(Section):
    """All arguments of `kvgrid.app:build`."""

    hints = TOP_LEVEL_HINTS

    models: list[ModelSettings] = Field(min_length=1)
    cache: CacheSettings = CacheSettings()
    routing: Policy = "cache_aware"
    gateways: int = Field(1, ge=1)
    token_cache: Size = 256 * _MIB
    record_dir: str | None = Field(None, min_length=1)
    redis_url: Annotated[str, AfterValidator(_check_redis_url)] | None = Field(None, repr=False)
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
        return [
            f"models.{position}.replicas has no effect beside autoscaling. "
            "Remove it, or move it to autoscaling.initial_replicas."
            for position, model in enumerate(self.models)
            if model.autoscaling is not None and "replicas" in model.model_fields_set
        ]

    def with_redis_from(self, environment: Mapping[str, str]) -> Self:
        """Takes `redis_url` from its variable, unless the config gives one."""
        url = environment.get(REDIS_URL_VARIABLE, "").strip()
        if self.redis_url is not None or not url:
            return self
        try:
            return self.model_copy(update={"redis_url": _check_redis_url(url)})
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
