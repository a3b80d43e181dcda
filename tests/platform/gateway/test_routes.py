"""The gateway's routes over HTTP, with a model whose replica is faked."""

import asyncio
import json
import secrets
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import httpx
import pytest
from fastapi import FastAPI

from kvgrid.config.settings import Settings
from kvgrid.engine.fair.turns import Turns
from kvgrid.gateway import model_list
from kvgrid.gateway.access import Access
from kvgrid.gateway.admin.fleet import Fleet
from kvgrid.gateway.backend import WholeAnswer
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.rendering import RenderedCall
from kvgrid.gateway.routes import _RELAYED_PATHS, ModelRoutes
from kvgrid.messages import Head
from kvgrid.responses.memory_records import MemoryRecords
from kvgrid.responses.store import ResponseStore
from kvgrid_router.cost import Prompt

SITE = "https://app.example"
TENANTS = {
    "acme": {"api_keys": "acme"},
    "partner": {"api_keys": "partner", "shares_with": "acme"},
    "narrow": {"api_keys": "narrow", "models": ["other"]},
}
SETTINGS = {"models": [{"model": "org/tiny"}, {"model": "other"}], "tenants": TENANTS, "admin_key": "admin"}
CALL = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"}


class FakeBackend:
    """Answers /v1/responses in vLLM's shape, with `output`."""

    least_replicas = 1
    recorder = None

    def __init__(self, name):
        self.name = name
        self.names = [name]
        self.replicas = SimpleNamespace(adapters={}, running=["replica"])
        self.renderer = SimpleNamespace(
            render=self.render, context_tokens=8192, cors_options={"allow_origins": [SITE], "allow_methods": "*"}
        )
        self.output = [CALL]
        self.bodies = []
        self.calls = []

    def serves(self, model):
        return model == self.name

    async def render(self, call, body, session):
        return RenderedCall(call, Prompt(len(body.content)))

    async def fetch(self, call, prompt):
        assert call.path == "/v1/models"
        return WholeAnswer(Head(200, []), json.dumps({"data": [{"id": self.name}]}).encode())

    async def relay(self, call, prompt, only, permit, record):
        permit.release()
        body = json.loads(call.body)
        self.bodies.append(body)
        self.calls.append(call)
        response = {"id": "vllms", "previous_response_id": None, "status": "completed", "output": self.output}
        if not body.get("stream"):
            yield Head(200, [(b"content-length", b"1")])
            yield json.dumps(response | {"kvgrid": {}}).encode()
            return
        yield Head(200, [])
        events = [{"response": response | {"status": "in_progress"}}, {"delta": '"response":{'}, {"response": response}]
        yield b"".join(b"event: e\ndata: %s\n\n" % json.dumps(e, separators=(",", ":")).encode() for e in events)


class Gateway:
    def __init__(self):
        settings = Settings.parse(SETTINGS)
        self.model = FakeBackend("org/tiny")
        self.records = MemoryRecords()
        fleet = Fleet("app", [self.model, FakeBackend("other")], Mock(), Mock())
        store = ResponseStore(self.records, settings.responses)
        self.routes = ModelRoutes(fleet, Access(settings, {}, loopback=True), settings, Mock(), store)
        app = FastAPI(exception_handlers=dict.fromkeys((Refusal, ConnectionError), self.routes.refuse))
        self.routes.add_to(app)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(app, root_path="/llm"), base_url="http://test/llm")

    async def send(self, method, path, key="acme", headers=None, **options):
        return await self.http.request(method, path, headers={"x-api-key": key} | (headers or {}), **options)

    async def create(self, key="acme", headers=None, **body):
        return await self.send("POST", "/v1/responses", key, headers, json={"input": "hi"} | body)


@pytest.fixture(scope="module")
def shared_gateway():
    return Gateway()


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.routes.configure(Settings.parse(SETTINGS))
    shared_gateway.routes._turns = Turns()  # it lives on one event loop, and each test has its own
    shared_gateway.model.output = [CALL]
    return shared_gateway


async def test_a_follow_up_reaches_vllm_as_its_whole_conversation(gateway):
    text = {"type": "output_text", "text": "Well."}
    gateway.model.output = [
        {"type": "message", "phase": None, "content": [text | {"logprobs": [1]}]},
        {"type": "web_search_call"},
        CALL,
    ]
    streamed = await gateway.create(stream=True, instructions="Old.")
    created, delta, completed = [json.loads(line[6:]) for line in streamed.text.splitlines() if line[:5] == "data:"]
    first = completed["response"]
    assert (created["response"]["id"], delta) == (first["id"], {"delta": '"response":{'})
    assert completed["kvgrid"]["stored"]

    result = {"type": "function_call_output", "call_id": "c1", "output": "Snow"}
    second = (await gateway.create(input=[result], previous_response_id=first["id"])).json()
    assert (second["previous_response_id"], second.pop("kvgrid")) == (first["id"], {"stored": True})
    items = [{"role": "user", "content": "hi"}, {"type": "message", "content": [text]}, CALL, result]
    assert gateway.model.bodies[-1] == {"input": items, "previous_response_id": None}
    assert (await gateway.send("GET", f"/v1/responses/{second['id']}")).json() == second

    path = f"/v1/responses/{second['id']}/input_items"
    page = (await gateway.send("GET", path, params={"limit": 3})).json()
    rest = (await gateway.send("GET", path, params={"after": page["last_id"]})).json()
    assert [item["type"] for item in page["data"]] == ["function_call_output", "function_call", "message"]
    assert rest["data"][0]["content"] == [{"type": "input_text", "text": "hi"}]
    assert (page["has_more"], rest["has_more"]) == (True, False)
    for params in ({"limit": 0}, {"limit": "x"}, {"order": "up"}, {"after": "absent"}):
        assert (await gateway.send("GET", path, params=params)).status_code == 400


async def test_a_response_belongs_to_its_keys_tenant_until_it_is_deleted(gateway):
    async def statuses(key):
        follow_up = {"json": {"input": "more", "previous_response_id": response_id, "store": False}}
        answers = [
            await gateway.send("POST", "/v1/responses", key, **follow_up),
            await gateway.send("POST", "/v1/responses/input_tokens", key, **follow_up),
            await gateway.send("GET", f"/v1/responses/{response_id}", key),
            await gateway.send("GET", f"/v1/responses/{response_id}/input_items", key),
            await gateway.send("DELETE", f"/v1/responses/{response_id}", key),
        ]
        return {answer.status_code for answer in answers}

    response_id = (await gateway.create("partner")).json()["id"]
    keys = ["wrong", "acme", "admin", "partner", "partner"]
    assert [await statuses(key) for key in keys] == [{401}, {404}, {404}, {200}, {404}]


@pytest.mark.parametrize("options", [{"store": False}, {"headers": {"x-kvgrid-store": "false"}}, {"request_id": "own"}])
async def test_a_request_that_is_not_stored_may_still_continue_one_that_is(gateway, options):
    first = (await gateway.create()).json()["id"]
    second = (await gateway.create(previous_response_id=first, **options)).json()
    assert (second["id"], second["previous_response_id"], second["kvgrid"]) == ("vllms", first, {})
    assert (await gateway.create(previous_response_id="vllms")).status_code == 404


async def test_a_long_conversation_is_stored_once_and_ends_at_the_limit_on_bodies(gateway):
    turns = 30
    gateway.routes.configure(Settings.parse(SETTINGS | {"responses": {"size": "1MiB"}, "limits": {"body": "700KB"}}))
    ids = [None]
    for _ in range(turns):  # stored whole each time, they would take over 4 MiB
        answer = await gateway.create(input=secrets.token_hex(10_000), previous_response_id=ids[-1])
        ids.append(answer.json()["id"])
    assert len(gateway.model.bodies[-1]["input"]) == 2 * turns - 1
    assert (await gateway.send("GET", f"/v1/responses/{ids[1]}")).status_code == 200
    refused = await gateway.create(input="x" * 200_000, previous_response_id=ids[-1])
    assert (refused.status_code, "earlier turns" in refused.text) == (413, True)


@pytest.mark.parametrize(
    "fields", [{"background": True}, {"conversation": "c"}, {"previous_response_id": "r", "input": 5}], ids=str
)
async def test_what_cannot_be_done_is_refused_by_name(gateway, fields):
    refused = await gateway.create(**fields)
    assert (refused.status_code, list(fields)[-1] in refused.text) == (400, True)


async def test_only_requests_that_need_a_dead_store_fail(gateway, monkeypatch):
    for method in ("put", "turns"):
        monkeypatch.setattr(gateway.records, method, Mock(side_effect=ConnectionError("no answer")))
    answer = (await gateway.create()).json()
    assert answer["kvgrid"] == {"stored": False}
    assert (await gateway.create(previous_response_id=answer["id"])).status_code == 503


async def test_a_response_with_harmony_messages_is_not_stored_without_them(gateway):
    assert (await gateway.create(previous_input_messages=[{"role": "user"}])).json()["id"] == "vllms"


async def test_only_what_vllm_takes_for_a_beam_search_is_billed_as_one(gateway):
    for path, value in [("completions", "true"), ("completions", "false"), ("completions", []), ("embeddings", True)]:
        await gateway.send("POST", f"/v1/{path}", json={"use_beam_search": value})
    assert [call.beam_search for call in gateway.model.calls[-4:]] == [True, False, False, False]


async def test_a_request_that_is_not_tokenised_is_admitted_by_its_length(gateway):
    limited = TENANTS | {"acme": TENANTS["acme"] | {"tokens_per_minute": 10}}
    gateway.routes.configure(Settings.parse(SETTINGS | {"tenants": limited}))
    answers = [await gateway.send("POST", "/v1/embeddings", json={"input": "x" * 100}) for _ in range(2)]
    assert [answer.status_code for answer in answers] == [200, 429]


async def test_each_tenant_sees_its_own_models(gateway):
    async def seen(key):
        listed = [card["id"] for card in (await gateway.send("GET", "/v1/models", key)).json()["data"]]
        paths = ("/v1/models/org/tiny", "/v1/models/org%2Ftiny", "/v1/models/absent")
        return listed, [(await gateway.send("GET", path, key)).status_code for path in paths]

    assert await seen("acme") == (["org/tiny", "other"], [200, 200, 404])
    assert await seen("narrow") == (["other"], [404, 404, 404])
    for path in ("/v1/embeddings", "/v1/messages/count_tokens", "/tokenize"):
        assert (await gateway.send("POST", path, "narrow", json={"model": "org/tiny"})).status_code == 404


@pytest.mark.parametrize(
    ("path", "headers", "error_type"),
    [
        ("/v1/chat/completions", {}, "UnauthorizedError"),
        ("/v1/messages", {}, "authentication_error"),
        ("/v1/messages/count_tokens", {}, "authentication_error"),
        ("/v1/messages/batches", {}, "not_found_error"),
        ("/v1/models", {"anthropic-version": "2023-06-01"}, "invalid_request_error"),
    ],
)
async def test_a_refusal_has_its_apis_shape_and_cors_headers(gateway, path, headers, error_type):
    refused = await gateway.send("POST", path, "wrong", headers | {"origin": SITE})
    assert refused.json()["error"]["type"] == error_type
    assert refused.json().get("type") == ("error" if error_type.islower() else None)
    assert int(refused.headers["content-length"]) == len(refused.content)
    assert refused.headers["access-control-allow-origin"] == SITE


async def test_only_allowed_sites_pass_a_preflight_and_none_for_the_cache_routes(gateway):
    async def allowed(path, origin):
        headers = {"origin": origin, "access-control-request-method": "DELETE"}
        answer = await gateway.http.options(path, headers=headers)
        return answer.status_code, answer.headers.get("access-control-allow-origin")

    assert await allowed("/v1/responses/resp_1", SITE) == (200, SITE)
    assert await allowed("/v1/responses/resp_1", "https://else.example") == (400, None)
    assert await allowed("/cache/status", SITE) == (404, None)


async def test_an_unknown_route_or_method_is_told_what_is_served(gateway):
    route = await gateway.send("POST", "/chat/completions")
    method = await gateway.send("PUT", "/v1/responses/resp_1")
    assert (route.status_code, method.status_code, method.headers["allow"]) == (404, 405, "DELETE, GET")
    for words in ("POST /chat/completions is not served", "POST /v1/chat/completions", "GET /v1/models/{model}"):
        assert words in route.json()["error"]["message"]


@pytest.mark.parametrize("path", _RELAYED_PATHS)
async def test_no_route_passes_on_a_body_that_is_beyond_a_limit(gateway, path):
    limits = {"json_depth": 8, "json_values": 1000, "messages": 5, "prompt_characters": 100}
    gateway.routes.configure(Settings.parse(SETTINGS | {"limits": limits}))
    values = {"json_depth": "[" * 9 + "]" * 9, "json_values": [0] * 1000, "messages": [{}] * 6}
    for limit, value in (values | {"prompt_characters": f'"{"a" * 101}"'}).items():
        refused = await gateway.send("POST", path, content=f'{{"input": {value}}}')
        assert (refused.status_code, f"limits.{limit}" in refused.json()["error"]["message"]) == (400, True)
        assert ("type" in refused.json()) == path.startswith("/v1/messages")
    assert not gateway.routes.waiting


@pytest.mark.parametrize(
    ("path", "fields", "status"),
    [
        ("/v1/embeddings", {"input": [1] * 6}, 200),
        ("/detokenize", {"tokens": [1] * 6}, 200),
        ("/v1/responses", {"input": [1] * 6}, 400),
        ("/detokenize", {"tokens": [1, *[{}] * 5]}, 400),
    ],
)
async def test_only_a_list_of_token_ids_may_be_longer_than_the_limit_on_messages(gateway, path, fields, status):
    gateway.routes.configure(Settings.parse(SETTINGS | {"limits": {"messages": 5}}))
    assert (await gateway.send("POST", path, json=fields)).status_code == status


async def test_a_flood_of_health_checks_makes_one_call_to_a_replica(monkeypatch):
    is_healthy = AsyncMock(return_value=True)
    monkeypatch.setattr(model_list, "_is_healthy", is_healthy)
    models = model_list.ModelList(Mock(backends=[Mock()]), Mock(), Mock())
    answers = await asyncio.gather(*(models.health() for _ in range(50)))
    assert ({answer.status_code for answer in answers}, is_healthy.call_count) == ({200}, 1)
    is_healthy.return_value = False
    with pytest.raises(Refusal, match="No replica"):
        await models.health()
