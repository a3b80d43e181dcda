"""The requests to plan for, in one order and on one clock."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from random import Random

from kvgrid.tools.bench.study import load_study
from kvgrid.tools.bench.workloads import Lane, Workload
from kvgrid.tools.plan.question import Question
from kvgrid.tools.traces.reader import Trace
from kvgrid.tools.traces.request import Request, reshape
from kvgrid.tools.traces.session import interleave, with_new_content
from kvgrid_cache.types.errors import SetupError

_ACTIVE_SESSIONS = 512


class Traffic:
    def __init__(self, question: Question) -> None:
        self._question, self._scale = question, 1.0
        self.block_tokens = question.chunk_tokens
        """The trace's own, once a request has been read, unless the question or its preset gives one."""
        self.own_requests_per_s: float | None = None
        """Known once all requests have been read, if the trace has times."""
        self._has_clock = False
        if question.preset:
            given = question.model_dump(
                include={"trace", "trace_block_tokens", "sessions", "requests"}, exclude_none=True
            )
            self._study = load_study(question.preset, given)
            self._workload, self._scale = Workload(self._study), self._study.scale
            self.block_tokens = self.block_tokens or self._study.chunk_tokens
        else:
            self._trace = Trace(Path(question.trace or "").expanduser(), question.trace_block_tokens)
            self._has_clock = not self._trace.has_sessions

    @property
    def requests_per_s(self) -> float | None:
        return self._question.requests_per_s or self.own_requests_per_s

    def requests(self, block_tokens: int | None = None) -> Iterator[Request]:
        for request in self._from_preset() if self._question.preset else self._from_trace():
            self.block_tokens = self.block_tokens or request.block_tokens
            yield reshape(request, self._scale, block_tokens or self.block_tokens)

    def arrivals(self, block_tokens: int) -> Iterator[Request]:
        """At `requests_per_s`: on the trace's clock, stretched, or with seeded Poisson times if it has none."""
        rate, rng, at_s, first_s = self.requests_per_s, Random(0), 0.0, None
        if rate is None:
            raise SetupError("This traffic has no times. Give it a rate with --requests-per-s.")
        for request in self.requests(block_tokens):
            first_s = request.at_s if first_s is None else first_s
            if self._has_clock and self.own_requests_per_s:
                at_s = max(at_s, (request.at_s - first_s) * self.own_requests_per_s / rate)
            else:
                at_s += rng.expovariate(rate)
            yield request._replace(at_s=at_s)

    def _from_trace(self) -> Iterator[Request]:
        if self._trace.has_sessions:
            yield from self._from_sessions(self._question.sessions or _ACTIVE_SESSIONS)
            return
        rows, first_s, last_s = 0, float("inf"), 0.0
        for request in islice(self._trace.rows(), self._question.requests):
            rows, first_s, last_s = rows + 1, min(first_s, request.at_s), max(last_s, request.at_s)
            yield request
        self.own_requests_per_s = rows / (last_s - first_s) if last_s > first_s else None

    def _from_sessions(self, active: int) -> Iterator[Request]:
        """The rate is that of a full pool, with each session at its recorded pace, idle hours included.

        A pool that was asked for, and is larger than the trace, is filled up with copies that share nothing.
        """
        sessions = requests = 0
        duration_s = 0.0

        def counted() -> Iterator[Iterable[Request]]:
            nonlocal sessions, requests, duration_s
            for round_ in count():
                missing = (self._question.sessions or 0) - sessions
                if round_ and (missing <= 0 or not sessions):
                    return
                for session in islice(self._trace.sessions(), missing if round_ else None):
                    sessions, requests = sessions + 1, requests + len(session)
                    duration_s += session.duration_s
                    yield with_new_content(session, round_) if round_ else session

        yield from islice(interleave(counted(), active), self._question.requests)
        self.own_requests_per_s = min(active, sessions) * requests / duration_s if duration_s else None

    def _from_preset(self) -> Iterator[Request]:
        """What `kvgrid bench` would send at its first load, if all requests took equally long."""
        study = self._study
        schedule = self._workload.schedule(study.loads[0], study.context_tokens)
        if not schedule.requests:
            raise SetupError(f"{self._question.preset} runs for a time, not for a count. Give one with --requests.")
        for lanes in (schedule.warm_up, schedule.lanes):
            yield from _slot_by_slot(lanes)


def _slot_by_slot(lanes: list[Lane]) -> Iterator[Request]:
    slots = deque(lane.requests for lane in lanes for _ in range(1 if lane.slots is None else lane.slots))
    while slots:
        if request := next(slot := slots.popleft(), None):
            slots.append(slot)
            yield request
