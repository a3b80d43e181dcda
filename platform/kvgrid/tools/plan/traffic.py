"""The requests to plan for, in one order and on one clock."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from math import inf
from pathlib import Path
from random import Random

from kvgrid.tools.bench.study import load_study
from kvgrid.tools.bench.workloads import Lane, Workload
from kvgrid.tools.plan.options import PlanOptions
from kvgrid.tools.traces.reader import Trace
from kvgrid.tools.traces.request import Request, reshape
from kvgrid.tools.traces.session import Session, interleave, with_new_content
from kvgrid_cache.types.errors import SetupError

_DEFAULT_ACTIVE_SESSIONS = 512
_PRESET_OVERRIDES = {"trace", "trace_block_tokens", "trace_time_unit", "sessions", "requests"}


@dataclass(slots=True)
class _SessionTotals:
    """Sums over the sessions that have been started, from which their request rate follows."""

    sessions: int = 0
    requests: int = 0
    duration_s: float = 0.0

    def add(self, session: Session) -> None:
        self.sessions += 1
        self.requests += len(session)
        self.duration_s += session.duration_s

    def requests_per_s(self, active: int) -> float | None:
        """The rate of `active` sessions at once, each at its recorded pace, idle hours included."""
        if not self.duration_s:
            return None
        return min(active, self.sessions) * self.requests / self.duration_s


class Traffic:
    """Gives the requests of the trace or the preset that the options name. It can be read many times."""

    def __init__(self, options: PlanOptions) -> None:
        self._options = options
        self.block_tokens = options.chunk_tokens
        """The block size that the options or their preset give. Otherwise the trace's, once a request has been read."""
        self._recorded_requests_per_s: float | None = None
        """Known once all requests have been read, if the trace has times."""
        if options.preset:
            overrides = options.model_dump(include=_PRESET_OVERRIDES, exclude_none=True)
            self._study = load_study(options.preset, overrides)
            self._workload = Workload(self._study)
            self.notes = self._workload.notes
            self._scale = self._study.scale
            self._has_clock = False
            self.block_tokens = self.block_tokens or self._study.chunk_tokens
        else:
            path = Path(options.trace or "").expanduser()
            self._trace = Trace(path, options.trace_block_tokens, options.trace_time_unit)
            self.notes = self._trace.notes
            self._scale = 1.0
            self._has_clock = not self._trace.has_sessions

    @property
    def requests_per_s(self) -> float | None:
        return self._options.requests_per_s or self._recorded_requests_per_s

    def requests(self, block_tokens: int | None = None) -> Iterator[Request]:
        for request in self._unscaled_requests():
            self.block_tokens = self.block_tokens or request.block_tokens
            yield reshape(request, self._scale, block_tokens or self.block_tokens)

    def arrivals(self, block_tokens: int) -> Iterator[Request]:
        """The requests, timed to arrive at `requests_per_s`.

        A trace's own clock is stretched to that rate. Traffic with no clock gets seeded Poisson times.
        """
        rate = self.requests_per_s
        if rate is None:
            raise SetupError("This traffic has no times. Give it a rate with --requests-per-s.")
        rng = Random(0)
        at_s = 0.0
        first_s = None
        for request in self.requests(block_tokens):
            if first_s is None:
                first_s = request.at_s
            if self._has_clock and self._recorded_requests_per_s:
                stretched_s = (request.at_s - first_s) * self._recorded_requests_per_s / rate
                at_s = max(at_s, stretched_s)
            else:
                at_s += rng.expovariate(rate)
            yield request._replace(at_s=at_s)

    def _unscaled_requests(self) -> Iterator[Request]:
        if self._options.preset:
            return self._from_preset()
        if self._trace.has_sessions:
            return self._from_sessions()
        return self._from_rows()

    def _from_rows(self) -> Iterator[Request]:
        rows = 0
        first_s = inf
        last_s = 0.0
        for request in islice(self._trace.rows(), self._options.requests):
            rows += 1
            first_s = min(first_s, request.at_s)
            last_s = max(last_s, request.at_s)
            yield request
        self._recorded_requests_per_s = rows / (last_s - first_s) if last_s > first_s else None

    def _from_sessions(self) -> Iterator[Request]:
        active = self._options.sessions or _DEFAULT_ACTIVE_SESSIONS
        totals = _SessionTotals()
        yield from islice(interleave(self._sessions(totals), active), self._options.requests)
        self._recorded_requests_per_s = totals.requests_per_s(active)

    def _sessions(self, totals: _SessionTotals) -> Iterator[Iterable[Request]]:
        """The trace's sessions. If `--sessions` asks for more than it has, copies that share nothing follow."""
        for session in self._trace.sessions():
            totals.add(session)
            yield session
        for copy_number in count(1):
            missing = (self._options.sessions or 0) - totals.sessions
            if missing <= 0 or not totals.sessions:
                return
            for session in islice(self._trace.sessions(), missing):
                totals.add(session)
                yield with_new_content(session, seed=copy_number)

    def _from_preset(self) -> Iterator[Request]:
        """What `kvgrid bench` would send at its first load, if all requests took equally long."""
        schedule = self._workload.schedule(self._study.loads[0], self._study.context_tokens)
        if not schedule.requests:
            raise SetupError(f"{self._options.preset} runs for a time, not for a count. Give one with --requests.")
        yield from _round_robin_over_slots(schedule.warm_up)
        yield from _round_robin_over_slots(schedule.lanes)


def _round_robin_over_slots(lanes: list[Lane]) -> Iterator[Request]:
    """In each round, a lane gives one request for each of its slots. A lane that runs on a clock has one slot."""
    slots: deque[Iterator[Request]] = deque()
    for lane in lanes:
        slot_count = 1 if lane.slots is None else lane.slots
        slots.extend([lane.requests] * slot_count)
    while slots:
        slot = slots.popleft()
        request = next(slot, None)
        if request is not None:
            slots.append(slot)
            yield request
