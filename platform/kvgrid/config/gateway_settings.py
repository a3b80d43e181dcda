"""The settings of what the gateways allow and keep: tenants, limits and stored responses."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from kvgrid.config.section import MIB, Count, Key, Names, NotBool, Section, Size, as_list, refuse_all, under_a_mebibyte
from kvgrid.units import parse_seconds
from kvgrid_cache.types.chunk import Tier

_DAY_S = 86_400


class TenantSettings(Section):
    """One entry of `tenants`: its API keys and limits, and its quotas or the tenant whose cache it shares."""

    api_keys: Annotated[list[Key], BeforeValidator(as_list)] = Field([], repr=False)
    api_keys_env: str | None = Field(None, min_length=1)
    dram: Size | None = None
    disk: Size | None = None
    shares_with: str | None = None
    requests_per_minute: Count | None = None
    """Over all gateways together."""
    tokens_per_minute: Count | None = None
    """Prompt and output tokens, over all gateways together."""
    priority: Annotated[int, NotBool] = Field(0, ge=-100, le=100)
    """A higher one goes first in every engine."""
    low_latency: bool = True
    """While this tenant is active on an engine, another's flood runs there in short steps."""
    models: Names | None = Field(None, min_length=1)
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
                yield from under_a_mebibyte(tier, quota)


class Limits(Section):
    """The `limits` section: how much clients may make a gateway parse, queue and buffer."""

    body: Size = Field(64 * MIB, ge=1024)
    json_depth: int = Field(128, ge=8, le=512)
    json_values: int = Field(3_000_000, ge=1000)
    messages: Count = 50_000
    prompt_characters: Count | None = None
    """If None, it follows from each model's context."""
    queued_requests: int = Field(1024, ge=1)
    queued_bytes: Size = Field(2048 * MIB, ge=MIB)
    stream: Size = Field(128 * MIB, ge=1024)


class ResponsesSettings(Section):
    """The `responses` section: how long, and in how many bytes, responses are kept for `previous_response_id`."""

    lifetime: Annotated[float, BeforeValidator(parse_seconds)] = Field(float(_DAY_S), ge=1, le=365 * _DAY_S)
    """In seconds."""
    size: Size = 1024 * MIB
    """For all tenants together. 0 stores nothing."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        refuse_all(under_a_mebibyte("size", self.size or None))
        return self
