"""The /cache routes, as docs/api.md describes them."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from importlib.resources import files
from typing import TypeVar

from fastapi import FastAPI, Request
from pydantic import ValidationError
from starlette.responses import HTMLResponse, JSONResponse, Response

from kvgrid.config.section import Section, problems_of
from kvgrid.config.settings import Settings
from kvgrid.gateway.access import Access
from kvgrid.gateway.admin import answers, bodies
from kvgrid.gateway.admin.cache_control import CacheControl
from kvgrid.gateway.admin.client_request import ClientRequest, client_request
from kvgrid.gateway.admin.fleet import Fleet
from kvgrid.gateway.admin.prefix_control import PrefixControl
from kvgrid.gateway.admin.status import gather_status
from kvgrid.gateway.admin.usage import usage_answer
from kvgrid.gateway.body import parse_object
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.json_shape import check_shape
from kvgrid.gateway.request_record import RequestRecord
from kvgrid.gateway.uploads import Uploads
from kvgrid.gateway.usage.book import UsageBook
from kvgrid.responses.store import ResponseStore

_PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"
_MAX_KEY_CHARACTERS = 1024
"""Of all a body's keys together. Each unknown key gets a message of its own, with a suggestion."""

BodyType = TypeVar("BodyType", bound=Section)


class CacheRoutes:
    """Checks the admin's rights, parses each body, and hands the work to `CacheControl` or `PrefixControl`."""

    def __init__(
        self,
        fleet: Fleet,
        access: Access,
        settings: Settings,
        forget_tokens: Callable[[str], None],
        usage: UsageBook,
        responses: ResponseStore,
    ) -> None:
        """`forget_tokens` removes a tenant from this gateway's token cache."""
        self._fleet = fleet
        self._access = access
        self._forget_tokens = forget_tokens
        self._usage = usage
        self._responses = responses
        self._uploads = Uploads()
        self._page = files(__package__).joinpath("page.html").read_text()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._cache = CacheControl(self._fleet, settings.cache.shared)
        self._prefixes = PrefixControl(self._fleet, self._cache, settings.limits)

    def add_to(self, app: FastAPI) -> None:
        """Every route under /cache. A new one gets a line here, a type in answers.py and perhaps one in bodies.py."""
        app.add_api_route("/cache/", self.page, methods=["GET"])
        app.add_api_route("/cache", self.page, methods=["GET"])
        app.add_api_route("/cache/usage", self.usage, methods=["GET"])
        self._add_admin_route(app, "GET", "/cache/status", self.status)
        self._add_admin_route(app, "POST", "/cache/flush", self.flush)
        self._add_admin_route(app, "POST", "/cache/clear", self.clear)
        self._add_admin_route(app, "POST", "/cache/drain", self.drain)
        self._add_admin_route(app, "POST", "/cache/explain", self.explain)
        self._add_admin_route(app, "POST", "/cache/warm", self.warm)
        self._add_admin_route(app, "POST", "/cache/pin", self.pin)
        self._add_admin_route(app, "POST", "/cache/unpin", self.unpin)
        self._add_admin_route(app, "POST", "/cache/evict", self.evict)

    async def page(self) -> Response:
        """The live page needs no key. It holds no data, and asks for the key itself."""
        return HTMLResponse(self._page, headers={"content-security-policy": _PAGE_POLICY})

    async def status(self, request: Request) -> answers.StatusAnswer:
        return await gather_status(self._fleet, self._settings, self._usage)

    async def usage(self, request: Request) -> Response:
        """The admin reads every tenant's usage, and a tenant its own."""
        reader = self._usage_reader(request)
        RequestRecord.of(request).tenant = reader
        total = await self._usage.total()
        tenants = total.tenants.keys() | self._settings.caches.keys() if reader is None else [reader]
        return JSONResponse(usage_answer(total, tenants))

    async def flush(self, request: Request) -> answers.FlushAnswer:
        for backend in self._fleet.backends:
            if backend.recorder:
                await backend.recorder.save()
        return await self._cache.flush()

    async def clear(self, request: Request) -> answers.ClearAnswer:
        body = await self._read(request, bodies.ClearBody)
        distinct_tiers = list(dict.fromkeys(body.tiers))
        return await self._cache.clear(distinct_tiers)

    async def drain(self, request: Request) -> answers.DrainAnswer:
        body = await self._read(request, bodies.DrainBody)
        return await self._cache.drain(body.node, body.undo)

    async def explain(self, request: Request) -> answers.ExplainAnswer:
        body = await self._read(request, bodies.PromptBody)
        return await self._prefixes.explain(self._client_request(body))

    async def warm(self, request: Request) -> answers.WarmAnswer:
        body = await self._read(request, bodies.PromptBody)
        return await self._prefixes.warm(self._client_request(body))

    async def pin(self, request: Request) -> answers.PinAnswer:
        body = await self._read(request, bodies.PinBody)
        return await self._prefixes.pin(self._client_request(body), body.ttl)

    async def unpin(self, request: Request) -> answers.UnpinAnswer:
        body = await self._read(request, bodies.UnpinBody)
        if body.pin:
            return await self._prefixes.unpin(body.pin)
        prompt = self._client_request(body)
        return await self._prefixes.unpin(await self._prefixes.pin_name(prompt), prompt.tenant)

    async def evict(self, request: Request) -> answers.EvictAnswer:
        body = await self._read(request, bodies.EvictBody)
        if body.request is not None:
            return await self._prefixes.evict(self._client_request(body))
        if body.tenant is None:
            return await self._cache.evict_model(body.model or "")
        is_former_tenant = body.force and body.tenant not in self._settings.caches
        tenant = body.tenant if is_former_tenant else self._access.cache_owner(body.tenant)
        self._forget_tokens(tenant)
        answer = await self._cache.purge_tenant(tenant)
        await self._responses.purge(body.tenant)  # they are its own, also if it shares a cache
        return answer

    def _usage_reader(self, request: Request) -> str | None:
        """The tenant that asks, or None for the admin. With `x-kvgrid-tenant`, the admin asks as that tenant."""
        try:
            self._access.require_admin(request.headers)
            if "x-kvgrid-tenant" not in request.headers:
                return None
        except Refusal:
            if not self._settings.tenants:  # the default tenant's usage is then the whole server's
                raise
        tenant = self._access.tenant(request.headers)
        self._access.cache_owner(tenant)  # refuses a name that is not in the config
        return tenant

    def _add_admin_route(
        self, app: FastAPI, method: str, path: str, handler: Callable[[Request], Awaitable[object]]
    ) -> None:
        """The route refuses all but the admin, and answers with the JSON that `handler` returns."""

        async def route(request: Request) -> Response:
            self._access.require_admin(request.headers)
            return JSONResponse(await handler(request))

        app.add_api_route(path, route, methods=[method])

    async def _read(self, request: Request, body_type: type[BodyType]) -> BodyType:
        content = await self._uploads.read(request, "admin", self._settings.limits)
        await check_shape(content, self._settings.limits)
        fields = parse_object(content)
        if sum(map(len, fields or ())) > _MAX_KEY_CHARACTERS:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"The body may have only {', '.join(body_type.model_fields)}.")
        try:
            if fields is None:
                return body_type.model_validate_json(content)  # it says what is wrong
            return body_type.model_validate(fields)
        except ValidationError as error:
            raise Refusal(HTTPStatus.BAD_REQUEST, problems_of(error)) from None

    def _client_request(self, body: bodies.PromptBody) -> ClientRequest:
        return client_request(body, self._access, self._settings)
