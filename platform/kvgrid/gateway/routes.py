"""The routes that any client may call, as docs/api.md describes them. No other route of vLLM's is exposed."""

import asyncio
import json
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import TypeVar, get_args

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from kvgrid.config.settings import Limits, Restore
from kvgrid.gateway.access import Access
from kvgrid.gateway.admin.fleet import QUERY_TIMEOUT_S, Fleet
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.body import inspect_body, read_body
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.metrics import GatewayMetrics
from kvgrid.gateway.relay_response import RelayResponse
from kvgrid.gateway.waiting_room import Permit, WaitingRoom
from kvgrid.messages import Call, Head, split_rank_name
from kvgrid_cache.types.json import JsonObject
from kvgrid_cache.types.keys import DEFAULT_TENANT
from kvgrid_router.cost import Prompt

_RELAYED_PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/tokenize",
    "/detokenize",
)
"""The POST routes that a replica's vLLM answers."""
_WITHHELD_HEADERS = {b"authorization", b"x-api-key", b"content-length", b"transfer-encoding", b"connection"}
_RESTORE_MODES: tuple[Restore, ...] = get_args(Restore)

Choice = TypeVar("Choice", bound=str)


class ModelRoutes:
    """Checks each client's key and limits, and hands its request to the model's `Backend`."""

    def __init__(self, fleet: Fleet, access: Access, limits: Limits, metrics: GatewayMetrics) -> None:
        self._fleet = fleet
        self._access = access
        self._limits = limits
        self._metrics = metrics
        self.waiting = WaitingRoom(limits.queued_requests)

    def add_to(self, app: FastAPI) -> None:
        """Every route that any client may call. Each handler must check the key itself."""
        for path in _RELAYED_PATHS:
            app.add_api_route(path, self.generate, methods=["POST"])
        for path in (*_RELAYED_PATHS, "/v1/models"):
            app.add_api_route(path, self.preflight, methods=["OPTIONS"])
        app.add_api_route("/v1/models", self.models, methods=["GET"])
        app.add_api_route("/health", self.health, methods=["GET"])

    async def generate(self, request: Request) -> Response:
        tenant = self._access.tenant(request.headers)
        cache_owner = self._access.cache_owner(tenant)
        permit = self.waiting.enter(tenant)
        try:
            parts = await self._prepare(request, cache_owner, permit)
            return RelayResponse(parts, self._limits.stream, self._metrics.answered)
        except BaseException:
            permit.release()
            raise

    async def preflight(self, request: Request) -> Response:
        """Browsers send no key with a CORS preflight. vLLM answers it by its own settings."""
        answer = await self._fleet.backends[0].fetch(_new_call(request), Prompt(0))
        return Response(answer.body, answer.head.status, _response_headers(answer.head))

    async def models(self, request: Request) -> Response:
        self._access.tenant(request.headers)
        models: list[JsonObject] = []
        headers: dict[str, str] = {}
        for backend in self._fleet.backends:
            scaled_to_zero = not backend.least_replicas and not backend.replicas.running
            if scaled_to_zero:  # asking for its list would start a replica
                models += [{"id": name, "object": "model", "created": 0, "owned_by": "vllm"} for name in backend.names]
                continue
            answer = await backend.fetch(_new_call(request), Prompt(0))
            models += json.loads(answer.body)["data"]
            headers = _response_headers(answer.head)
        return JSONResponse({"object": "list", "data": models}, headers=headers)

    async def health(self) -> Response:
        backends = self._fleet.backends
        healthy = await asyncio.gather(*(_is_healthy(backend) for backend in backends))
        for backend, is_healthy in zip(backends, healthy, strict=True):
            if not is_healthy:
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"No replica of {backend.name} is running.")
        return Response()

    async def refuse(self, request: Request, error: Exception) -> Response:
        """FastAPI's handler for a `Refusal` or a ConnectionError from any route, the /cache routes included."""
        refusal = error if isinstance(error, Refusal) else Refusal(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        if request.scope["route"].path in _RELAYED_PATHS:
            self._metrics.answered(refusal.status)
        return refusal.response()

    async def _prepare(self, request: Request, cache_owner: str, permit: Permit) -> AsyncGenerator[Head | bytes, None]:
        """Reads and renders the request. It goes to a replica when the caller starts on the returned generator."""
        only = request.headers.get("x-kvgrid-replica")
        if only is not None or "x-kvgrid-restore" in request.headers:
            self._access.require_admin(request.headers)
        restore = _header_choice(request, "x-kvgrid-restore", _RESTORE_MODES)
        stores = _header_choice(request, "x-kvgrid-store", ("true", "false")) != "false"

        content = await read_body(request, self._limits.body)
        body = inspect_body(content, self._limits.json_depth)
        backend = self._fleet.backend_for(body.model)
        if only is not None and not backend.replicas.has(only):
            raise Refusal(HTTPStatus.NOT_FOUND, f"{backend.name} has no replica {only!r}. See /cache/status.")

        call = _new_call(request, body.content, cache_owner)
        call = call._replace(beam_search=body.beam_search, restore=restore, stores=stores)
        call, prompt = await backend.renderer.render(call, body, request.headers.get("x-session-id"))
        parts = backend.relay(call, prompt, only, permit)
        if backend.recorder and call.tokenised and stores:
            return backend.recorder.watch(prompt, parts)
        return parts


def _new_call(request: Request, body: bytes = b"", tenant: str = DEFAULT_TENANT) -> Call:
    headers = [(name, value) for name, value in request.headers.raw if name not in _WITHHELD_HEADERS]
    path = request.scope["route"].path  # without the application's route prefix
    return Call(request.method, path, headers, body, tenant)


def _header_choice(request: Request, header: str, choices: tuple[Choice, ...]) -> Choice | None:
    """Which of `choices` a header names, in upper or lower case. None if the request lacks the header."""
    value = request.headers.get(header)
    if value is None:
        return None
    for choice in choices:
        if value.lower() == choice:
            return choice
    raise Refusal(HTTPStatus.BAD_REQUEST, f"{header} must be {' or '.join(choices)}.")


def _response_headers(head: Head) -> dict[str, str]:
    return {name.decode(): value.decode("latin-1") for name, value in head.headers if name != b"content-length"}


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
