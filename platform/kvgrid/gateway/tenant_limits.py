"""What each tenant may use: which models, how many requests and tokens a minute, and at which priority."""

import math
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import NamedTuple

from kvgrid.config.settings import Settings, TenantSettings
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.token_bucket import TokenBucket
from kvgrid.messages import Call, Share, with_share
from kvgrid_cache.index.feed import SpendingByTenant
from kvgrid_router.routers import Routers

_REQUESTS = "requests"
_TOKENS = "tokens"
_MS_PER_S = 1000
_LEAST_COST = {_REQUESTS: 1, _TOKENS: 1}


class _Tenant(NamedTuple):
    """One tenant's limits."""

    share: Share
    models: frozenset[str] | None
    """Every name that it may ask for. None allows all."""
    buckets: dict[str, TokenBucket]
    """By unit, for the limits that it has."""


class Grant:
    """A request that is within its tenant's limits. Its prompt has been charged, and `settle` charges the rest."""

    def __init__(self, share: Share, headers: Mapping[str, str], charged: int, charge: Callable[[int], None]) -> None:
        self.headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        """For the answer. They say what is left of each limit."""
        self._share = share
        self._charged = charged
        self._charge = charge

    def mark(self, call: Call) -> Call:
        """Tells the replica whose request this is."""
        return with_share(call, self._share)

    def settle(self, used_tokens: int, cancelled: bool = False) -> None:
        """Call it at the request's end. A cancelled request pays for its prompt, which the engine may have begun."""
        if cancelled:
            used_tokens = max(used_tokens, self._charged)
        self._charge(used_tokens - self._charged)
        self._charged = used_tokens


class TenantLimits:
    """Admits requests from memory alone. Every method that refuses a request raises `Refusal`."""

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._tenants: dict[str, _Tenant] = {}
        self._unreported: set[str] = set()
        self._on_spent: Callable[[], None] = lambda: None
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """A limit that stays keeps what has been spent of it."""
        all_names = {name: model.names for model in settings.models for name in model.names}
        tenants = {}
        for name, tenant in settings.tenants.items():
            models = None
            if tenant.models is not None:  # a name that no model has is an adapter's
                models = frozenset(each for listed in tenant.models for each in all_names.get(listed, [listed]))
            share = Share(name, tenant.priority, tenant.low_latency)
            tenants[name] = _Tenant(share, models, self._buckets_for(name, tenant))
        self._tenants = tenants

    def share_through(self, routers: Routers) -> None:
        """Tells the other gateways what tenants spend here, and counts what they spend there."""
        routers.take_spending = self._take_spending
        routers.on_spending = self._learn
        self._on_spent = routers.tell_others

    def may_use(self, tenant: str, model: str) -> bool:
        models = self._of(tenant).models
        return models is None or model in models

    def require_model(self, tenant: str, model: str | None, default: str) -> None:
        """`default` answers a request that names no model. A forbidden model reads as one that does not exist."""
        if self.may_use(tenant, model or default):
            return
        problem = f"The model `{model}` does not exist, or is not for you." if model else "The request names no model."
        raise Refusal(HTTPStatus.NOT_FOUND, f"{problem} GET /v1/models lists those that {tenant} may use.")

    def check_rate(self, tenant: str) -> None:
        """Refuses a request before its body is read, unless the time to wait depends on its tokens."""
        buckets = self._of(tenant).buckets
        if _TOKENS not in buckets:
            self._require_room(tenant, _LEAST_COST)

    def admit(self, tenant: str, prompt_tokens: int | None, estimate: int = 0) -> Grant:
        """Charges one request and its prompt. One that the gateway has not tokenised pays `estimate` until its end."""
        limits = self._of(tenant)
        if prompt_tokens is None and _TOKENS in limits.buckets:
            prompt_tokens = min(estimate, limits.buckets[_TOKENS].per_minute)  # a guess must not refuse it for good
        cost = {_REQUESTS: 1, _TOKENS: prompt_tokens or _LEAST_COST[_TOKENS]}
        self._require_room(tenant, cost)
        for unit, amount in cost.items():
            self._spend(tenant, unit, amount)
        headers = _headers(limits.buckets)
        return Grant(limits.share, headers, cost[_TOKENS], lambda tokens: self._spend(tenant, _TOKENS, tokens))

    def _of(self, tenant: str) -> _Tenant:
        return self._tenants.get(tenant) or _Tenant(Share(tenant), models=None, buckets={})

    def _require_room(self, tenant: str, cost: Mapping[str, int]) -> None:
        refusal = _refusal(tenant, self._of(tenant).buckets, cost)
        if refusal is not None:
            self._unreported.add(tenant)  # a gateway that has just started must hear of its debt
            raise refusal

    def _buckets_for(self, name: str, tenant: TenantSettings) -> dict[str, TokenBucket]:
        earlier = self._of(name).buckets
        buckets = {}
        for unit, per_minute in ((_REQUESTS, tenant.requests_per_minute), (_TOKENS, tenant.tokens_per_minute)):
            if per_minute is not None:
                buckets[unit] = earlier.get(unit) or TokenBucket(per_minute, self._clock)
                buckets[unit].resize(per_minute)
        return buckets

    def _spend(self, tenant: str, unit: str, amount: int) -> None:
        bucket = self._of(tenant).buckets.get(unit)
        if bucket is not None and amount:
            bucket.spend(amount)
            self._unreported.add(tenant)
            self._on_spent()

    def _take_spending(self) -> SpendingByTenant:
        spending: SpendingByTenant = {}
        for tenant in self._unreported:
            spending[tenant] = {unit: bucket.take_report() for unit, bucket in self._of(tenant).buckets.items()}
        self._unreported.clear()
        return spending

    def _learn(self, spending: SpendingByTenant) -> None:
        for tenant, reports in spending.items():
            for unit, bucket in self._of(tenant).buckets.items():
                if unit in reports:
                    bucket.learn(reports[unit])


def _refusal(tenant: str, buckets: Mapping[str, TokenBucket], cost: Mapping[str, int]) -> Refusal | None:
    if not buckets:
        return None
    tokens = buckets.get(_TOKENS)
    if tokens is not None and cost[_TOKENS] > tokens.per_minute:
        message = (
            f"This prompt has {cost[_TOKENS]:,} tokens, and tenants.{tenant}.tokens_per_minute is "
            f"{tokens.per_minute:,}, so waiting would not help. Shorten the prompt, or have the limit raised."
        )
        return Refusal(HTTPStatus.BAD_REQUEST, message, _headers(buckets))
    wait_s, unit = max((bucket.wait_s(cost[unit]), unit) for unit, bucket in buckets.items())
    wait_ms = round(wait_s * _MS_PER_S)
    if wait_ms:
        whole_s = math.ceil(wait_ms / _MS_PER_S)
        limit = buckets[unit].per_minute
        message = f"Rate limit reached: tenants.{tenant}.{unit}_per_minute is {limit:,}. Try again in {whole_s} s."
        retry = {"retry-after": str(whole_s), "retry-after-ms": str(wait_ms)}
        return Refusal(HTTPStatus.TOO_MANY_REQUESTS, message, _headers(buckets) | retry)
    return None


def _headers(buckets: Mapping[str, TokenBucket]) -> dict[str, str]:
    """OpenAI's and Anthropic's names for each limit, for what is left of it, and for when it will be whole again."""
    headers = {}
    for unit, bucket in buckets.items():
        limit = str(bucket.per_minute)
        remaining = str(max(0, math.floor(bucket.level)))
        full_in_s = math.ceil(bucket.wait_s(bucket.per_minute))
        full_at = datetime.now(UTC) + timedelta(seconds=full_in_s)
        headers[f"x-ratelimit-limit-{unit}"] = limit
        headers[f"x-ratelimit-remaining-{unit}"] = remaining
        headers[f"x-ratelimit-reset-{unit}"] = f"{full_in_s}s"
        headers[f"anthropic-ratelimit-{unit}-limit"] = limit
        headers[f"anthropic-ratelimit-{unit}-remaining"] = remaining
        headers[f"anthropic-ratelimit-{unit}-reset"] = full_at.strftime("%Y-%m-%dT%H:%M:%SZ")
    return headers
