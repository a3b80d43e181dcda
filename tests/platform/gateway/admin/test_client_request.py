import pytest

from kvgrid.config.settings import Settings
from kvgrid.gateway.access import Access
from kvgrid.gateway.admin.bodies import PromptBody
from kvgrid.gateway.admin.client_request import client_request
from kvgrid.gateway.errors import Refusal

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
TEAMS = {"admin_key": "admin", "tenants": {"acme": {"api_keys": "a"}, "rival": {"api_keys": "r"}}}


def request_for(fields, tenant=None, **settings):
    settings = Settings.parse({"models": [{"model": "m"}], **settings})
    return client_request(PromptBody(request=fields, tenant=tenant), Access(settings, {}, loopback=True), settings)


def test_a_prompt_needs_a_tenant_if_no_client_is_the_default_one():
    with pytest.raises(Refusal, match=r"with --tenant .* The tenants are acme, rival\."):
        request_for(CHAT, **TEAMS)
    assert request_for(CHAT, "acme", **TEAMS).tenant == "acme"
    assert request_for(CHAT, "default", **TEAMS).tenant == "default"
    assert request_for(CHAT, api_key="user", **TEAMS).tenant == "default"
    assert request_for(CHAT).tenant == "default"


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}], "thinking": {"type": "enabled"}}, "/v1/chat"),
        ({"system": "Be brief."}, "/v1/messages"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "/v1/messages"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "/v1/messages"),
    ],
)
def test_an_anthropic_body_is_known_by_its_own_fields(fields, path):
    assert request_for(CHAT | fields).path.startswith(path)


def test_a_thinking_budget_is_dropped_but_not_the_switch_that_changes_the_prompt():
    body = CHAT | {"system": "Be brief.", "max_tokens": 2000, "stream": True}
    shortest = CHAT | {"system": "Be brief.", "max_tokens": 1}
    budget = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    disabled = {"thinking": {"type": "disabled"}}
    assert request_for(body | budget).with_shortest_answer() == shortest
    assert request_for(body | disabled).with_shortest_answer() == shortest | disabled
