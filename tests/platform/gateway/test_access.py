import pytest

from kvgrid.config.settings import Settings
from kvgrid.gateway.access import Access
from kvgrid.gateway.errors import Refusal
from kvgrid_cache.types.errors import SetupError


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
