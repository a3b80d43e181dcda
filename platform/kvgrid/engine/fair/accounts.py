"""The tenants that are active on one engine: in which order they go, and which of them flood it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf

from vllm.v1.request import Request

from kvgrid.engine.fair.costs import Costs
from kvgrid.messages import Share
from kvgrid_cache.policy.shares import ACTIVE_S, RecentUse

_REVIEW_INTERVAL_S = 0.05
_BACKLOG_STEPS = 8
"""Up to so many steps of a tenant's queue count as used already. So a new flood is behind the others at once."""

_MAX_DEMAND = 16
_FLOOD_PRESSURE = 4.0
"""One prompt at a time reaches this after 6 s without a pause, and 16 at a time reach it after 0.25 s."""
_FLOOD_SHARE_OF_ALL = 1 / 5
_FLOOD_SHARE_OF_MOST_USE = 1 / 2
_FLOOD_SHARE_OF_MOST_PRESSURE = 1 / 4

_STEPS_IN_A_PROMPT = 16
"""A new request waits for up to two steps. If each is 1/16 of its own prefill, it loses 1/8 and their fixed cost."""
_NEW_PROMPT_WEIGHT = 0.25


@dataclass(slots=True, eq=False)
class Account:
    """One tenant on one engine."""

    share: Share
    active_at: float = 0.0
    open_requests: int = 0
    running: OrderedDict[Request, None] = field(default_factory=OrderedDict)
    """The first has waited longest for a step."""
    running_tokens: int = 0
    """The length of its running requests, as of the last review."""
    queued_tokens: int = 0
    """The length of its requests that have no blocks yet."""
    usual_prefill: float = 0.0
    """What its recent prompts cost, without their cached tokens."""
    demand: float = 0.0
    """At the last review, its prompts in progress, and the short steps that its decoding needed beyond one."""
    is_throttled: bool = False
    ration: float = 0.0
    """What its prompts may still take of this step: a cost if it is throttled, and otherwise tokens."""
    is_stuck: bool = False
    """It had prompts and a ration, and computed none. Nothing is set aside for it, since others may be in its way."""
    yields_to: Request | None = None
    yields_until: float = 0.0
    """It begins no request until the one for which it was preempted is running, but at most until then."""

    def note_prefill(self, cost: float) -> None:
        weight = _NEW_PROMPT_WEIGHT if self.usual_prefill else 1.0
        self.usual_prefill += weight * (cost - self.usual_prefill)


class Accounts:
    """Ranks tenants by priority, and then by how little of the engine they have lately used.

    A tenant floods if it has kept the engine busy for a while, and uses far more of it than most. While a tenant ahead
    of it wants low latency, the flood and all behind it are throttled: together they get `allowance` of each step.
    """

    def __init__(self, costs: Costs, step_tokens: int, clock: Callable[[], float]) -> None:
        self._costs = costs
        self._max_backlog = _BACKLOG_STEPS * step_tokens
        self._clock = clock
        self._by_tenant: dict[str, Account] = {}
        self._use = RecentUse(clock)
        self._pressure = RecentUse(clock)
        """Each tenant's demand, times the seconds that it lasted."""
        self._reviewed_at = -inf
        self._steps_since_review = 0
        self.busy: dict[Account, None] = {}
        """Those with open requests."""
        self.allowance = inf

    def __len__(self) -> int:
        return len(self._by_tenant)

    def open(self, share: Share) -> Account:
        """For a new request. The caller must `close` it."""
        account = self._by_tenant.get(share.tenant)
        if account is None:
            account = Account(share)
            self._by_tenant[share.tenant] = account
        account.share = share
        account.open_requests += 1
        self.busy[account] = None
        return account

    def close(self, account: Account) -> None:
        account.open_requests -= 1
        account.active_at = self._clock()
        if not account.open_requests:
            account.demand = 0.0
            del self.busy[account]

    def charge(self, account: Account, cost: float) -> None:
        self._use.add(account, cost)

    def ranked(self, accounts: Iterable[Account]) -> list[Account]:
        return sorted(accounts, key=lambda account: (-account.share.priority, self._load(account)))

    def begin_step(self) -> bool:
        """Reviews all tenants now and then, and returns whether it has."""
        self._steps_since_review += 1
        now = self._clock()
        elapsed_s = now - self._reviewed_at
        if elapsed_s < _REVIEW_INTERVAL_S:
            return False
        for account in list(self._by_tenant.values()):
            if account.open_requests:
                self._measure(account, elapsed_s)
            elif now - account.active_at > ACTIVE_S:
                del self._by_tenant[account.share.tenant]
                self._use.forget(account)
                self._pressure.forget(account)
        self._throttle_floods()
        self._reviewed_at = now
        self._steps_since_review = 0
        return True

    def _load(self, account: Account) -> float:
        return self._use.of(account) + min(account.queued_tokens, self._max_backlog)

    def _measure(self, account: Account, elapsed_s: float) -> None:
        """Decoding is charged here for all steps since the last review, which spares the work for each token."""
        contexts = [request.num_computed_tokens for request in account.running if not request.is_prefill_chunk]
        decoding = self._costs.decode(len(contexts), sum(contexts))
        if not account.is_throttled:
            self.charge(account, decoding * self._steps_since_review)
        account.running_tokens = sum(request.num_tokens for request in account.running)
        prompts = account.open_requests - len(contexts)
        demand = min(_MAX_DEMAND, prompts + max(0.0, decoding / self._costs.short_step - 1))
        if account.demand:
            self._pressure.add(account, min(demand, account.demand) * min(elapsed_s, 1.0))
        account.demand = demand

    def _throttle_floods(self) -> None:
        ranked = self.ranked(self._by_tenant.values())
        floods = self._floods(ranked)
        protected: list[Account] = []
        is_throttling = False
        for account in ranked:
            if account in floods and not is_throttling:
                priority = account.share.priority
                ahead = ranked[: ranked.index(account)]
                spared = (other for other in ahead if other not in floods or other.share.priority > priority)
                protected = [other for other in spared if other.share.low_latency]
                is_throttling = bool(protected)
            account.is_throttled = is_throttling
        shortest_prefill = min((account.usual_prefill for account in protected), default=inf)
        self.allowance = max(self._costs.short_step, shortest_prefill / _STEPS_IN_A_PROMPT)

    def _floods(self, accounts: list[Account]) -> set[Account]:
        loads = [self._load(account) for account in accounts]
        pressures = [self._pressure.of(account) for account in accounts]
        min_load = max(sum(loads) * _FLOOD_SHARE_OF_ALL, max(loads, default=0) * _FLOOD_SHARE_OF_MOST_USE)
        min_pressure = max(_FLOOD_PRESSURE, max(pressures, default=0) * _FLOOD_SHARE_OF_MOST_PRESSURE)
        figures = zip(accounts, loads, pressures, strict=True)
        return {account for account, load, pressure in figures if load >= min_load and pressure >= min_pressure}
