"""The official SDKs get from kvgrid what they get from plain vLLM."""

import json
import secrets

import anthropic
import httpx
import openai
import pytest

from tests.e2e.harness import tiers, tokens

pytestmark = pytest.mark.e2e

STORY = "The quick brown fox jumps over the lazy dog. " * 60
USER = [{"role": "user", "content": STORY}]
SCHEMA = {"type": "object", "enum": [{"city": "Oslo"}, {"city": "Lima"}]}
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOL_HISTORY = [
    *USER,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Snow"},
]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": SCHEMA, "strict": True}]
ANTHROPIC_HISTORY = [
    *USER,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "Snow"}]},
]
CASES = {
    "chat": ("chat", {"messages": USER, "logprobs": True}),
    "chat with content parts": (
        "chat",
        {"messages": [{"role": "user", "content": [{"type": "text", "text": STORY}] * 2}]},
    ),
    "chat with template arguments": (
        "chat",
        {"messages": USER, "extra_body": {"chat_template_kwargs": {"persona": "a cat"}}},
    ),
    "chat with tool history": ("chat", {"messages": TOOL_HISTORY, "tools": TOOLS}),
    "chat calling a tool": (
        "chat",
        {
            "messages": USER,
            "tools": TOOLS,
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
            "max_tokens": 60,
        },
    ),
    "completion": ("completions", {"prompt": STORY, "logprobs": 1}),
    "completion, truncated": ("completions", {"prompt": STORY, "extra_body": {"truncate_prompt_tokens": 550}}),
    "completion with echo": ("completions", {"prompt": STORY, "echo": True}),
    "completion with a stop string": ("completions", {"prompt": STORY, "stop": ["e", "a", " "]}),
    "response": ("responses", {"input": STORY, "instructions": "Be brief."}),
    "response with tools": ("responses", {"input": STORY, "tools": [{"type": "function", **FUNCTION}]}),
    "message": ("messages", {"messages": USER, "system": "Be brief."}),
    "message with tool history": ("messages", {"messages": ANTHROPIC_HISTORY, "tools": ANTHROPIC_TOOLS}),
    "message calling a tool": (
        "messages",
        {
            "messages": USER,
            "tools": ANTHROPIC_TOOLS,
            "tool_choice": {"type": "tool", "name": "weather"},
            "max_tokens": 60,
        },
    ),
}
VOLATILE = {
    "id",
    "item_id",
    "call_id",
    "created",
    "created_at",
    "completed_at",
    "system_fingerprint",
    "sequence_number",
    "kvgrid",
    "cache_salt",
}


def call(server, api, fields, stream, salt):
    """The answer, or its events, as dictionaries."""
    extra = {"cache_salt": salt, "temperature": 0} | fields.get("extra_body", {})
    fields = {"model": "tiny", "stream": stream} | fields | {"extra_body": extra}
    fields.setdefault("max_output_tokens" if api == "responses" else "max_tokens", 16 if api == "responses" else 5)
    if api == "messages":
        resource = anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0).messages
    else:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)
        resource = client.chat.completions if api == "chat" else getattr(client, api)
        if stream and api != "responses":
            fields["stream_options"] = {"include_usage": True}
    answer = resource.create(**fields)
    return [part.model_dump(warnings=False) for part in (answer if stream else [answer])]


def stable(value):
    if isinstance(value, dict):
        return {key: stable(item) for key, item in value.items() if key not in VOLATILE}
    if isinstance(value, list):
        return [stable(item) for item in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def strings(value, keys=("content", "text", "delta", "arguments", "partial_json")):
    if isinstance(value, dict):
        return "".join(item if isinstance(item, str) and key in keys else strings(item) for key, item in value.items())
    return "".join(map(strings, value)) if isinstance(value, list) else ""


def cached_tokens(part):
    usage = (part.get("response") or part)["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", CASES)
def test_answers_equal_plain_vllms_cold_and_from_the_cache(grid, plain, case, stream):
    salt, (api, fields) = secrets.token_hex(), CASES[case]
    expected, cold = (call(server, api, fields, stream, salt) for server in (plain, grid))
    if stream:  # tokens are grouped into events by timing
        assert strings(cold) == strings(expected)
        assert {part.get("type") for part in cold} == {part.get("type") for part in expected}
        last = -2 if api == "messages" else -1
        assert stable(cold[last]) == stable(expected[last])
    else:
        assert stable(cold) == stable(expected)
    if "calling" in case:
        assert "city" in (strings(cold) if stream else json.dumps(cold))
    grid.flush()
    grid.clear("hbm")
    warm = call(grid, api, fields, stream, salt)
    counted = [part for part in warm if "kvgrid" in part][-1]
    assert strings(warm) == strings(expected)
    assert counted["kvgrid"]["cached"] == tiers(dram=cached_tokens(counted))
    assert cached_tokens(counted) >= 512


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"messages": USER, "model": "absent"}),
        ("chat", {"messages": USER, "extra_body": {"temperature": -1}}),
        ("chat", {"messages": USER, "extra_body": {"cache_salt": "a/b"}}),
        ("chat", {"messages": [{"role": "user", "content": STORY * 9}]}),
        ("completions", {"prompt": [10**7]}),
        ("completions", {"prompt": STORY, "max_tokens": 5000}),
        ("responses", {"input": "hi", "previous_response_id": "resp_1"}),
        ("messages", {"messages": USER, "max_tokens": 0}),
        ("messages", {"messages": USER, "model": "absent"}),
    ],
)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_errors_equal_plain_vllms(grid, plain, api, fields, stream):
    errors = []
    for server in (plain, grid):
        with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
            call(server, api, fields, stream, "salt")
        errors.append((type(raised.value), raised.value.body))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/tokenize", b'{"prompt": "Hello there"}'),
        ("/detokenize", b'{"tokens": [19556, 665]}'),
        ("/v1/chat/completions", b'{"messages": '),
        ("/v1/chat/completions", b"[]"),
        ("/v1/chat/completions", b"{}"),
        ("/v1/completions", b""),
        ("/v1/completions", '{"prompt": "Hello", "max_tokens": 2, "temperature": 0}'.encode("utf-16")),
    ],
)
def test_raw_bodies_get_plain_vllms_answer(grid, plain, path, content):
    ours, theirs = (
        s.http.post(path, content=content, headers={"content-type": "application/json"}) for s in (grid, plain)
    )
    assert (ours.status_code, stable(ours.json())) == (theirs.status_code, stable(theirs.json()))


def test_models_are_listed(grid):
    models = openai.OpenAI(base_url=f"{grid.url}/v1", api_key="user").models.list()
    assert [(model.id, model.max_model_len) for model in models] == [("tiny", 4096)]


@pytest.mark.parametrize("path", ["/metrics", "/docs", "/version", "/pooling", "/invocations", "/reset_prefix_cache"])
def test_no_other_route_of_vllm_is_exposed(grid, path):
    assert grid.http.get(path).status_code == grid.http.post(path, json={}).status_code == 404


@pytest.mark.parametrize(
    ("path", "key", "status"),
    [
        ("/health", None, 200),
        ("/v1/models", None, 401),
        ("/cache/status", "user", 403),
        ("/cache/status", "admin", 200),
    ],
)
def test_keys_open_their_routes(grid, path, key, status):
    assert httpx.get(grid.url + path, headers={"authorization": f"Bearer {key}"}).status_code == status


def test_choosing_a_replica_needs_admin_rights_and_a_real_replica(grid):
    def send(key, replica):
        headers = {"authorization": f"Bearer {key}", "x-kvgrid-replica": replica}
        return grid.http.post("/v1/completions", json={"prompt": "hi", "max_tokens": 1}, headers=headers).status_code

    assert [send("user", grid.replicas()[0]), send("admin", "absent"), send("admin", grid.replicas()[0])] == [
        403,
        404,
        200,
    ]


@pytest.mark.parametrize("token_id", [10**6, 1 << 32, 1 << 70])
def test_a_token_id_outside_the_vocabulary_is_refused(grid, token_id):
    response = grid.http.post("/v1/completions", json={"prompt": [*tokens(300), token_id], "max_tokens": 1})
    assert response.status_code == 400
    assert "out of vocabulary" in response.json()["error"]["message"]


def test_a_client_cannot_steer_the_connector(grid):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    forged = {"kv_transfer_params": {"prompt_token_ids": tokens(300)}}
    counts = [
        grid.post("/v1/chat/completions", body | extra)["usage"]["prompt_tokens"]
        for extra in ({}, forged, {"vllm_xargs": forged})
    ]
    assert counts[0] == counts[1] == counts[2] < 20


@pytest.mark.parametrize("body", [{}, {"tiers": []}, {"tiers": ["nvme"]}, {"tier": ["disk"]}])
def test_a_bad_clear_is_refused(grid, body):
    response = grid.http.post("/cache/clear", json=body)
    assert response.status_code == 400
    assert "tier" in response.json()["error"]["message"]
