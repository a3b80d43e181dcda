import json

import pytest

from kvgrid.config.settings import Settings
from kvgrid.gateway.access import Access
from kvgrid.gateway.attempt import Attempt
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.waiting_room import WaitingRoom
from kvgrid.replica.usage import annotate_events
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.types.errors import SetupError
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.roster import Roster
from kvgrid_router.router import Router
from kvgrid_router.serve_adapter import Preference


def access_with(loopback=True, environment=None, **settings):
    return Access(Settings.parse({"models": [{"model": "m"}], **settings}), environment or {}, loopback)


@pytest.mark.parametrize(
    ("api_key", "admin_key", "loopback", "offered", "user", "admin"),
    [
        (None, None, True, None, 200, 200),
        (None, None, False, None, 200, 403),
        ("u", None, True, None, 401, 401),
        ("u", None, False, "u", 200, 403),
        ("u", "a", False, "u", 200, 403),
        ("u", "a", False, "a", 200, 200),
        ("u", "a", True, "é", 401, 401),
        (None, "a", True, None, 200, 401),
    ],
)
@pytest.mark.parametrize("header", ["authorization", "x-api-key"])
def test_who_may_call_what(api_key, admin_key, loopback, offered, user, admin, header):
    access = access_with(loopback, api_key=api_key, admin_key=admin_key)
    headers = {header: f"Bearer {offered}" if header == "authorization" else offered} if offered else {}

    def status(require):
        try:
            require(headers)
        except Refusal as refusal:
            return refusal.status
        return 200

    assert (status(access.tenant), status(access.require_admin)) == (user, admin)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["kv_transfer_params", r"kv\u005ftransfer_params"])
def test_the_connectors_field_is_stripped_however_it_is_spelt(encoding, name):
    body = inspect_body(f'{{"model": "m", "{name}": 1, "vllm_xargs": {{"{name}": 1}}}}'.encode(encoding), 8)
    assert (body.model, json.loads(body.content.decode())) == ("m", {"model": "m", "vllm_xargs": {}})


def test_only_the_usage_event_of_a_stream_is_changed():
    text = b'data: {"choices":[{"text":%s}],"usage":null}\n\n' % json.dumps('"usage":{').encode()
    report = {"cached": {"hbm": 16, "disk": 256}}
    events = annotate_events(text + b'data: {"usage":{"prompt_tokens":300}}\n\ndata: [DONE]\n\n', lambda: report)
    first, usage, done, _ = events.split(b"\n\n")
    assert (first, done) == (text.rstrip(), b"data: [DONE]")
    assert json.loads(usage[6:]) == {
        "usage": {"prompt_tokens": 300, "prompt_tokens_details": {"cached_tokens": 272}},
        "kvgrid": report,
    }


def test_keys_name_their_tenants_and_open_nothing_else():
    tenants = {"a": {"api_keys": ["a1", "a2"]}, "b": {"api_keys_env": "B_KEYS", "shares_with": "a"}}
    access = access_with(environment={"B_KEYS": "b1, b2", "KVGRID_ADMIN_KEY": "root"}, tenants=tenants)
    assert [access.tenant({"x-api-key": key}) for key in ("a2", "b2", "root")] == ["a", "b", "default"]
    assert [access.cache_owner(name) for name in ("a", "b", "default")] == ["a", "a", "default"]
    assert access.tenant({"x-api-key": "root", "x-kvgrid-tenant": "b"}) == "b"
    for headers, status in [({}, 401), ({"x-api-key": ""}, 401), ({"x-api-key": "b1", "x-kvgrid-tenant": "a"}, 403)]:
        with pytest.raises(Refusal) as refusal:
            access.tenant(headers)
        assert refusal.value.status == status


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tenants": {"a": {"api_keys": "secret"}}}, "set admin_key"),
        ({"admin_key": "secret", "tenants": {"a": {"api_keys": "secret"}}}, "also the admin key"),
        ({"admin_key": "r", "api_key": "secret", "tenants": {"a": {"api_keys": "secret"}}}, "default and a have a key"),
        (
            {"admin_key": "r", "tenants": {"a": {"api_keys_env": "ABSENT"}}},
            "a.api_keys_env names a variable that is not set",
        ),
        ({"tenants": {"acme": {}, "b": {"shares_with": "acm"}}}, "did you mean 'acme'"),
        ({"tenants": {"a": {"shares_with": "b"}, "b": {"shares_with": "a"}}}, "itself shares"),
        ({"tenants": {"a": {"shares_with": "default", "disk": "1GB"}}}, "disk cannot be set with shares_with"),
        ({"tenants": {"a": {"api_keys": "k", "secret": None}}}, "lack its brackets"),
        ({"api_key": 42798}, "put it in quotes"),
        ({"tenants": {"a": {"dram": 0}}}, "at least 1MiB"),
        ({"tenants": {"a": {"dram": 8}}}, "unit missing"),
    ],
)
def test_tenants_that_would_not_be_kept_apart_are_refused(settings, complaint):
    with pytest.raises(SetupError, match=complaint) as raised:
        access_with(**settings)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("environment", "expected", "complaint"),
    [({"VLLM_API_KEY": "k"}, [], "KVGRID_API_KEY in its place"), ({}, ["KVGRID_API_KEY"], "Set it on every node")],
)
def test_a_server_that_was_meant_to_have_a_key_does_not_start_open(environment, expected, complaint):
    settings = Settings.parse({"models": [{"model": "m"}]})
    with pytest.raises(SetupError, match=complaint):
        Access(settings, environment, True, expected)
    assert Access(settings, environment | {"KVGRID_API_KEY": "k"}, True, expected).tenant({"x-api-key": "k"})


@pytest.mark.parametrize("headers", [{"sec-fetch-site": "cross-site"}, {"host": "rebound.example:8000"}])
def test_a_page_of_another_site_cannot_control_a_cache_that_has_no_key(headers):
    access_with().require_admin({"host": "[::1]:8000"})
    with pytest.raises(Refusal, match="other sites"):
        access_with().require_admin(headers)


@pytest.mark.parametrize(("depth", "refused"), [(8, False), (9, True), (100_000, True)])
def test_json_may_be_nested_up_to_the_limit_and_brackets_in_text_do_not_count(depth, refused):
    content = b'{"text": "%s", "x": %s%s}' % (b"[" * 50, b"[" * (depth - 1), b"]" * (depth - 1))
    if refused:
        with pytest.raises(Refusal, match="json_depth"):
            inspect_body(content, 8)
    else:
        assert inspect_body(content, 8).fields


def test_a_chat_with_an_image_is_known_by_its_turns():
    turns = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}, {"content": "Yes"}]
    first, second = (inspect_body(json.dumps({"messages": turns[:n]}).encode(), 8).media_turns for n in (1, 2))
    assert (second[:1], len(second)) == (first, 2)
    assert (
        inspect_body(b'{"messages": [{"type": {}, "content": [{"input": {"type": "image"}}]}]}', 8).media_turns is None
    )


def test_one_tenants_queue_is_not_anothers_and_a_forgotten_permit_frees_itself():
    room = WaitingRoom(2)
    permits = [room.enter("a"), room.enter("a"), room.enter("b")]
    with pytest.raises(Refusal) as refusal:
        room.enter("a")
    assert (refusal.value.status, refusal.value.response().headers["retry-after"]) == (429, "1")
    permits[0].release()
    del permits[1]
    assert len(room) == 1


def test_a_body_that_would_take_seconds_to_parse_is_refused_unparsed():
    with pytest.raises(Refusal, match="opening brackets"):
        inspect_body(b"[" + b"[]," * 10**6, 8)


def test_the_default_body_limit_is_far_above_a_chat_of_a_million_tokens():
    chat = json.dumps({"messages": [{"role": "user", "content": "\u4e16\u754c " * 100}] * 10_000}).encode()
    limits = Settings.parse({"models": [{"model": "m"}]}).limits
    assert 4 * len(chat) < limits.body
    assert inspect_body(chat, limits.json_depth).fields


def test_a_router_that_raises_leaves_the_choice_to_serve(monkeypatch):
    router = Router("cache_aware", Mirror(EmbeddedFeed()), LoadBook(), always_restore=False)
    monkeypatch.setattr(router, "decide", lambda *_: 1 / 0)
    attempt = Attempt(router, Prompt(10), Roster([Candidate("a", "A")], {}), set(), None)
    assert attempt.preference == Preference([], strict=False)
    attempt.sent_to("a")
    attempt.prefilled()
    attempt.finished()
    assert router.loads.own()["a"].active == 0
