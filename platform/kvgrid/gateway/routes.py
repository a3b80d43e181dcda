"""The routes that any client may call, as docs/api.md describes them. No other route of vLLM's is exposed."""

from http import HTTPStatus
from typing import NamedTuple, get_args

from fastapi import FastAPI, Request
from starlette.responses import Response

from kvgrid.cluster.loop_budget import LoopBudget
from kvgrid.config.settings import Restore, Settings
from kvgrid.engine.fair.turns import Turns
from kvgrid.gateway.access import Access
from kvgrid.gateway.admin.fleet import Fleet
from kvgrid.gateway.backend import Backend
from kvgrid.gateway.body import Body, inspect_body
from kvgrid.gateway.calls import header_choice, new_call
from kvgrid.gateway.cors import OwnResponse, set_cors_options
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.json_shape import check_shape
from kvgrid.gateway.metrics import GatewayMetrics
from kvgrid.gateway.model_list import MODELS_PATH, ModelList
from kvgrid.gateway.prompt_limits import check_length
from kvgrid.gateway.relay_response import RelayResponse
from kvgrid.gateway.request_record import RequestRecord
from kvgrid.gateway.response_draft import ResponseDraft
from kvgrid.gateway.response_routes import ResponseRoutes
from kvgrid.gateway.tenant_limits import TenantLimits
from kvgrid.gateway.token_counting import COUNT_TOKENS_PATH, INPUT_TOKENS_PATH, count_in_gateway
from kvgrid.gateway.tool_keys import with_sorted_tools
from kvgrid.gateway.unknown_routes import explain_unknown_routes
from kvgrid.gateway.uploads import Uploads
from kvgrid.gateway.waiting_room import Permit, WaitingRoom
from kvgrid.messages import Call
from kvgrid.responses.store import ResponseStore
from kvgrid_router.cost import Prompt

_RESPONSES_PATH = "/v1/responses"
_EMBEDDINGS_PATH = "/v1/embeddings"
_BEAM_SEARCH_PATHS = ("/v1/chat/completions", "/v1/completions")
_ENGINE_PATHS = (*_BEAM_SEARCH_PATHS, _RESPONSES_PATH, "/v1/messages", _EMBEDDINGS_PATH)
"""The POST routes that use an engine, and so are billed."""
_COUNTING_PATHS = (COUNT_TOKENS_PATH, INPUT_TOKENS_PATH)
_RELAYED_PATHS = (*_ENGINE_PATHS, *_COUNTING_PATHS, "/tokenize", "/detokenize")
"""The POST routes that a replica's vLLM answers."""
_IDS_FIELD_BY_PATH = {_EMBEDDINGS_PATH: "input", "/detokenize": "tokens"}
"""The field that may be a list of token ids. On other routes it is `prompt`."""
_TOKEN_ID_BYTES = 4
_MAX_LOOP_WAIT_S = 20.0
"""A request that an overloaded gateway has not begun by then is refused."""
_RESTORE_MODES: tuple[Restore, ...] = get_args(Restore)


class _Accepted(NamedTuple):
    """A request that has been read, and whose tenant may use its model."""

    request: Request
    tenant: str
    permit: Permit
    backend: Backend
    call: Call
    """It has no body yet."""
    only: str | None
    """The replica that must answer."""
    draft: ResponseDraft | None
    """Only for the Responses API."""


class ModelRoutes:
    """Checks each client's key and limits, and hands its request to the model's `Backend`."""

    def __init__(
        self, fleet: Fleet, access: Access, settings: Settings, metrics: GatewayMetrics, responses: ResponseStore
    ) -> None:
        self._fleet = fleet
        self._access = access
        self._limits = settings.limits
        self._sorts_tools = settings.sort_tool_keys
        self._metrics = metrics
        self._responses = responses
        self._turns = Turns()
        self._loop_budget = LoopBudget()
        self._uploads = Uploads()
        self.tenant_limits = TenantLimits(settings)
        self.waiting = WaitingRoom(settings.limits)

    def configure(self, settings: Settings) -> None:
        """Takes changed settings while requests run. All counters stay."""
        self._limits = settings.limits
        self._sorts_tools = settings.sort_tool_keys
        self._responses.configure(settings.responses)
        self.tenant_limits.configure(settings)
        self.waiting.configure(settings)

    def add_to(self, app: FastAPI) -> None:
        """Every route that any client may call. Each handler must check the key itself."""
        models = ModelList(self._fleet, self.tenant_limits, self._tenant)
        stored = ResponseRoutes(self._responses, self._tenant)
        for path in _RELAYED_PATHS:
            app.add_api_route(path, self.relay, methods=["POST"])
        app.add_api_route("/v1/responses/{response_id}", stored.retrieve, methods=["GET"])
        app.add_api_route("/v1/responses/{response_id}", stored.delete, methods=["DELETE"])
        app.add_api_route("/v1/responses/{response_id}/input_items", stored.input_items, methods=["GET"])
        app.add_api_route(MODELS_PATH, models.models, methods=["GET"])
        app.add_api_route("/v1/models/{model:path}", models.model, methods=["GET"])
        app.add_api_route("/health", models.health, methods=["GET"])
        explain_unknown_routes(app)
        set_cors_options(app, lambda: self._fleet.backends[0].renderer.cors_options)

    async def relay(self, request: Request) -> Response:
        tenant = self._tenant(request)
        if request.scope["route"].path in _ENGINE_PATHS:
            self.tenant_limits.check_rate(tenant)
        self.waiting.require_room(tenant)
        call = self._new_call(request, tenant)
        content = await self._uploads.read(request, tenant, self._limits)
        permit = self.waiting.enter(tenant, RequestRecord.of(request).arrived_at, len(content))
        try:
            return await self._parse_and_answer(request, tenant, permit, call, content)
        except BaseException:
            permit.release()
            raise

    async def refuse(self, request: Request, error: Exception) -> Response:
        """FastAPI's handler for a `Refusal` or a ConnectionError from any route, the /cache routes included."""
        refusal = error if isinstance(error, Refusal) else Refusal(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        if request.scope["route"].path in _RELAYED_PATHS:
            self._metrics.answered(refusal.status)
        return refusal.response()

    def _tenant(self, request: Request) -> str:
        """Checks the request's key, and notes its tenant for the log."""
        tenant = self._access.tenant(request.headers)
        self._access.cache_owner(tenant)  # the admin may have named a tenant that does not exist
        RequestRecord.of(request).tenant = tenant
        return tenant

    def _new_call(self, request: Request, tenant: str) -> Call:
        if "x-kvgrid-replica" in request.headers or "x-kvgrid-restore" in request.headers:
            self._access.require_admin(request.headers)
        restore = header_choice(request, "x-kvgrid-restore", _RESTORE_MODES)
        stores = header_choice(request, "x-kvgrid-store", ("true", "false")) != "false"
        return new_call(request, self._access.cache_owner(tenant))._replace(restore=restore, stores=stores)

    async def _parse_and_answer(
        self, request: Request, tenant: str, permit: Permit, call: Call, content: bytes
    ) -> Response:
        only = request.headers.get("x-kvgrid-replica")
        async with self._turns.rendering(tenant, len(content)):
            await check_shape(content, self._limits)
            await self._wait_for_loop()
            body = inspect_body(content, self._limits, _IDS_FIELD_BY_PATH.get(call.path, "prompt"))
            backend = self._backend(request, tenant, body.model, only)
            self._check_length(body, backend)
            if self._sorts_tools:
                body = with_sorted_tools(body)
            draft = None
            if call.path.startswith(_RESPONSES_PATH):
                draft = ResponseDraft(self._responses, tenant, body, call.stores)
            accepted = _Accepted(request, tenant, permit, backend, call, only, draft)
            if draft is None or draft.previous_id is None:
                return await self._answer(accepted, body)

        body = await draft.join(body, self._limits)  # out of turn, so that a slow Redis holds up no other request
        self.waiting.resize(tenant, permit, len(body.content))
        async with self._turns.rendering(tenant, len(body.content)):
            await self._wait_for_loop()
            self._check_length(body, backend)
            return await self._answer(accepted, body)

    async def _wait_for_loop(self) -> None:
        if not await self._loop_budget.wait(_MAX_LOOP_WAIT_S):
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "This gateway is overloaded. Try again.")

    def _check_length(self, body: Body, backend: Backend) -> None:
        if body.fields is not None:
            check_length(body.fields, len(body.content), backend.renderer.context_tokens, self._limits)

    def _backend(self, request: Request, tenant: str, model: str | None, only: str | None) -> Backend:
        backend = self._fleet.backend_for(model)
        self.tenant_limits.require_model(tenant, model, default=backend.name)
        if model is None or backend.serves(model):
            RequestRecord.of(request).model = backend.name
        if only is not None and not backend.replicas.has(only):
            raise Refusal(HTTPStatus.NOT_FOUND, f"{backend.name} has no replica {only!r}. See /cache/status.")
        return backend

    async def _answer(self, accepted: _Accepted, body: Body) -> Response:
        """The request goes to a replica only when the response is sent."""
        beam_search = body.beam_search and accepted.call.path in _BEAM_SEARCH_PATHS
        call = accepted.call._replace(body=body.content, beam_search=beam_search)
        if call.path in _ENGINE_PATHS:
            return await self._use_engine(accepted, call, body)
        return await self._use_tokenizer(accepted, call, body)

    async def _use_engine(self, accepted: _Accepted, call: Call, body: Body) -> Response:
        backend = accepted.backend
        call, prompt = await backend.renderer.render(call, body, accepted.request.headers.get("x-session-id"))
        grant = self.tenant_limits.admit(accepted.tenant, _prompt_tokens(call), estimate=prompt.tokens)
        record = RequestRecord.of(accepted.request)
        record.on_finished(lambda finished: grant.settle(finished.used_tokens, finished.cancelled))

        parts = backend.relay(grant.mark(call), prompt, accepted.only, accepted.permit, record)
        if backend.recorder and call.tokenised and call.stores:
            parts = backend.recorder.watch(prompt, parts)
        if accepted.draft is not None:
            parts = accepted.draft.watch(parts)
        return RelayResponse(parts, self._limits.stream, self._metrics.answered, grant.headers)

    async def _use_tokenizer(self, accepted: _Accepted, call: Call, body: Body) -> Response:
        backend = accepted.backend
        if call.path in _COUNTING_PATHS and accepted.only is None:
            count = await count_in_gateway(backend.renderer, call, body)
            if count is not None:
                accepted.permit.release()
                self._metrics.answered(HTTPStatus.OK)
                return OwnResponse(count)
        parts = backend.relay(call, Prompt(0), accepted.only, accepted.permit, RequestRecord.of(accepted.request))
        return RelayResponse(parts, self._limits.stream, self._metrics.answered)


def _prompt_tokens(call: Call) -> int | None:
    """Of all the request's prompts. None if the gateway has not tokenised it."""
    if call.tokenised is None:
        return None
    packed_bytes = sum(len(packed) for packed in call.tokenised.token_ids)
    return packed_bytes // _TOKEN_ID_BYTES or call.tokenised.tokens
