"""Counts each tenant's requests that have no first token yet, and refuses those beyond the limit."""

import time
from collections import defaultdict
from http import HTTPStatus
from weakref import WeakSet

from kvgrid.config.settings import Settings
from kvgrid.gateway.errors import Refusal


class Permit:
    """One request's place in its tenant's queue. It is released at the first token, or when the request ends."""

    def __init__(self, taken: "WeakSet[Permit]") -> None:
        self.since = time.monotonic()
        """When the request arrived."""
        self._taken = taken
        taken.add(self)

    def release(self) -> None:
        """It may be called more than once."""
        self._taken.discard(self)


class WaitingRoom:
    """Gives each tenant at most `limit` permits at a time.

    It holds the permits weakly, so that a request that is cancelled at any point cannot keep one for good.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._permits: defaultdict[str, WeakSet[Permit]] = defaultdict(WeakSet)

    def __len__(self) -> int:
        return sum(len(permits) for permits in self._permits.values())

    def configure(self, settings: Settings) -> None:
        """Requests that are waiting keep their permits, also beyond a lowered limit."""
        self._limit = settings.limits.queued_requests

    def enter(self, tenant: str) -> Permit:
        """The caller must release the permit. Raises `Refusal` if the tenant has no permit left."""
        if len(self._permits[tenant]) >= self._limit:
            message = f"{self._limit} of your requests are waiting, which is limits.queued_requests. Try again."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message)
        return Permit(self._permits[tenant])
