"""Counts each tenant's requests that have no first token yet, and refuses those beyond the limit."""

from collections import defaultdict
from collections.abc import Collection
from http import HTTPStatus
from weakref import WeakSet

from kvgrid import units
from kvgrid.config.settings import Limits, Settings
from kvgrid.gateway.errors import Refusal

_MIN_WEIGHED_BYTES = 256 << 10
"""Only a body this long is checked against `limits.queued_bytes`, since the check adds up the whole queue."""


class Permit:
    """One request's place in its tenant's queue. It is released at the first token, or when the request ends."""

    def __init__(self, taken: "WeakSet[Permit]", since: float, body_bytes: int) -> None:
        self.since = since
        """When the request arrived."""
        self.body_bytes = body_bytes
        self._taken = taken
        taken.add(self)

    def release(self) -> None:
        """It may be called more than once."""
        self._taken.discard(self)


class WaitingRoom:
    """Gives each tenant permits for at most `limits.queued_requests` and `limits.queued_bytes` at a time.

    It holds the permits weakly, so that a request that is cancelled at any point cannot keep one for good.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._permits: defaultdict[str, WeakSet[Permit]] = defaultdict(WeakSet)

    def __len__(self) -> int:
        return sum(len(permits) for permits in self._permits.values())

    def configure(self, settings: Settings) -> None:
        """Requests that are waiting keep their permits, also beyond a lowered limit."""
        self._limits = settings.limits

    def require_room(self, tenant: str, body_bytes: int = 0) -> None:
        """Raises `Refusal` if the tenant has no permit left for such a body."""
        permits = self._permits[tenant]
        if len(permits) >= self._limits.queued_requests:
            problem = f"{self._limits.queued_requests} of your requests are waiting, which is limits.queued_requests."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, f"{problem} Try again.")
        self._require_bytes(body_bytes, permits)

    def enter(self, tenant: str, since: float, body_bytes: int) -> Permit:
        """Like `require_room`. The caller must release the permit."""
        self.require_room(tenant, body_bytes)
        return Permit(self._permits[tenant], since, body_bytes)

    def resize(self, tenant: str, permit: Permit, body_bytes: int) -> None:
        """For a body that has been joined with its stored conversation. Raises `Refusal` if it no longer fits."""
        self._require_bytes(body_bytes, [other for other in self._permits[tenant] if other is not permit])
        permit.body_bytes = body_bytes

    def _require_bytes(self, body_bytes: int, others: Collection[Permit]) -> None:
        if body_bytes < _MIN_WEIGHED_BYTES or not others:
            return
        if body_bytes + sum(permit.body_bytes for permit in others) > self._limits.queued_bytes:
            problem = f"Your waiting requests exceed limits.queued_bytes, {units.size(self._limits.queued_bytes)}."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, f"{problem} Try again.")
