"""Turns a study into the requests to send at one level of load."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path
from random import Random
from typing import NamedTuple

from kvgrid.tools.bench import generators
from kvgrid.tools.bench.study import Study
from kvgrid.tools.traces.reader import Trace
from kvgrid.tools.traces.request import Request, seed_of
from kvgrid.tools.traces.session import Session, interleave, with_new_content
from kvgrid_cache.types.errors import SetupError

DEFAULT_DURATION_S = 120.0
_DEFAULT_DOCUMENT_TOKENS = 100_000
_DEFAULT_UNIQUE_TOKENS = 1024
_DEFAULT_OUTPUT_TOKENS = 128
_SLOTS_PER_BACK_TO_BACK = 8
_STEADY_STREAM = -1
"""Each agent lane draws its sessions from a random stream of its own. The back-to-back lanes have 0, 1 and so on."""
_ROUNDING_TOKENS = 2
"""Scaling may round both the prompt and the output up."""
_MAX_TOO_LONG = 100
"""After so many generated requests or sessions that do not fit the context, a workload gives up."""


class Lane(NamedTuple):
    """A stream of requests that is sent independently of the other lanes."""

    name: str
    requests: Iterator[Request]
    slots: int | None
    """The number of requests in flight at once. With None, each request is sent at its `at_s`."""


class Schedule(NamedTuple):
    """The requests of one run, and its limits. Its lanes can be read only once."""

    lanes: list[Lane]
    warm_up: list[Lane]
    """These are sent first, and are not measured."""
    warm_up_requests: int
    requests: int | None
    duration_s: float | None


class _Phases(NamedTuple):
    """The requests that warm the cache up, and the lanes that are measured after them."""

    warm_up: list[Request]
    lanes: list[Lane]


class Workload:
    """Makes a study's schedules. The same study always gives the same requests."""

    def __init__(self, study: Study) -> None:
        """Reads the whole trace, so that a bad row shows before any server starts."""
        self._study = study
        self._trace: Trace | None = None
        self._trace_sessions: list[Session] = []
        self._max_tokens: int | None = None
        """The context of the last schedule, in tokens before scaling."""
        self.left_out = 0
        """The number of the trace's requests that did not fit the context of the last schedule."""
        if study.trace:
            self._trace = Trace(Path(study.trace).expanduser(), study.trace_block_tokens, study.trace_time_unit)
            self._read_trace(self._trace)
        self.notes = self._trace.notes if self._trace else []

    def schedule(self, load: float, context_tokens: int | None) -> Schedule:
        study = self._study
        self._max_tokens = int((context_tokens - _ROUNDING_TOKENS) / study.scale) if context_tokens else None
        self.left_out = 0
        rng = Random(study.seed)
        slots = int(load)
        requests = study.requests
        if study.workload == "agents":
            phases = self._agents(slots)
        elif study.workload == "trace":
            phases = _Phases(warm_up=[], lanes=[self._trace_lane(rng, speed=load)])
        elif study.workload == "chat":
            phases = _Phases(warm_up=[], lanes=[self._chat_lane(rng, slots)])
        elif study.workload == "unique":
            phases = _Phases(warm_up=[], lanes=[self._unique_lane(rng, slots)])
        else:
            phases = self._documents(rng, slots)
            all_questions = study.sessions * study.questions
            requests = min(requests or all_questions, all_questions)

        duration_s = study.duration_s
        replays_trace_once = self._trace is not None and study.workload == "trace"
        if not (duration_s or requests or replays_trace_once):
            duration_s = DEFAULT_DURATION_S
        # No later prompt holds an answer's tokens, so one output token leaves the same hits in the cache.
        warm_up = [request._replace(output_tokens=1) for request in phases.warm_up]
        return Schedule(
            lanes=phases.lanes,
            warm_up=[Lane("warm-up", iter(warm_up), slots)] if warm_up else [],
            warm_up_requests=len(warm_up),
            requests=requests,
            duration_s=duration_s,
        )

    def _read_trace(self, trace: Trace) -> None:
        study = self._study
        if trace.has_sessions != (study.workload == "agents"):
            wanted = "agents" if trace.has_sessions else "trace"
            raise SetupError(f"{study.trace} is for the {wanted} workload, not for {study.workload}.")
        if trace.has_sessions:
            self._trace_sessions = list(trace.sessions())
            requests = sum(map(len, self._trace_sessions))
        else:
            requests = sum(1 for _ in trace.rows())
        if not requests:
            raise SetupError(f"{study.trace} has no requests.")

    def _trace_lane(self, rng: Random, speed: float) -> Lane:
        rows = self._trace.rows() if self._trace else generators.timed_chats(rng, self._study.sessions)
        timed = _retimed(self._skip_too_long(rows), speed)
        return Lane("trace", islice(timed, self._study.requests), slots=None)

    def _chat_lane(self, rng: Random, slots: int) -> Lane:
        sessions = self._cut_to_context(generators.chat_sessions(rng))
        turns = interleave(sessions, self._study.sessions, rng)
        return Lane("chat", islice(turns, self._study.requests), slots)

    def _unique_lane(self, rng: Random, slots: int) -> Lane:
        study = self._study
        requests = generators.unique_requests(
            rng,
            prompt_tokens=study.prompt_tokens or _DEFAULT_UNIQUE_TOKENS,
            output_tokens=study.output_tokens or _DEFAULT_OUTPUT_TOKENS,
        )
        return Lane("unique", islice(self._refuse_too_long(requests), study.requests), slots)

    def _documents(self, rng: Random, slots: int) -> _Phases:
        """One question on each document warms up. Then all the other questions follow, shuffled."""
        study = self._study
        warm_up = []
        measured = []
        for _ in range(study.sessions):
            questions = generators.document_questions(
                rng,
                longest=study.prompt_tokens or _DEFAULT_DOCUMENT_TOKENS,
                output_tokens=study.output_tokens or _DEFAULT_OUTPUT_TOKENS,
            )
            first, *others = islice(self._refuse_too_long(questions), 1 + study.questions)
            warm_up.append(first)
            measured += others
        rng.shuffle(measured)
        return _Phases(warm_up, [Lane("documents", iter(measured[: study.requests]), slots)])

    def _agents(self, slots: int) -> _Phases:
        """The steady slots go round the active sessions. A back-to-back slot stays with one, whose prefix is warm."""
        study = self._study
        back_to_back_slots = slots // _SLOTS_PER_BACK_TO_BACK if study.back_to_back is None else study.back_to_back
        requests_per_slot = None
        steady_requests = None
        if study.requests:
            requests_per_slot = study.requests // slots
            steady_requests = study.requests - back_to_back_slots * requests_per_slot

        steady_turns = self._agent_turns(_STEADY_STREAM, active=study.sessions)
        warm_up = list(islice(steady_turns, study.warm_turns * study.sessions))
        lanes = [Lane("steady", islice(steady_turns, steady_requests), slots - back_to_back_slots)]
        for stream in range(back_to_back_slots):
            turns = self._agent_turns(stream, active=1)
            warm_up += islice(turns, study.warm_turns)
            lanes.append(Lane("back-to-back", islice(turns, requests_per_slot), slots=1))
        return _Phases(warm_up, lanes)

    def _agent_turns(self, stream: int, active: int) -> Iterator[Request]:
        sessions = self._agent_sessions(stream)
        if self._study.join_midway:
            # A server that has run for a while has sessions of every age.
            rng = Random(seed_of(self._study.seed, stream, active))
            first_sessions = [list(session) for session in islice(sessions, active)]
            joined_midway = [turns[rng.randrange(len(turns)) :] for turns in first_sessions]
            sessions = chain(joined_midway, sessions)
        return interleave(sessions, active)

    def _agent_sessions(self, stream: int) -> Iterator[Iterable[Request]]:
        """An endless stream. A trace's sessions are used again and again, each time with new content."""
        rng = Random(seed_of(self._study.seed, stream))
        if self._trace is None:
            generated = self._cut_to_context(generators.agent_sessions(rng))
            return (with_new_content(session, seed_of(stream)) for session in generated)
        shortened = [session.within(self._max_tokens) for session in self._trace_sessions]
        usable = [session for session in shortened if len(session)]
        self.left_out = sum(map(len, self._trace_sessions)) - sum(map(len, usable))
        if not usable:
            raise self._too_long_error()
        return _shuffled_copies(usable, rng, stream)

    def _fits(self, request: Request) -> bool:
        return self._max_tokens is None or request.prompt_tokens + request.output_tokens <= self._max_tokens

    def _skip_too_long(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Counts what it skips in `left_out`, and raises SetupError if no request fits."""
        is_endless = self._trace is None
        any_fits = False
        for request in requests:
            if self._fits(request):
                any_fits = True
                yield request
            else:
                self.left_out += 1
            if is_endless and not any_fits and self.left_out > _MAX_TOO_LONG:
                break
        if not any_fits:
            raise self._too_long_error()

    def _refuse_too_long(self, requests: Iterable[Request]) -> Iterator[Request]:
        for request in requests:
            if not self._fits(request):
                raise self._too_long_error()
            yield request

    def _cut_to_context(self, sessions: Iterable[Session]) -> Iterator[Session]:
        """Ends each session before it outgrows the context, which may leave it empty."""
        empty_in_a_row = 0
        for session in sessions:
            shortened = session.within(self._max_tokens)
            empty_in_a_row = 0 if len(shortened) else empty_in_a_row + 1
            if empty_in_a_row > _MAX_TOO_LONG:
                raise self._too_long_error()
            yield shortened

    def _too_long_error(self) -> SetupError:
        return SetupError(
            f"The requests do not fit the model's context at scale {self._study.scale:g}. Shrink them with --scale."
        )


def _shuffled_copies(sessions: list[Session], rng: Random, stream: int) -> Iterator[Iterable[Request]]:
    for copy_number in count():
        for session in rng.sample(sessions, len(sessions)):
            yield with_new_content(session, seed_of(stream, copy_number))


def _retimed(requests: Iterable[Request], speed: float) -> Iterator[Request]:
    """The requests on a clock that starts at the first of them, and runs `speed` times as fast."""
    start_s = None
    for request in requests:
        if start_s is None:
            start_s = request.at_s
        yield request._replace(at_s=(request.at_s - start_s) / speed)
