"""How much of the replicas' queues a tenant's request would really wait for."""

from dataclasses import dataclass

from kvgrid.messages import Share

_MIN_FLOOD_REQUESTS = 4


@dataclass(slots=True)
class _Backlog:
    """One tenant's requests that have no first token yet, and their predicted work."""

    share: Share
    requests: int = 0
    work_s: float = 0.0


class TenantBacklogs:
    """Engines let a request pass another tenant's flood, so the router must not send it away from its cache for that.

    It counts one model's requests at one gateway, and takes those to be typical of all gateways.
    """

    def __init__(self) -> None:
        self._by_tenant: dict[str, _Backlog] = {}
        self._longest: _Backlog | None = None
        self._work_s = 0.0

    def add(self, share: Share, work_s: float) -> None:
        """The caller must `remove` it."""
        backlog = self._by_tenant.setdefault(share.tenant, _Backlog(share))
        backlog.share = share
        backlog.requests += 1
        backlog.work_s += work_s
        self._work_s += work_s
        if self._longest is None or backlog.work_s > self._longest.work_s:
            self._longest = backlog

    def remove(self, share: Share, work_s: float) -> None:
        backlog = self._by_tenant[share.tenant]
        backlog.requests -= 1
        backlog.work_s -= work_s
        self._work_s -= work_s
        if not backlog.requests:
            del self._by_tenant[share.tenant]

    def queue_share(self, share: Share) -> float:
        """From 0 to 1. Of the longest backlog, a tenant waits only for as much as it has queued itself."""
        longest = self._longest
        if longest is None or longest.requests < _MIN_FLOOD_REQUESTS or longest.share.priority > share.priority:
            return 1.0
        own = self._by_tenant.get(share.tenant)
        passed_s = longest.work_s - (own.work_s if own else 0.0)
        if passed_s <= 0:
            return 1.0
        return 1 - passed_s / max(passed_s, self._work_s)
