"""The model routes, as docs/api.md describes them. No other route of vLLM's is exposed."""

import asyncio
import json
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import cast, get_args

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from kvgrid.config.settings import Limits, Restore
from kvgrid.gateway.access import Access
from kvgrid.gateway.admin.fleet import QUICK_S, Fleet
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.body import inspect_body, read_body
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.metrics import GatewayMetrics
from kvgrid.gateway.relay_response import RelayResponse
from kvgrid.gateway.waiting_room import Permit, WaitingRoom
from kvgrid.messages import Call, Head
from kvgrid_cache.types.keys import DEFAULT_TENANT
from kvgrid_router.cost import Prompt

_MODEL_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/tokenize", "/detokenize")
_WITHHELD_HEADERS = {b"authorization", b"x-api-key", b"content-length", b"transfer-encoding", b"connection"}


def _new_call(request: Request, body: bytes = b"", tenant: str = DEFAULT_TENANT) -> Call:
    headers = [(name, value) for name, value in request.headers.raw if name not in _WITHHELD_HEADERS]
    path = request.scope["route"].path  # without the application's route prefix
    return Call(request.method, path, headers, body, tenant)


def _choice(request: Request, header: str, choices: tuple[str, ...]) -> str | None:
    if (value := request.headers.get(header)) is not None and value.lower() not in choices:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"{header} must be {' or '.join(choices)}.")
    return value and value.lower()


class Routes:
    def __init__(self, fleet: Fleet, access: Access, limits: Limits, metrics: GatewayMetrics) -> None:
        self._fleet, self._access, self._limits, self._metrics = fleet, access, limits, metrics
        self.waiting = WaitingRoom(limits.queued_requests)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers={Refusal: self._refuse, ConnectionError: self._refuse})
        for path in _MODEL_ROUTES:
            app.add_api_route(path, self.generate, methods=["POST"])
        for path in (*_MODEL_ROUTES, "/v1/models"):
            app.add_api_route(path, self.preflight, methods=["OPTIONS"])
        app.add_api_route("/v1/models", self.models)
        app.add_api_route("/health", self.health)
        return app

    async def generate(self, request: Request) -> Response:
        tenant = self._access.tenant(request.headers)
        owner, permit = self._access.cache_owner(tenant), self.waiting.enter(tenant)
        try:
            return RelayResponse(await self._send(request, owner, permit), self._limits.stream, self._metrics.answered)
        except BaseException:
            permit.release()
            raise

    async def preflight(self, request: Request) -> Response:
        """Browsers send no key with these. vLLM answers by its own CORS settings."""
        head, body = await self._fleet.backends[0].fetch(_new_call(request), Prompt(0))
        return Response(body, head.status, _headers(head))

    async def models(self, request: Request) -> Response:
        self._access.tenant(request.headers)
        listed, headers = [], {}
        for backend in self._fleet.backends:
            if not backend.least_replicas and not backend.roster.candidates:
                listed += [{"id": name, "object": "model", "created": 0, "owned_by": "vllm"} for name in backend.names]
                continue
            head, body = await backend.fetch(_new_call(request), Prompt(0))
            listed, headers = listed + json.loads(body)["data"], _headers(head)
        return JSONResponse({"object": "list", "data": listed}, headers=headers)

    async def health(self) -> Response:
        async def answers(backend: Backend) -> bool:
            for replica, _ in backend.router.heard_from(backend.roster.candidates):
                try:
                    await backend.call(replica, "ping", timeout_s=QUICK_S)
                except Exception:
                    continue
                return True
            return not backend.least_replicas

        backends = self._fleet.backends
        for backend, able in zip(backends, await asyncio.gather(*map(answers, backends)), strict=True):
            if not able:
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"No replica of {backend.names[0]} is running.")
        return Response()

    async def _send(self, request: Request, cache_owner: str, permit: Permit) -> AsyncGenerator[Head | bytes, None]:
        only = request.headers.get("x-kvgrid-replica")
        if only is not None or "x-kvgrid-restore" in request.headers:
            self._access.require_admin(request.headers)
        restore = cast(Restore | None, _choice(request, "x-kvgrid-restore", get_args(Restore)))
        stores = _choice(request, "x-kvgrid-store", ("true", "false")) != "false"
        body = inspect_body(await read_body(request, self._limits.body), self._limits.json_depth)
        backend = self._fleet.backend_for(body.model)
        if only is not None and all(only != replica for replica, _ in backend.roster.candidates):
            raise Refusal(HTTPStatus.NOT_FOUND, f"{backend.names[0]} has no replica {only!r}. See /cache/status.")
        call = _new_call(request, body.content, cache_owner)._replace(
            beam_search=body.beam_search, restore=restore, stores=stores
        )
        call, prompt = await backend.render(call, body, request.headers.get("x-session-id"))
        parts = backend.relay(call, prompt, only, permit)
        return backend.recorder.watch(prompt, parts) if backend.recorder and call.tokenised and stores else parts

    async def _refuse(self, request: Request, error: Exception) -> Response:
        refusal = error if isinstance(error, Refusal) else Refusal(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        if request.scope["route"].path in _MODEL_ROUTES:
            self._metrics.answered(refusal.status)
        return refusal.response()


def _headers(head: Head) -> dict[str, str]:
    return {name.decode(): value.decode("latin-1") for name, value in head.headers if name != b"content-length"}
