"""The bodies that the POST routes under /cache take, as docs/api.md describes them."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from kvgrid.config.section import Section
from kvgrid.units import parse_seconds
from kvgrid_cache.types.chunk import HELD_TIERS, Tier
from kvgrid_cache.types.json import JsonObject

_MAX_PIN_S = 366 * 86_400
_CLEARABLE_TIERS = [tier.value for tier in HELD_TIERS]
"""`remote` is another node's DRAM or disk, and a clear covers all nodes."""


def _check_clearable(name: object) -> object:
    if name not in _CLEARABLE_TIERS:
        *others, last = [repr(tier) for tier in _CLEARABLE_TIERS]
        raise ValueError(f"Input should be {', '.join(others)} or {last}")
    return name


class ClearBody(Section):
    """The body of /cache/clear."""

    tiers: list[Annotated[Tier, BeforeValidator(_check_clearable)]] = Field(min_length=1, fail_fast=True)


class DrainBody(Section):
    """The body of /cache/drain."""

    node: str = Field(min_length=1)
    undo: bool = False


class PromptBody(Section):
    """Names a prompt by the request that a client would send. It is the body of /cache/explain and /cache/warm."""

    request: JsonObject | None = None
    path: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"] | None = None
    tenant: str | None = Field(None, min_length=1)


class PinBody(PromptBody):
    """The body of /cache/pin."""

    ttl: Annotated[float, BeforeValidator(parse_seconds), Field(gt=0, le=_MAX_PIN_S)]


class UnpinBody(PromptBody):
    """The body of /cache/unpin: a prompt, or the name of a pin."""

    pin: str | None = None


class EvictBody(PromptBody):
    """The body of /cache/evict: a prompt, a tenant or a model."""

    model: str | None = None
    force: bool = False
    """Allows a tenant that has left the config."""

    @model_validator(mode="after")
    def _check_one_target(self) -> Self:
        names_model = self.model is not None
        names_prompt_or_tenant = self.request is not None or self.tenant is not None
        if names_model == names_prompt_or_tenant:
            raise ValueError("give a `request` (and its `tenant`), a `tenant` alone, or a `model` alone")
        return self
