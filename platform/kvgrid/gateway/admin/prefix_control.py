"""Cache control that concerns one prompt's prefix: explain, warm, pin, unpin and evict."""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from http import HTTPStatus
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from kvgrid.config.settings import Limits
from kvgrid.gateway.admin.answers import (
    EvictAnswer,
    ExplainAnswer,
    PinAnswer,
    UnpinAnswer,
    Unreachable,
    UnreachableShard,
    WarmAnswer,
)
from kvgrid.gateway.admin.cache_control import CacheControl
from kvgrid.gateway.admin.client_request import ClientRequest
from kvgrid.gateway.admin.explain import Place, locate_chunks, preview_route, stretches
from kvgrid.gateway.admin.fleet import QUERY_TIMEOUT_S, WORK_TIMEOUT_S, Fleet, Replies
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.prompt_limits import check_item_counts, check_length
from kvgrid.gateway.rendering import RenderedCall
from kvgrid.messages import Call, Geometry, TokenisedPrompt
from kvgrid.replica.usage import KvgridMember
from kvgrid_cache.shard.orders import PinOrder
from kvgrid_cache.shard.results import SurveyResult
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Stage

_MAX_WARMING_S = 3600
"""A pin whose prefix is still being computed lasts no longer than this."""
_PIN_NAME_DIGITS = 16
_PIN_NAME = re.compile(f"[0-9a-f]{{{_PIN_NAME_DIGITS}}}")
_ENDED = PinOrder(until=0.0)


class _PinChange(NamedTuple):
    """The pin that was replaced, and for each shard which of the new pin's chunks it keeps."""

    previous: PinOrder | None
    shards: Replies[list[bool], UnreachableShard]


class PrefixControl:
    """Acts on the chunks of one prompt, wherever they lie."""

    def __init__(self, fleet: Fleet, cache: CacheControl, limits: Limits) -> None:
        self._fleet = fleet
        self._cache = cache
        self._limits = limits

    async def explain(self, request: ClientRequest) -> ExplainAnswer:
        """It leaves no trace in the cache or in the router."""
        backend = self._backend_for(request)
        rendered = await self._render(backend, request)
        tokenised, geometry = _single_prompt(backend, rendered)
        keys_by_part = geometry.keys_by_part(tokenised.keys)
        stages = [geometry.stage_request(keys, tokenised.tokens) for keys in keys_by_part]
        surveys = await asyncio.gather(*map(self._survey, stages))
        shards = surveys[0]
        mirror = self._fleet.mirror
        by_part = [
            locate_chunks(keys, mirror, found.answers) for keys, found in zip(keys_by_part, surveys, strict=True)
        ]
        places = [list(dict.fromkeys(chain(*of_parts))) for of_parts in zip(*by_part, strict=True)]
        on_a_shard = [all(map(_is_on_a_shard, of_parts)) for of_parts in zip(*by_part, strict=True)]
        evicted_depths = max((survey.staged.evicted for survey in shards.answers), default=0)
        return ExplainAnswer(
            model=backend.name,
            tenant=request.tenant,
            prompt_tokens=tokenised.tokens,
            chunk_tokens=geometry.chunk_tokens,
            restorable_tokens=_matched_tokens(on_a_shard, tokenised, geometry),
            evicted_tokens=evicted_depths * geometry.chunk_tokens,
            prefix=stretches(places, geometry),
            route=preview_route(backend, rendered.prompt),
            unreachable=list(shards.failures),
        )

    async def warm(self, request: ClientRequest) -> WarmAnswer:
        """Sends the prompt to a replica, which restores what the cache holds and computes the rest."""
        backend = self._backend_for(request)
        call, prompt = await self._render(backend, request)
        answer = await backend.fetch(call._replace(restore="always"), prompt)
        if answer.head.status != HTTPStatus.OK:
            raise Refusal(HTTPStatus(answer.head.status), _error_message(answer.body))
        report: KvgridMember = json.loads(answer.body)["kvgrid"]
        prompt_tokens = sum(report["cached"].values()) + sum(report["missed"].values())
        return {"prompt_tokens": prompt_tokens, "tenant": request.tenant, **report}

    async def pin(self, request: ClientRequest, ttl_s: float) -> PinAnswer:
        """Computes the prefix if need be. Either all of it is pinned, or nothing changes."""
        tokenised, geometry = await self._pinnable_prompt(request)
        name = _pin_name(tokenised)
        keys = geometry.stored_keys(tokenised.keys)
        depths = geometry.restorable_depths(tokenised.tokens)
        wanted_tokens = depths * geometry.chunk_tokens
        model = request.fields.get("model") or self._backend_for(request).name
        size = len(geometry.groups.needed(0, depths)) * geometry.parts * geometry.chunk_bytes
        # The pin is set before the prefix is computed, so that its chunks cannot be evicted meanwhile.
        warming_until = time.time() + min(ttl_s + WORK_TIMEOUT_S, _MAX_WARMING_S)
        pin = PinOrder(
            keys=keys, until=warming_until, tenant=request.tenant, model=model, tokens=wanted_tokens, size=size
        )
        previous, before = await self._set_pin(name, pin)
        try:
            warmed = await self.warm(request)
            if warmed.get("bypass"):
                raise Refusal(HTTPStatus.CONFLICT, f"Nothing was pinned: {warmed['bypass']}")
            await self._cache.flush()
            pin = replace(pin, until=time.time() + ttl_s)
            _, shards = await self._set_pin(name, pin, leave_out=before.failures)
            parts = [any(flags[index] for flags in shards.answers) for index in range(len(keys))]
            pinned = [all(parts[first : first + geometry.parts]) for first in range(0, len(keys), geometry.parts)]
            pinned_tokens = _matched_tokens(pinned, tokenised, geometry)
            if pinned_tokens < wanted_tokens:
                cause = "a shard does not answer" if shards.failures else "pins get half a tier, within the quota"
                raise Refusal(
                    HTTPStatus.CONFLICT,
                    f"Nothing was pinned: only {pinned_tokens} of {wanted_tokens} tokens could be kept, as {cause}.",
                )
        except BaseException:
            await self._set_pin(name, previous or _ENDED, leave_out=before.failures)
            raise
        return PinAnswer(
            pin=name,
            tenant=request.tenant,
            model=model,
            tokens=pinned_tokens,
            bytes=size,
            until=pin.until,
            unreachable=list(shards.failures),
        )

    async def unpin(self, name: str, tenant: str | None = None) -> UnpinAnswer:
        """`tenant` is given if the name was derived from that tenant's prompt."""
        if not _PIN_NAME.fullmatch(name):
            raise Refusal(HTTPStatus.NOT_FOUND, f"There is no pin {name!r}. A pin's name is 16 hexadecimal digits.")
        previous, shards = await self._set_pin(name, _ENDED)
        if previous is None and not shards.failures:
            if tenant is None:
                raise Refusal(HTTPStatus.NOT_FOUND, f"There is no pin {name}. It may have expired.")
            raise Refusal(
                HTTPStatus.NOT_FOUND,
                f"There is no pin of this prompt for the tenant {tenant}. It may have expired, or be another tenant's.",
            )
        return UnpinAnswer(pin=name, unreachable=list(shards.failures))

    async def pin_name(self, request: ClientRequest) -> str:
        """The name that a pin of this prompt has."""
        tokenised, _ = await self._pinnable_prompt(request)
        return _pin_name(tokenised)

    async def evict(self, request: ClientRequest) -> EvictAnswer:
        """Removes the prompt's pin, and its chunks from every tier."""
        backend = self._backend_for(request)
        tokenised, geometry = _single_prompt(backend, await self._render(backend, request))
        keys = geometry.stored_keys(tokenised.keys)
        flushed = await self._cache.flush()
        away = flushed["unreachable"]
        if tokenised.keys:
            await self._set_pin(_pin_name(tokenised), _ENDED, leave_out=away)
        shards = await self._fleet.ask_shards(lambda shard: shard.forget(keys), WORK_TIMEOUT_S, away)
        block_hashes = list(tokenised.block_hashes)
        replicas = await self._fleet.ask_replicas(lambda replica: replica.evict(block_hashes), WORK_TIMEOUT_S, backend)
        unreachable: list[Unreachable] = [*shards.failures, *replicas.failures]
        marks = [*(result.mark for result in shards.answers), *chain.from_iterable(replicas.answers)]
        await self._fleet.wait_for(marks, unreachable)
        unreachable += await self._cache.released_shards()
        chunks = sum(result.chunks for result in shards.answers)
        return EvictAnswer(chunks=chunks, tenant=request.tenant, unreachable=unreachable)

    async def _survey(self, stage: Stage) -> Replies[SurveyResult, UnreachableShard]:
        return await self._fleet.ask_shards(lambda shard: shard.survey(stage), QUERY_TIMEOUT_S)

    async def _set_pin(self, name: str, pin: PinOrder, leave_out: Sequence[Unreachable] = ()) -> _PinChange:
        """The shards that do not answer get it from the supervisor later."""
        order, previous = await self._fleet.supervisor.within(WORK_TIMEOUT_S).place_pin(name, pin)
        shards = await self._fleet.ask_shards(lambda shard: shard.take_pin(name, order), WORK_TIMEOUT_S, leave_out)
        return _PinChange(previous, shards)

    def _backend_for(self, request: ClientRequest) -> Backend:
        model = request.fields.get("model")
        return self._fleet.backend_for(model if isinstance(model, str) else None)

    async def _render(self, backend: Backend, request: ClientRequest) -> RenderedCall:
        check_item_counts(request.fields, self._limits)
        check_length(request.fields, None, backend.renderer.context_tokens, self._limits)
        body = inspect_body(json.dumps(request.with_shortest_answer()).encode(), self._limits)
        headers = [(b"content-type", b"application/json")]
        call = Call("POST", request.path, headers, body.content, request.tenant, beam_search=body.beam_search)
        return await backend.renderer.render(call, body, session_header=None)

    async def _pinnable_prompt(self, request: ClientRequest) -> tuple[TokenisedPrompt, Geometry]:
        """Like `_single_prompt`, but it also refuses a prompt that fills no chunk."""
        backend = self._backend_for(request)
        tokenised, geometry = _single_prompt(backend, await self._render(backend, request))
        if not geometry.restorable_depths(tokenised.tokens):
            lookahead = f" and the {geometry.lookahead_tokens} after it" if geometry.lookahead_tokens else ""
            raise Refusal(
                HTTPStatus.BAD_REQUEST,
                f"The prompt has {tokenised.tokens} tokens, too few for a chunk of {geometry.chunk_tokens}{lookahead}.",
            )
        return tokenised, geometry


def _single_prompt(backend: Backend, rendered: RenderedCall) -> tuple[TokenisedPrompt, Geometry]:
    """Refuses a request unless it has one prompt, whose keys the gateway has derived."""
    tokenised = rendered.call.tokenised
    geometry = backend.replicas.geometry
    if tokenised is None or geometry is None:
        raise Refusal(
            HTTPStatus.BAD_REQUEST,
            "The request's keys cannot be derived: it has media, vLLM would refuse it, or no running replica "
            "caches its model. Sending it as a request shows which.",
        )
    if tokenised.prompts > 1:
        raise Refusal(HTTPStatus.BAD_REQUEST, "The request has several prompts. Give one at a time.")
    return tokenised, geometry


def _is_on_a_shard(places: list[Place]) -> bool:
    return any(place.tier is not Tier.HBM for place in places)


def _pin_name(tokenised: TokenisedPrompt) -> str:
    return tokenised.keys[-1].hex()[:_PIN_NAME_DIGITS]


def _matched_tokens(is_held: list[bool], tokenised: TokenisedPrompt, geometry: Geometry) -> int:
    """How many of the prompt's tokens an engine could restore. `is_held` has a flag for each of its keys."""
    held = [flag or None for flag in is_held]
    depth = geometry.groups.matched_length(held, 0, geometry.restorable_depths(tokenised.tokens))
    return depth * geometry.chunk_tokens


def _error_message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")
