"""The routes that say which models there are, and whether they can answer."""

import asyncio
import json
from collections.abc import Callable
from http import HTTPStatus

from fastapi import Request
from starlette.responses import Response

from kvgrid.gateway.admin.fleet import QUERY_TIMEOUT_S, Fleet
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.calls import new_call
from kvgrid.gateway.cors import OwnResponse
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.tenant_limits import TenantLimits
from kvgrid.messages import split_rank_name
from kvgrid_cache.types.json import JsonObject
from kvgrid_router.cost import Prompt

MODELS_PATH = "/v1/models"
_MAX_QUOTED_NAME = 256


class ModelList:
    """Shows each tenant the models that it may use, as their replicas describe them."""

    def __init__(self, fleet: Fleet, limits: TenantLimits, tenant_of: Callable[[Request], str]) -> None:
        """`tenant_of` checks a request's key."""
        self._fleet = fleet
        self._limits = limits
        self._tenant_of = tenant_of
        self._health_check: asyncio.Task[str | None] | None = None

    async def models(self, request: Request) -> Response:
        tenant = self._tenant_of(request)
        cards = []
        for backend in self._fleet.backends:
            if any(self._limits.may_use(tenant, name) for name in (*backend.names, *backend.replicas.adapters)):
                cards += await _cards(backend, request)
        allowed = [card for card in cards if self._limits.may_use(tenant, card["id"])]
        return OwnResponse({"object": "list", "data": allowed})

    async def model(self, request: Request, model: str) -> Response:
        tenant = self._tenant_of(request)
        backend = self._fleet.backend_for(model)
        if backend.serves(model) and self._limits.may_use(tenant, model):
            for card in await _cards(backend, request):
                if card["id"] == model:
                    return OwnResponse(card)
        message = f"The model `{model[:_MAX_QUOTED_NAME]}` does not exist. GET {MODELS_PATH} lists those that do."
        raise Refusal(HTTPStatus.NOT_FOUND, message)

    async def health(self) -> Response:
        """It needs no key. Concurrent calls share one check, so that a flood of them does not reach the replicas."""
        if self._health_check is None or self._health_check.done():
            self._health_check = asyncio.create_task(self._first_unhealthy_model())
        if name := await asyncio.shield(self._health_check):
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"No replica of {name} is running.")
        return Response()

    async def _first_unhealthy_model(self) -> str | None:
        backends = self._fleet.backends
        healthy = await asyncio.gather(*(_is_healthy(backend) for backend in backends))
        for backend, is_healthy in zip(backends, healthy, strict=True):
            if not is_healthy:
                return backend.name
        return None


async def _cards(backend: Backend, request: Request) -> list[JsonObject]:
    """One for each of the model's names and adapters."""
    scaled_to_zero = not backend.least_replicas and not backend.replicas.running
    if scaled_to_zero:  # asking for its list would start a replica
        return [{"id": name, "object": "model", "created": 0, "owned_by": "vllm"} for name in backend.names]
    answer = await backend.fetch(new_call(request)._replace(path=MODELS_PATH), Prompt(0))
    cards: list[JsonObject] = json.loads(answer.body)["data"]
    return cards


async def _is_healthy(backend: Backend) -> bool:
    """Whether one of the model's replicas answers, or the model may scale to zero."""
    ranks = backend.router.heard_from(backend.replicas.ranks)
    for replica in dict.fromkeys(split_rank_name(rank.replica)[0] for rank in ranks):
        try:
            await backend.replicas.replica(replica, QUERY_TIMEOUT_S).ping()
        except Exception:
            continue
        return True
    return not backend.least_replicas
