"""The routing decision for one try at a request, and the load that it stands for."""

import logging
import time

from kvgrid_router.cost import Prompt
from kvgrid_router.roster import Roster
from kvgrid_router.router import NO_DECISION, Router
from kvgrid_router.serve_adapter import Preference

logger = logging.getLogger("ray.serve")


class Attempt:
    def __init__(self, router: Router, prompt: Prompt, replicas: Roster, failed: set[str], only: str | None) -> None:
        self._router, self._prompt = router, prompt
        self.replica: str | None = None
        candidates = [c for c in replicas.candidates if c.replica not in failed and only in (None, c.replica)]
        try:
            self.decision = router.decide(prompt, router.heard_from(candidates))
        except Exception:
            logger.exception("The router failed, so Serve picks the replica")
            self.decision = NO_DECISION
        ranking = [only] if only else self.decision.ranking
        self.preference = Preference(ranking, strict=only is not None)
        self._booking = router.book(prompt, self.decision, ranking[0]) if ranking else None
        self.queued, self._began = True, time.monotonic()

    def sent_to(self, replica: str) -> None:
        self.replica = replica
        if self._booking is None or self._booking.replica != self.replica:
            self.finished()
            self._booking = self._router.book(self._prompt, self.decision, self.replica)

    def prefilled(self) -> float | None:
        """Returns how far off the prediction was."""
        self.queued, predicted_s = False, self.decision.predicted_s(self.replica or "")
        if self._booking is not None:
            self._router.loads.prefilled(self._booking)
        return None if predicted_s is None else abs(time.monotonic() - self._began - predicted_s)

    def finished(self) -> None:
        if self._booking is not None:
            self._router.loads.finished(self._booking)
            self._booking = None
