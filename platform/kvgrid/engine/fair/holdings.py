"""Decides who gives way when an engine has no sequence or no KV blocks left for a request."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from vllm.v1.request import Request

from kvgrid.engine.fair.accounts import Account


class Holding(NamedTuple):
    """Some running requests, and their length. It also describes what an engine can hold."""

    requests: int
    tokens: int

    @classmethod
    def of(cls, account: Account) -> "Holding":
        return cls(len(account.running), account.running_tokens)

    def plus(self, request: Request) -> "Holding":
        return Holding(self.requests + 1, self.tokens + request.num_tokens)

    def minus(self, request: Request) -> "Holding":
        return Holding(self.requests - 1, self.tokens - request.num_tokens)

    def share_of(self, capacity: "Holding") -> float:
        """The larger of its two shares."""
        return max(self.requests / capacity.requests, self.tokens / capacity.tokens)


def standing(account: Account, capacity: Holding) -> tuple[int, float]:
    """The account with the highest is the first to give way."""
    return -account.share.priority, Holding.of(account).share_of(capacity)


def choose_to_preempt(
    claimant: Account,
    claimed: Holding,
    accounts: Iterable[Account],
    capacity: Holding,
    least_loss: Callable[[Account], Request | None],
) -> Request | None:
    """A request that must give way, so that the `claimant` can hold `claimed`. None if it has to wait.

    A tenant gives way to one of its own priority only if it then still holds as much. So two tenants never take the
    same room from each other in turn.
    """
    claim = (-claimant.share.priority, claimed.share_of(capacity))
    others = [account for account in accounts if account is not claimant and standing(account, capacity) > claim]
    for account in sorted(others, key=lambda account: standing(account, capacity), reverse=True):
        request = least_loss(account)
        if request is None:
            continue
        share_afterwards = Holding.of(account).minus(request).share_of(capacity)
        if (-account.share.priority, share_afterwards) >= claim:
            return request
    return None
