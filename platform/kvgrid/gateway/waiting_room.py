"""Counts each tenant's requests that have no first token yet, and refuses those beyond the limit."""

import time
from collections import defaultdict
from http import HTTPStatus
from weakref import WeakSet

from kvgrid.gateway.errors import Refusal


class Seat:
    def __init__(self, taken: "WeakSet[Seat]") -> None:
        self.since, self._taken = time.monotonic(), taken
        taken.add(self)

    def leave(self) -> None:
        self._taken.discard(self)


class WaitingRoom:
    """It holds seats weakly, so a request that is cancelled at any point cannot keep one for good."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seats: defaultdict[str, WeakSet[Seat]] = defaultdict(WeakSet)

    def __len__(self) -> int:
        return sum(map(len, self._seats.values()))

    def enter(self, tenant: str) -> Seat:
        if len(self._seats[tenant]) >= self._limit:
            message = f"{self._limit} of your requests are waiting, which is limits.queued_requests. Try again."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message)
        return Seat(self._seats[tenant])
