import pytest

from kvgrid.config.settings import Settings
from kvgrid.gateway.access import Access, check_keys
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


def settings_with(**settings):
    return Settings.parse({"models": [{"model": "m"}], **settings})


@pytest.mark.parametrize(
    ("method", "key", "status", "message"),
    [
        ("require_admin", "", 401, "The admin key is required."),
        ("require_admin", "guess", 401, "The admin key is wrong."),
        ("require_admin", "a1", 403, "The admin key is required. This is a key of the tenant a."),
        ("tenant", "", 401, "A valid API key is required."),
        ("tenant", "guess", 401, "The API key is wrong, or has been revoked."),
    ],
)
def test_a_wrong_key_does_not_read_as_a_missing_one(method, key, status, message):
    access = access_with(admin_key="root", tenants={"a": {"api_keys": "a1"}})
    with pytest.raises(Refusal) as refusal:
        getattr(access, method)({"authorization": f"Bearer {key}"})
    assert (refusal.value.status, str(refusal.value)) == (status, message)


def test_of_two_keys_the_valid_one_counts_and_the_admins_before_a_tenants():
    access = access_with(admin_key="root", tenants={"a": {"api_keys": "a1"}})
    assert access.tenant({"x-api-key": "stale", "authorization": "Bearer a1"}) == "a"
    access.require_admin({"x-api-key": "root", "authorization": "Bearer a1"})
    access.require_admin({"x-api-key": "a1", "authorization": "Bearer root"})


def test_new_settings_replace_the_keys_unless_they_are_refused():
    access = access_with(admin_key="root", tenants={"a": {"api_keys": ["a1", "a2"]}})
    access.configure(settings_with(admin_key="root", tenants={"a": {"api_keys": "a2"}, "b": {"api_keys": "b1"}}))
    with pytest.raises(SetupError, match="also the admin key"):
        access.configure(settings_with(admin_key="a1", tenants={"a": {"api_keys": "a1"}}))
    assert [access.cache_owner(access.tenant({"x-api-key": key})) for key in ("a2", "b1")] == ["a", "b"]
    with pytest.raises(Refusal, match="revoked"):
        access.tenant({"x-api-key": "a1"})


def test_keys_can_be_checked_where_the_gateways_variables_are_not_set():
    tenants = {"a": {"api_keys_env": "A_KEYS"}, "b": {"api_keys": "k"}}
    check_keys(settings_with(tenants=tenants), {}, require_variables=False)
    with pytest.raises(SetupError, match="in common"):
        check_keys(settings_with(tenants=tenants | {"c": {"api_keys": "k"}}), {}, require_variables=False)


def test_a_cache_has_clients_if_a_key_uses_it():
    tenants = {"a": {}, "b": {"api_keys": "b1", "shares_with": "a"}, "c": {}}
    access = access_with(admin_key="root", tenants=tenants)
    assert [access.has_clients(name) for name in ("a", "b", "c", "default")] == [True, True, False, False]
    assert access_with().has_clients("default")
