"""The routing decision for one try at a request, and the load that it stands for."""

import logging
import time
from collections.abc import Sequence

from kvgrid.gateway.tenant_backlogs import TenantBacklogs
from kvgrid.messages import Share
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.router import NO_DECISION, Router
from kvgrid_router.serve_adapter import Preference

_NOBODY = Share(tenant="")
logger = logging.getLogger("ray.serve")


class Attempt:
    """One try at a request. It counts as load on its replica until the caller calls `finished`."""

    def __init__(
        self,
        router: Router,
        prompt: Prompt,
        candidates: Sequence[Candidate],
        only: str | None,
        backlogs: TenantBacklogs | None = None,
        share: Share = _NOBODY,
    ) -> None:
        """Orders the `candidates`. With `only`, they are that replica's ranks, and Serve may choose no other.

        `backlogs` is None if the engines do not tell tenants apart.
        """
        self._router = router
        self._prompt = prompt
        queue_share = backlogs.queue_share(share) if backlogs else 1.0
        try:
            self.decision = router.decide(prompt, router.heard_from(candidates), queue_share=queue_share)
        except Exception:
            logger.exception("The router failed, so Serve picks the replica")
            self.decision = NO_DECISION
        ranking = self.decision.ranking or ([only] if only else [])
        self.preference = Preference(ranking, strict=only is not None)
        self._booking = router.book(prompt, self.decision, ranking[0]) if ranking else None
        self._backlogs = backlogs
        self._share = share
        self._work_s = self._booking.work_s if self._booking else 0.0
        if backlogs is not None:
            backlogs.add(share, self._work_s)
        self._began = time.monotonic()
        self.replica: str | None = None
        """Where the request was sent."""
        self.queued = True
        """True until the first token."""

    def sent_to(self, replica: str) -> None:
        """Moves the load to `replica`, if that is not the router's first choice."""
        self.replica = replica
        if self._booking is None or self._booking.replica != replica:
            self._unbook()
            self._booking = self._router.book(self._prompt, self.decision, replica)

    def prefilled(self) -> float | None:
        """Call it at the first token. Returns by how many seconds the router's prediction was off, if it made one."""
        self.queued = False
        self._leave_backlog()
        if self._booking is not None:
            self._router.loads.prefilled(self._booking)
        predicted_s = self.decision.predicted_s(self.replica or "")
        if predicted_s is None:
            return None
        return abs(time.monotonic() - self._began - predicted_s)

    def finished(self) -> None:
        self._leave_backlog()
        self._unbook()

    def _leave_backlog(self) -> None:
        if self._backlogs is not None:
            self._backlogs.remove(self._share, self._work_s)
            self._backlogs = None

    def _unbook(self) -> None:
        if self._booking is not None:
            self._router.loads.finished(self._booking)
            self._booking = None
