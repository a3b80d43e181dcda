import asyncio

import pytest

from kvgrid.config.settings import Settings
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.tenant_limits import TenantLimits
from kvgrid.messages import SHARE_HEADER, Call, Share, share_of
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_router.routers import Routers

MODELS = [
    {"model": "first"},
    {"model": "m", "engine_args": {"served_model_name": ["big", "large"], "lora_modules": ["sql=/a", "law=/b"]}},
]


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def settings_with(**tenant):
    return Settings.parse({"models": MODELS, "tenants": {"a": tenant, "b": {}}})


def refusal_of(function, *arguments):
    with pytest.raises(Refusal) as raised:
        function(*arguments)
    return raised.value


def admitted(limits, tries=1000):
    for count in range(tries):
        try:
            limits.admit("a", 1)
        except Refusal:
            return count
    return tries


@pytest.mark.parametrize(
    ("limits", "wait_s", "named"),
    [
        ({"requests_per_minute": 2}, 30, "requests_per_minute is 2"),
        ({"tokens_per_minute": 1200}, 15, "tokens_per_minute is 1,200"),
        ({"requests_per_minute": 2, "tokens_per_minute": 1200}, 30, "requests_per_minute"),
    ],
)
def test_a_refused_request_fits_exactly_when_retry_after_says(clock, limits, wait_s, named):
    limits = TenantLimits(settings_with(**limits), clock)
    limits.admit("a", 500)
    limits.admit("a", 500)
    refusal = refusal_of(limits.admit, "a", 500)
    assert (refusal.status, refusal.headers["retry-after"]) == (429, str(wait_s)) and named in str(refusal)
    limits.admit("b", 10**9)
    clock.now = wait_s - 0.5
    assert refusal_of(limits.admit, "a", 500).headers["retry-after-ms"] == "500"
    clock.now = wait_s
    limits.admit("a", 500)


def test_a_request_is_refused_before_its_body_only_if_its_tokens_cannot_change_the_wait(clock):
    limits = TenantLimits(settings_with(requests_per_minute=1), clock)
    limits.check_rate("a")
    limits.admit("a", 1)
    assert refusal_of(limits.check_rate, "a").headers["retry-after"] == "60"
    limits.configure(settings_with(requests_per_minute=1, tokens_per_minute=10))
    limits.check_rate("a")


def test_a_prompt_that_could_never_fit_is_not_told_to_retry(clock):
    limits = TenantLimits(settings_with(tokens_per_minute=1000), clock)
    refusal = refusal_of(limits.admit, "a", 1001)
    assert refusal.status == 400 and "retry-after" not in refusal.headers
    assert "1,001 tokens, and tenants.a.tokens_per_minute is 1,000" in str(refusal)
    limits.admit("a", 1000)


def test_a_prompt_that_was_not_tokenised_pays_an_estimate_which_always_fits(clock):
    limits = TenantLimits(settings_with(tokens_per_minute=1000), clock)
    grant = limits.admit("a", None, estimate=5000)
    assert refusal_of(limits.admit, "a", None, 500).status == 429
    grant.settle(500)
    limits.admit("a", None, estimate=500)


def test_an_answer_says_what_is_left_in_the_headers_of_both_apis(clock):
    limits = TenantLimits(settings_with(requests_per_minute=6, tokens_per_minute=600), clock)
    headers = {name.decode(): value.decode() for name, value in limits.admit("a", 50).headers}
    for unit, figures in (("requests", ["6", "5", "10s"]), ("tokens", ["600", "550", "5s"])):
        assert [headers[f"x-ratelimit-{figure}-{unit}"] for figure in ("limit", "remaining", "reset")] == figures
        assert [headers[f"anthropic-ratelimit-{unit}-{figure}"] for figure in ("limit", "remaining")] == figures[:2]
    assert limits.admit("b", 50).headers == []


@pytest.mark.parametrize(
    ("prompt", "used", "cancelled", "wait_s"),
    [(60, 180, False, 180), (None, 180, False, 180), (60, 0, False, 0), (60, 0, True, 60), (30, 40, True, 40)],
)
def test_a_request_pays_in_the_end_for_what_it_used(clock, prompt, used, cancelled, wait_s):
    limits = TenantLimits(settings_with(tokens_per_minute=60), clock)
    grant = limits.admit("a", prompt)
    grant.settle(used, cancelled)
    grant.settle(used, cancelled)
    if wait_s:
        assert refusal_of(limits.admit, "a", 60).headers["retry-after"] == str(wait_s)
    else:
        limits.admit("a", 60)


def test_an_idle_tenant_saves_up_one_minute_and_new_settings_refill_nothing(clock):
    limits = TenantLimits(settings_with(requests_per_minute=10), clock)
    clock.now = 3600
    assert admitted(limits) == 10
    for per_minute, more in ((10, 0), (15, 5), (2, 0), (None, 1000)):
        limits.configure(settings_with(requests_per_minute=per_minute))
        assert admitted(limits) == more


async def test_gateways_share_a_limit_and_a_new_one_learns_what_is_left(clock):
    feed = EmbeddedFeed()

    def start(name, limits=None):
        routers = Routers(name, feed, "cache_aware", always_restore=False)
        limits = limits or TenantLimits(settings_with(requests_per_minute=60), clock)
        limits.share_through(routers)
        return limits, routers

    async def exchange(*gateways):
        for _, routers in gateways:
            publishing = asyncio.create_task(routers.publisher.run())
            await routers.publisher.sync()
            publishing.cancel()
        for _, routers in gateways:
            await routers.mirror.step()

    one, other = start("one"), start("other")
    assert admitted(one[0], tries=40) + admitted(other[0], tries=30) == 70  # neither has heard of the other's
    await exchange(one, other)
    await exchange(one, other)
    clock.now = 15
    assert admitted(one[0]) == 5
    late = start("late")
    await exchange(one, other, late)
    assert admitted(other[0]) == admitted(late[0]) == 0

    feed = EmbeddedFeed()  # the reports of its spending have expired, and it is only refused
    one = start("one", one[0])
    refusal_of(one[0].admit, "a", 1)
    latest = start("latest")
    await exchange(one, latest)
    assert admitted(latest[0]) == 0


def test_a_tenant_may_use_its_models_by_any_name_and_only_the_adapters_that_it_lists():
    limits = TenantLimits(settings_with(models=["large", "sql"]))
    names = ["first", "big", "large", "sql", "law", "absent"]
    assert [name for name in names if limits.may_use("a", name)] == ["big", "large", "sql"]
    assert all(limits.may_use(tenant, name) for tenant in ("b", "default") for name in names)
    limits.require_model("a", "big", "first")
    for name in ("first", "law", "", None):
        assert refusal_of(limits.require_model, "a", name, "first").status == 404
    limits.require_model("a", None, "big")


def test_the_replica_learns_the_tenant_and_its_priority_from_the_gateway_and_not_from_the_client():
    limits = TenantLimits(settings_with(priority=-3, low_latency=False, shares_with="b"))
    call = Call("POST", "/v1/completions", [(SHARE_HEADER, b'["b",100,true]')], b"", tenant="b")
    assert share_of(limits.admit("a", 1).mark(call)) == Share("a", -3, low_latency=False)
    assert share_of(call._replace(headers=[])) == share_of(call._replace(headers=[(SHARE_HEADER, b"7")])) == Share("b")
