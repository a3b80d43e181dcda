"""The HTTP routes, as docs/api.md describes them. No other route of vLLM's is exposed."""

import asyncio
import json
import secrets
from collections.abc import Sequence
from http import HTTPStatus
from typing import Literal, TypeVar, cast, get_args

from fastapi import FastAPI, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import JSONResponse, Response

from kvgrid.config import Restore
from kvgrid.gateway.access import Access
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.cache_control import CacheControl
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.relay import RelayResponse
from kvgrid.messages import Call
from kvgrid_cache.chunk import Tier
from kvgrid_cache.keys import DEFAULT_TENANT
from kvgrid_router.cost import Prompt

_MODEL_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/tokenize", "/detokenize")
_WITHHELD_HEADERS = {b"authorization", b"x-api-key", b"content-length", b"transfer-encoding", b"connection"}
_HEALTH_TIMEOUT_S = 5.0
M = TypeVar("M", bound=BaseModel)


class _Clear(BaseModel):
    model_config = ConfigDict(extra="forbid")
    tiers: list[Literal["hbm", "dram", "disk"]] = Field(min_length=1)


class _Drain(BaseModel):
    model_config = ConfigDict(extra="forbid")
    node: str = Field(min_length=1)
    undo: bool = False


async def _read(request: Request, schema: type[M]) -> M:
    try:
        return schema.model_validate_json(await request.body())
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "The body"
        raise Refusal(HTTPStatus.BAD_REQUEST, f"{where}: {problem['msg']}") from None


def _new_call(request: Request, body: bytes = b"", bypass: str | None = None) -> Call:
    headers = [(name, value) for name, value in request.headers.raw if name not in _WITHHELD_HEADERS]
    path = request.scope["route"].path  # without the application's route prefix
    return Call(secrets.token_hex(12), request.method, path, headers, body, DEFAULT_TENANT, bypass=bypass)


class Routes:
    def __init__(self, backends: Sequence[Backend], cache: CacheControl, access: Access) -> None:
        self._backends, self._cache, self._access = backends, cache, access

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers={Refusal: self._refuse, ConnectionError: self._refuse})
        for path in _MODEL_ROUTES:
            app.add_api_route(path, self.generate, methods=["POST"])
        for path in (*_MODEL_ROUTES, "/v1/models"):
            app.add_api_route(path, self.preflight, methods=["OPTIONS"])
        app.add_api_route("/v1/models", self.models)
        app.add_api_route("/health", self.health)
        app.add_api_route("/cache/status", self.status)
        app.add_api_route("/cache/flush", self.flush, methods=["POST"])
        app.add_api_route("/cache/clear", self.clear, methods=["POST"])
        app.add_api_route("/cache/drain", self.drain, methods=["POST"])
        return app

    async def generate(self, request: Request) -> Response:
        self._access.require_user(request.headers)
        pinned, restore = request.headers.get("x-kvgrid-replica"), request.headers.get("x-kvgrid-restore")
        if pinned is not None or restore is not None:
            self._access.require_admin(request.headers)
        if restore not in (None, *get_args(Restore)):
            raise Refusal(HTTPStatus.BAD_REQUEST, "x-kvgrid-restore must be auto or always.")
        body = inspect_body(await request.body())
        # An unknown model goes to the first, whose vLLM words the error.
        backend = next((backend for backend in self._backends if backend.serves(body.model)), self._backends[0])
        if pinned is not None and all(pinned != replica for replica, _ in backend.roster.candidates):
            raise Refusal(HTTPStatus.NOT_FOUND, f"{backend.names[0]} has no replica {pinned!r}. See /cache/status.")
        call = _new_call(request, body.content, body.bypass)._replace(restore=cast(Restore | None, restore))
        call, prompt = await backend.render(call, body, request.headers.get("x-session-id") or None)
        parts = backend.relay(call, prompt, pinned)
        return RelayResponse(backend.recorder.watch(prompt, parts) if backend.recorder and call.rendered else parts)

    async def preflight(self, request: Request) -> Response:
        """Browsers send no key with these. vLLM answers by its own CORS settings."""
        return RelayResponse(self._backends[0].relay(_new_call(request), Prompt(0)))

    async def models(self, request: Request) -> Response:
        self._access.require_user(request.headers)
        listed, headers = [], {}
        for backend in self._backends:
            if backend.scales_to_zero and not backend.roster.candidates:
                listed += [{"id": name, "object": "model", "created": 0, "owned_by": "vllm"} for name in backend.names]
                continue
            head, *pieces = [part async for part in backend.relay(_new_call(request), Prompt(0))]
            listed += json.loads(b"".join(piece for piece in pieces if isinstance(piece, bytes)))["data"]
            if not isinstance(head, bytes):
                headers = {name.decode(): value.decode() for name, value in head.headers if name != b"content-length"}
        return JSONResponse({"object": "list", "data": listed}, headers=headers)

    async def health(self) -> Response:
        async def answers(backend: Backend) -> bool:
            for replica, _ in backend.roster.candidates:
                try:
                    await backend.call(replica, "ping", timeout_s=_HEALTH_TIMEOUT_S)
                except Exception:
                    continue
                return True
            return backend.scales_to_zero

        for backend, able in zip(self._backends, await asyncio.gather(*map(answers, self._backends)), strict=True):
            if not able:
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"No replica of {backend.names[0]} is running.")
        return Response()

    async def status(self, request: Request) -> Response:
        self._access.require_admin(request.headers)
        return JSONResponse(await self._cache.status())

    async def flush(self, request: Request) -> Response:
        self._access.require_admin(request.headers)
        for recorder in filter(None, (backend.recorder for backend in self._backends)):
            await recorder.save()
        return JSONResponse(await self._cache.flush())

    async def clear(self, request: Request) -> Response:
        self._access.require_admin(request.headers)
        tiers = (await _read(request, _Clear)).tiers
        return JSONResponse(await self._cache.clear([Tier(tier) for tier in dict.fromkeys(tiers)]))

    async def drain(self, request: Request) -> Response:
        self._access.require_admin(request.headers)
        order = await _read(request, _Drain)
        return JSONResponse(await self._cache.drain(order.node, order.undo))

    @staticmethod
    async def _refuse(request: Request, error: Exception) -> Response:
        refusal = error if isinstance(error, Refusal) else Refusal(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        return refusal.response()
