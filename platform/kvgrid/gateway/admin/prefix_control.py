"""Cache control that concerns one prompt's prefix: explain, warm, pin, unpin and evict."""

import json
import time
from http import HTTPStatus
from itertools import groupby
from typing import Any, NamedTuple

from kvgrid.gateway.admin.cache_control import CacheControl
from kvgrid.gateway.admin.fleet import QUICK_S, WORK_S, Fleet
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.errors import Refusal
from kvgrid.messages import Call, Geometry
from kvgrid_cache.index.mirror import bits_of
from kvgrid_cache.shard.pins import Pin
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Staged
from kvgrid_router.cost import Prompt
from kvgrid_router.router import REASONS

_OF_THE_ANSWER = ("stream", "stream_options", "n", "min_tokens", "max_tokens", "max_completion_tokens")
_SHORTEST_RESPONSE = 16
_WARMING_S = 3600
"""A pin that is still being computed lasts no longer than this."""


class Subject(NamedTuple):
    """A request as a client would send it, of which only the prompt matters."""

    path: str
    fields: dict[str, Any]
    tenant: str


class _Prefix(NamedTuple):
    backend: Backend
    geometry: Geometry
    prompt: Prompt
    keys: list[bytes]

    @property
    def name(self) -> str:
        return self.keys[-1].hex()[:16]


class PrefixControl:
    def __init__(self, fleet: Fleet, cache: CacheControl, most_depth: int) -> None:
        self._fleet, self._cache, self._most_depth = fleet, cache, most_depth

    async def explain(self, subject: Subject) -> dict[str, Any]:
        """It leaves no trace in the cache or in the router."""
        backend, geometry, prompt, keys = await self._prefix(subject)
        request, groups, size = geometry.stage(keys, prompt.tokens), geometry.groups, geometry.chunk_tokens
        shards = await self._fleet.ask_shards("survey", QUICK_S, request)
        places = [self._places(key, position, shards.answers) for position, key in enumerate(keys)]
        stored = [any(tier is not Tier.HBM for tier, _ in each) or None for each in places]
        stretches = []
        for held_by, run in groupby(
            enumerate(places[groups.full_attention_group or 0 :: groups.count]), lambda pair: pair[1]
        ):
            depths = [depth for depth, _ in run]
            holders = [{"tier": tier, "replica" if tier is Tier.HBM else "node": name} for tier, name in held_by]
            stretches.append({"start": depths[0] * size, "end": (depths[-1] + 1) * size, "held_by": holders})
        return {
            "model": backend.names[0],
            "tenant": subject.tenant,
            "prompt_tokens": prompt.tokens,
            "chunk_tokens": size,
            "restorable_tokens": groups.matched_length(stored, 0, request.limit or 0) * size,
            "evicted_tokens": max((staged.evicted for _, staged in shards.answers), default=0) * size,
            "prefix": stretches,
            "route": _route(backend, prompt),
            "unreachable": shards.failures,
        }

    async def warm(self, subject: Subject) -> dict[str, Any]:
        backend, call, prompt = await self._render(subject)
        head, body = await backend.fetch(call._replace(restore="always"), prompt)
        if head.status != HTTPStatus.OK:
            raise Refusal(HTTPStatus(head.status), _message_of(body))
        report = json.loads(body)["kvgrid"]
        return {"prompt_tokens": sum(report["cached"].values()) + sum(report["missed"].values()), **report}

    async def pin(self, subject: Subject, ttl_s: float) -> dict[str, Any]:
        """Computes the prefix if need be. Either all of it is pinned, or nothing changes."""
        prefix = await self._whole_chunks(subject)
        request = prefix.geometry.stage(prefix.keys, prefix.prompt.tokens)
        earlier = await self._fleet.ask_shards(
            "set_pin", WORK_S, prefix.name, Pin(prefix.keys, time.time() + min(ttl_s + WORK_S, _WARMING_S))
        )
        try:
            if bypass := (await self.warm(subject)).get("bypass"):
                raise Refusal(HTTPStatus.CONFLICT, f"Nothing was pinned: {bypass}")
            await self._cache.flush()
            pin = Pin(prefix.keys, time.time() + ttl_s)
            shards = await self._fleet.ask_shards("set_pin", WORK_S, prefix.name, pin, leave_out=earlier.failures)
            pinned = [any(flags[position] for _, flags in shards.answers) or None for position in range(len(pin.keys))]
            depth, size = request.groups.matched_length(pinned, 0, request.limit or 0), request.chunk_tokens
            if depth < (wanted := request.limit or 0):
                cause = "a shard does not answer" if shards.failures else "pins get half a tier, within the quota"
                message = (
                    f"Nothing was pinned: only {depth * size} of {wanted * size} tokens could be kept, as {cause}."
                )
                raise Refusal(HTTPStatus.CONFLICT, message)
        except BaseException:
            before = next((pin for pin, _ in earlier.answers if pin is not None), None)
            await self._fleet.ask_shards("set_pin", WORK_S, prefix.name, before)
            raise
        return {"pin": prefix.name, "tokens": depth * size, "until": pin.until, "unreachable": shards.failures}

    async def unpin(self, pinned: Subject | str) -> dict[str, Any]:
        name = pinned if isinstance(pinned, str) else (await self._whole_chunks(pinned)).name
        shards = await self._fleet.ask_shards("set_pin", WORK_S, name, None)
        if not shards.failures and all(before is None for before, _ in shards.answers):
            raise Refusal(HTTPStatus.NOT_FOUND, f"There is no pin {name}. It may have expired.")
        return {"pin": name, "unreachable": shards.failures}

    async def evict(self, subject: Subject) -> dict[str, Any]:
        backend, _, prompt, keys = prefix = await self._prefix(subject)
        away = (await self._cache.flush())["unreachable"]
        if keys:
            await self._fleet.ask_shards("set_pin", WORK_S, prefix.name, None, leave_out=away)
        shards = await self._fleet.ask_shards("forget", WORK_S, keys, leave_out=away)
        replicas = await self._fleet.ask_replicas("evict", WORK_S, list(prompt.block_hashes), of=backend)
        unreachable = shards.failures + replicas.failures
        await self._fleet.wait_for([mark for _, mark in shards.answers] + replicas.answers, unreachable)
        return {"chunks": sum(held for held, _ in shards.answers), "unreachable": unreachable}

    def _places(self, key: bytes, position: int, surveys: list[tuple[str, Staged]]) -> list[tuple[Tier, str]]:
        """Each node's nearest tier, by its shard's own word, and the replicas' HBM by the index."""
        mirror = self._fleet.mirror
        indexed = [mirror.by_bit[bit] for bit in bits_of(mirror.holders(key))]
        places = sorted((tier, owner.name) for owner, tier in indexed if tier is Tier.HBM)
        tiers = [(staged.tiers[position], node) for node, staged in surveys]
        return places + sorted((tier, node) for tier, node in tiers if tier is Tier.DRAM or tier is Tier.DISK)

    async def _render(self, subject: Subject) -> tuple[Backend, Call, Prompt]:
        fields = {name: value for name, value in subject.fields.items() if name not in _OF_THE_ANSWER}
        fields |= {"max_output_tokens": _SHORTEST_RESPONSE} if subject.path == "/v1/responses" else {"max_tokens": 1}
        body = inspect_body(json.dumps(fields).encode(), self._most_depth)
        headers = [(b"content-type", b"application/json")]
        call = Call("POST", subject.path, headers, body.content, subject.tenant, beam_search=body.beam_search)
        backend = self._fleet.backend_for(body.model)
        return backend, *await backend.render(call, body, None)

    async def _prefix(self, subject: Subject) -> _Prefix:
        backend, call, prompt = await self._render(subject)
        if call.tokenised is None or (geometry := backend.geometry) is None:
            raise Refusal(
                HTTPStatus.BAD_REQUEST,
                "The request's keys cannot be derived: it has media, vLLM would refuse it, or no running replica "
                "caches its model. Sending it as a request shows which.",
            )
        if call.tokenised.prompts > 1:
            raise Refusal(HTTPStatus.BAD_REQUEST, "The request has several prompts. Give one at a time.")
        return _Prefix(backend, geometry, prompt, call.tokenised.keys)

    async def _whole_chunks(self, subject: Subject) -> _Prefix:
        prefix = await self._prefix(subject)
        tokens, size = prefix.prompt.tokens, prefix.geometry.chunk_tokens
        if not prefix.geometry.groups.restorable(tokens, size):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"The prompt has {tokens} tokens, too few for a chunk of {size}.")
        return prefix


def _message_of(error: bytes) -> str:
    try:
        return str(json.loads(error)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return error.decode(errors="replace")


def _route(backend: Backend, prompt: Prompt) -> dict[str, Any]:
    nodes = dict(backend.roster.candidates)
    decision = backend.router.decide(prompt, backend.router.heard_from(backend.roster.candidates), counts=False)
    candidates = [
        {
            "replica": estimate.replica,
            "node": nodes[estimate.replica],
            "hbm_tokens": estimate.hbm_chunks * prompt.chunk_tokens,
            "queue_s": load.queued_s if (load := decision.loads.get(estimate.replica)) else 0.0,
            "restore_s": estimate.restore_s,
            "prefill_s": estimate.prefill_s,
        }
        for estimate in decision.forecast.estimates
    ]
    first = next(iter(decision.ranking), None)
    return {"replica": first, "reason": decision.reason, "why": REASONS[decision.reason], "candidates": candidates}
