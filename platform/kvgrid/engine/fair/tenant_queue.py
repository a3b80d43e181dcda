"""One of the scheduler's queues, with a lane for each tenant."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.request import Request

from kvgrid.engine.fair.accounts import Account


class _Entry(NamedTuple):
    """A request as it was when it joined. A preempted one can still grow, or end, by the tokens that were under way."""

    account: Account
    tokens: int


class TenantQueue(RequestQueue):
    """Each lane is a queue of vLLM's, so the operator's policy and a client's `priority` count within a tenant.

    Between `offer` and `withdraw`, it shows vLLM only the lanes that are open, in the given order. Its length is
    always that of all lanes.
    """

    def __init__(
        self, account_of: Mapping[Request, Account], new_lane: Callable[[], RequestQueue], is_backlog: bool
    ) -> None:
        """With `is_backlog`, it keeps the accounts' `queued_tokens`."""
        self._account_of = account_of
        self._new_lane = new_lane
        self._is_backlog = is_backlog
        self._entries: dict[Request, _Entry] = {}
        self._offered: deque[Account] | None = None
        self._is_open: Callable[[Account], bool] = lambda _: True
        self._peeked: Account | None = None
        """vLLM pops the request that it has peeked at, which may by then have used up its tenant's ration."""
        self.lanes: dict[Account, RequestQueue] = {}

    def offer(self, order: Iterable[Account], is_open: Callable[[Account], bool]) -> None:
        self._offered = deque(account for account in order if account in self.lanes)
        self._is_open = is_open

    def withdraw(self) -> None:
        self._offered = None
        self._peeked = None

    def add_request(self, request: Request) -> None:
        self._enter(request).add_request(request)

    def prepend_request(self, request: Request) -> None:
        self._enter(request).prepend_request(request)

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.prepend_request(request)

    def peek_request(self) -> Request:
        self._peeked = self._first()
        if self._peeked is None:
            raise IndexError("peek from an empty queue")
        return self.lanes[self._peeked].peek_request()

    def pop_request(self) -> Request:
        account = self._peeked if self._peeked in self.lanes else self._first()
        self._peeked = None
        if account is None:
            raise IndexError("pop from an empty queue")
        request = self.lanes[account].pop_request()
        self._leave(account, [request])
        return request

    def remove_request(self, request: Request) -> None:
        self.remove_requests([request])

    def remove_requests(self, requests: Iterable[Request]) -> None:
        by_account: defaultdict[Account, set[Request]] = defaultdict(set)
        for request in requests:
            if request in self._entries:
                by_account[self._entries[request].account].add(request)
        for account, removed in by_account.items():
            self.lanes[account].remove_requests(removed)
            self._leave(account, removed)

    def __bool__(self) -> bool:
        return self._first() is not None

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Request]:
        offered = [account for account in self._offered or () if account in self.lanes]
        return chain.from_iterable(self.lanes[account] for account in dict.fromkeys([*offered, *self.lanes]))

    def _first(self) -> Account | None:
        if self._offered is None:
            return next(iter(self.lanes), None)
        while self._offered:
            account = self._offered[0]
            if account in self.lanes and self._is_open(account):
                return account
            self._offered.popleft()
        return None

    def _enter(self, request: Request) -> RequestQueue:
        account = self._account_of[request]
        tokens = request.num_tokens if self._is_backlog else 0
        self._entries[request] = _Entry(account, tokens)
        account.queued_tokens += tokens
        if account not in self.lanes:
            self.lanes[account] = self._new_lane()
        return self.lanes[account]

    def _leave(self, account: Account, requests: Iterable[Request]) -> None:
        account.queued_tokens -= sum(self._entries.pop(request).tokens for request in requests)
        if not self.lanes[account]:
            del self.lanes[account]
