import json

import pytest

from kvgrid.config.settings import Limits, Settings
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.tool_keys import with_sorted_tools
from tests.platform.gateway.admin.test_client_request import request_for
from tests.platform.gateway.test_routes import SETTINGS, Gateway
from tests.tool_samples import ANTHROPIC_TOOL, FUNCTION, SCHEMA, requests_with_tools, with_keys_reversed

REQUESTS = requests_with_tools("Hello")
SAME_BODY_AS = {
    "/v1/responses/input_tokens": "/v1/responses",
    "/v1/messages/count_tokens": "/v1/messages",
    "/tokenize": "/v1/chat/completions",
}


def sent_on(fields):
    """The body as the replica reads it, which must be the one that the gateway renders."""
    body = with_sorted_tools(inspect_body(json.dumps(fields).encode(), Limits()))
    assert json.dumps(json.loads(body.content)) == json.dumps(body.fields)
    return body.fields


def is_sorted(value):
    return json.dumps(value) == json.dumps(value, sort_keys=True)


def test_only_the_keys_of_tools_move():
    fields = {
        "tools": [FUNCTION, FUNCTION | {"name": "another"}],
        "response_format": SCHEMA,
        "messages": [{"role": "assistant", "content": [{"type": "tool_use", "input": {"tools": SCHEMA}}]}],
        "user": "世界 \ud83d",
    }
    sent = sent_on(fields)
    assert sent == fields  # lists are equal only in the same order
    assert is_sorted(sent.pop("tools"))
    assert json.dumps(sent) == json.dumps({name: fields[name] for name in ("response_format", "messages", "user")})


def test_tools_within_the_conversation_are_sorted_too():
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ANTHROPIC_TOOL}}
    messages = [{"role": "developer", "tools": [FUNCTION]}, {"role": "system", "content": [addition]}]
    sent = sent_on({"messages": messages, "input": [{"type": "tool_search_output", "tools": [FUNCTION]}]})
    assert is_sorted(sent["messages"][0]["tools"])
    assert is_sorted(sent["messages"][1]["content"][0]["tool"])
    assert is_sorted(sent["input"][0]["tools"])


@pytest.mark.parametrize(
    "content",
    [b"[", b'{"tools": [{"a": 1,  "b": 2}]}', b'{"tools": 7, "input": "a", "messages": [3, {"role": "system"}]}'],
)
def test_a_body_with_nothing_to_sort_keeps_its_bytes(content):
    assert with_sorted_tools(inspect_body(content, Limits())).content == content


@pytest.mark.parametrize("sorts", [False, True])
async def test_every_route_with_tools_follows_the_setting(sorts, monkeypatch):
    async def leave_to_replica(*_):
        return None

    monkeypatch.setattr("kvgrid.gateway.routes.count_in_gateway", leave_to_replica)
    gateway = Gateway()
    if sorts:
        gateway.routes.configure(Settings.parse(SETTINGS | {"sort_tool_keys": True}))
    for path in (*REQUESTS, *SAME_BODY_AS):
        fields = REQUESTS[SAME_BODY_AS.get(path, path)]
        for sent in (fields, with_keys_reversed(fields)):
            assert (await gateway.send("POST", path, json=sent)).status_code == 200
            expected = json.dumps(sent["tools"], sort_keys=sorts)
            assert json.dumps(gateway.model.bodies[-1]["tools"]) == expected, path


@pytest.mark.parametrize("path", REQUESTS)
def test_the_cache_routes_follow_the_setting(path):
    fields = with_keys_reversed(REQUESTS[path])
    assert not is_sorted(request_for(fields).fields["tools"])
    assert is_sorted(request_for(fields, sort_tool_keys=True).fields["tools"])
