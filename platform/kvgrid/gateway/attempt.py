"""The routing decision for one try at a request, and the load that it stands for."""

import logging
import time
from collections.abc import Sequence

from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.router import NO_DECISION, Router
from kvgrid_router.serve_adapter import Preference

logger = logging.getLogger("ray.serve")


class Attempt:
    """One try at a request. It counts as load on its replica until the caller calls `finished`."""

    def __init__(self, router: Router, prompt: Prompt, candidates: Sequence[Candidate], only: str | None) -> None:
        """Orders the `candidates`. With `only`, they are that replica's ranks, and Serve may choose no other."""
        self._router = router
        self._prompt = prompt
        try:
            self.decision = router.decide(prompt, router.heard_from(candidates))
        except Exception:
            logger.exception("The router failed, so Serve picks the replica")
            self.decision = NO_DECISION
        ranking = self.decision.ranking or ([only] if only else [])
        self.preference = Preference(ranking, strict=only is not None)
        self._booking = router.book(prompt, self.decision, ranking[0]) if ranking else None
        self._began = time.monotonic()
        self.replica: str | None = None
        """Where the request was sent."""
        self.queued = True
        """True until the first token."""

    def sent_to(self, replica: str) -> None:
        """Moves the load to `replica`, if that is not the router's first choice."""
        self.replica = replica
        if self._booking is None or self._booking.replica != replica:
            self.finished()
            self._booking = self._router.book(self._prompt, self.decision, replica)

    def prefilled(self) -> float | None:
        """Call it at the first token. Returns by how many seconds the router's prediction was off, if it made one."""
        self.queued = False
        if self._booking is not None:
            self._router.loads.prefilled(self._booking)
        predicted_s = self.decision.predicted_s(self.replica or "")
        if predicted_s is None:
            return None
        return abs(time.monotonic() - self._began - predicted_s)

    def finished(self) -> None:
        if self._booking is not None:
            self._router.loads.finished(self._booking)
            self._booking = None
