"""The /cache routes, as docs/api.md describes them."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from importlib.resources import files
from typing import Annotated, Any, Literal, Self, TypeVar

from fastapi import FastAPI, Request
from pydantic import BeforeValidator, Field, ValidationError, model_validator
from starlette.responses import HTMLResponse, JSONResponse, Response

from kvgrid.config.settings import Section, Settings, problems_of
from kvgrid.gateway.access import Access
from kvgrid.gateway.admin.cache_control import CacheControl
from kvgrid.gateway.admin.fleet import Fleet
from kvgrid.gateway.admin.prefix_control import PrefixControl, Subject
from kvgrid.gateway.admin.status import gather_status
from kvgrid.gateway.body import read_body
from kvgrid.gateway.errors import Refusal
from kvgrid.units import parse_seconds
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import DEFAULT_TENANT

_PATHS = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/responses"}
_LONGEST_PIN_S = 366 * 86_400
_PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"

S = TypeVar("S", bound=Section)


class _Clear(Section):
    tiers: list[Literal["hbm", "dram", "disk"]] = Field(min_length=1)


class _Drain(Section):
    node: str = Field(min_length=1)
    undo: bool = False


class _OfPrompt(Section):
    request: dict[str, Any] | None = None
    path: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"] | None = None
    tenant: str | None = Field(None, min_length=1)


class _Pin(_OfPrompt):
    ttl: Annotated[float, BeforeValidator(parse_seconds), Field(gt=0, le=_LONGEST_PIN_S)]


class _Unpin(_OfPrompt):
    pin: str | None = None


class _Evict(_OfPrompt):
    model: str | None = None
    force: bool = False

    @model_validator(mode="after")
    def _check_one_target(self) -> Self:
        if (self.model is not None) == (self.request is not None or self.tenant is not None):
            raise ValueError("give a `request` (and its `tenant`), a `tenant` alone, or a `model` alone")
        return self


class CacheRoutes:
    def __init__(self, fleet: Fleet, access: Access, settings: Settings, forget_tokens: Callable[[str], None]) -> None:
        self._fleet, self._access, self._settings, self._forget_tokens = fleet, access, settings, forget_tokens
        self._cache = CacheControl(fleet)
        self._prefixes = PrefixControl(fleet, self._cache, settings.limits.json_depth)
        self._page = files(__package__).joinpath("page.html").read_text()

    def add_to(self, app: FastAPI) -> None:
        for path in ("/cache/", "/cache"):
            app.add_api_route(path, self.page)
        app.add_api_route("/cache/status", self._for_admin(self.status))
        for action in (self.flush, self.clear, self.drain, self.explain, self.warm, self.pin, self.unpin, self.evict):
            app.add_api_route(f"/cache/{action.__name__}", self._for_admin(action), methods=["POST"])

    async def page(self) -> Response:
        """It holds no data, and asks for the key itself."""
        return HTMLResponse(self._page, headers={"content-security-policy": _PAGE_POLICY})

    async def status(self, request: Request) -> dict[str, Any]:
        return await gather_status(self._fleet, self._settings)

    async def flush(self, request: Request) -> dict[str, Any]:
        for recorder in filter(None, (backend.recorder for backend in self._fleet.backends)):
            await recorder.save()
        return await self._cache.flush()

    async def clear(self, request: Request) -> dict[str, Any]:
        tiers = (await self._read(request, _Clear)).tiers
        return await self._cache.clear([Tier(tier) for tier in dict.fromkeys(tiers)])

    async def drain(self, request: Request) -> dict[str, Any]:
        order = await self._read(request, _Drain)
        return await self._cache.drain(order.node, order.undo)

    async def explain(self, request: Request) -> dict[str, Any]:
        return await self._prefixes.explain(self._subject(await self._read(request, _OfPrompt)))

    async def warm(self, request: Request) -> dict[str, Any]:
        return await self._prefixes.warm(self._subject(await self._read(request, _OfPrompt)))

    async def pin(self, request: Request) -> dict[str, Any]:
        order = await self._read(request, _Pin)
        return await self._prefixes.pin(self._subject(order), order.ttl)

    async def unpin(self, request: Request) -> dict[str, Any]:
        order = await self._read(request, _Unpin)
        return await self._prefixes.unpin(order.pin or self._subject(order))

    async def evict(self, request: Request) -> dict[str, Any]:
        order = await self._read(request, _Evict)
        if order.request is not None:
            return await self._prefixes.evict(self._subject(order))
        if order.tenant is None:
            return await self._cache.evict_model(order.model or "")
        gone = order.force and order.tenant not in self._settings.caches
        tenant = order.tenant if gone else self._access.cache_owner(order.tenant)
        self._forget_tokens(tenant)
        return await self._cache.purge_tenant(tenant)

    def _for_admin(
        self, action: Callable[[Request], Awaitable[dict[str, Any]]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def route(request: Request) -> Response:
            self._access.require_admin(request.headers)
            return JSONResponse(await action(request))

        return route

    async def _read(self, request: Request, schema: type[S]) -> S:
        try:
            return schema.model_validate_json(await read_body(request, self._settings.limits.body))
        except ValidationError as error:
            raise Refusal(HTTPStatus.BAD_REQUEST, problems_of(error)) from None

    def _subject(self, order: _OfPrompt) -> Subject:
        paths = [path for member, path in _PATHS.items() if member in (order.request or ())]
        if order.request is None or not paths:
            raise Refusal(HTTPStatus.BAD_REQUEST, "request: must be a body with `messages`, `prompt` or `input`")
        path = order.path or ("/v1/messages" if order.request.keys() >= {"system", "messages"} else paths[0])
        return Subject(path, order.request, self._access.cache_owner(order.tenant or DEFAULT_TENANT))
