"""Turns a study into the requests to send at one level of load. The same study always gives the same requests."""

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
_SLOTS_PER_BACK_TO_BACK = 8
_ROUNDING_TOKENS = 2
_MAX_MISFITS = 100


class Lane(NamedTuple):
    name: str
    requests: Iterator[Request]
    slots: int | None
    """How many are in flight at once. With None, each is sent at its `at_s`."""


class Schedule(NamedTuple):
    lanes: list[Lane]
    warm_up: list[Lane]
    """Sent first, and not measured."""
    warm_up_requests: int
    requests: int | None
    duration_s: float | None


class Workload:
    def __init__(self, study: Study) -> None:
        """Reads the whole trace, so that a bad row shows before any server starts."""
        self._study = study
        self._trace = Trace(Path(study.trace).expanduser(), study.trace_block_tokens) if study.trace else None
        self._sessions: list[Session] = []
        self._longest: int | None = None
        self.left_out = 0
        """Requests of the last schedule's trace that do not fit the context."""
        if self._trace is None:
            return
        if self._trace.has_sessions != (study.workload == "agents"):
            wanted = "agents" if self._trace.has_sessions else "trace"
            raise SetupError(f"{study.trace} is for the {wanted} workload, not for {study.workload}.")
        self._sessions = list(self._trace.sessions()) if self._trace.has_sessions else []
        if not (any(self._sessions) if self._trace.has_sessions else sum(1 for _ in self._trace.rows())):
            raise SetupError(f"{study.trace} has no requests.")

    def schedule(self, load: float, context_tokens: int | None) -> Schedule:
        study, rng = self._study, Random(self._study.seed)
        self._longest = context_tokens and int((context_tokens - _ROUNDING_TOKENS) / study.scale)
        self.left_out = 0
        requests = study.requests
        slots = int(load)
        warm_up: list[Request] = []
        if study.workload == "agents":
            warm_up, lanes = self._agents(slots)
        elif study.workload == "trace":
            rows = self._trace.rows() if self._trace else generators.timed_chats(rng, study.sessions)
            lanes = [Lane("trace", islice(_from_zero(self._fitting(rows), load), requests), None)]
        elif study.workload == "chat":
            turns = interleave(self._cut(generators.chat_sessions(rng)), study.sessions, rng)
            lanes = [Lane("chat", islice(turns, requests), slots)]
        elif study.workload == "unique":
            prompts = generators.unique_requests(rng, study.prompt_tokens or 1024, study.output_tokens or 128)
            lanes = [Lane("unique", islice(self._required(prompts), requests), slots)]
        else:
            warm_up, questions = self._documents(rng)
            requests = min(requests or len(questions), len(questions))
            lanes = [Lane("documents", iter(questions[:requests]), slots)]
        has_end = requests or (self._trace and study.workload == "trace")
        duration_s = study.duration_s or (None if has_end else DEFAULT_DURATION_S)
        warm_up_lanes = [Lane("warm-up", iter(warm_up), slots)] if warm_up else []
        return Schedule(lanes, warm_up_lanes, len(warm_up), requests, duration_s)

    def _agents(self, slots: int) -> tuple[list[Request], list[Lane]]:
        """Steady slots go round the pool. A back-to-back slot keeps to one session, so its prefix is always warm."""
        study = self._study
        eager = slots // _SLOTS_PER_BACK_TO_BACK if study.back_to_back is None else study.back_to_back
        each = study.requests and study.requests // slots
        rest = study.requests and study.requests - eager * (each or 0)
        steady = self._agent_turns(-1, study.sessions)
        warm_up = list(islice(steady, study.warm_turns * study.sessions))
        lanes = [Lane("steady", islice(steady, rest), slots - eager)]
        for slot in range(eager):
            turns = self._agent_turns(slot, 1)
            warm_up += islice(turns, study.warm_turns)
            lanes.append(Lane("back-to-back", islice(turns, each), 1))
        # No later prompt holds an answer's tokens, so one token of each leaves the same hits in the cache.
        return [request._replace(output_tokens=1) for request in warm_up], lanes

    def _agent_turns(self, stream: int, active: int) -> Iterator[Request]:
        sessions = self._agent_sessions(stream)
        if self._study.join_midway:  # a server that has run for a while has sessions of every age
            rng = Random(seed_of(self._study.seed, stream, active))
            whole = [list(session) for session in islice(sessions, active)]
            sessions = chain([turns[rng.randrange(len(turns)) :] for turns in whole], sessions)
        return interleave(sessions, active)

    def _agent_sessions(self, stream: int) -> Iterator[Iterable[Request]]:
        """A trace's sessions are used again and again, each time with new content."""
        rng = Random(seed_of(self._study.seed, stream))
        if self._trace is None:
            return (with_new_content(session, seed_of(stream)) for session in self._cut(generators.agent_sessions(rng)))
        fitting = [cut for session in self._sessions if (cut := session.within(self._longest))]
        self.left_out = sum(map(len, self._sessions)) - sum(map(len, fitting))
        if not fitting:
            raise self._too_long()
        return (
            with_new_content(session, seed_of(stream, round_))
            for round_ in count()
            for session in rng.sample(fitting, len(fitting))
        )

    def _documents(self, rng: Random) -> tuple[list[Request], list[Request]]:
        """One pass over the documents to warm up, and then all the questions, shuffled."""
        study, first, questions = self._study, [], []
        for _ in range(study.sessions):
            asked = generators.document_questions(rng, study.prompt_tokens or 100_000, study.output_tokens or 128)
            warming, *measured = islice(self._required(asked), 1 + study.questions)
            first.append(warming._replace(output_tokens=1))
            questions += measured
        rng.shuffle(questions)
        return first, questions

    def _fits(self, request: Request) -> bool:
        return self._longest is None or request.prompt_tokens + request.output_tokens <= self._longest

    def _fitting(self, requests: Iterable[Request]) -> Iterator[Request]:
        any_fits = False
        for request in requests:
            if self._fits(request):
                any_fits = True
                yield request
            else:
                self.left_out += 1
            if not any_fits and self._trace is None and self.left_out > _MAX_MISFITS:
                break
        if not any_fits:
            raise self._too_long()

    def _required(self, requests: Iterable[Request]) -> Iterator[Request]:
        for request in requests:
            if not self._fits(request):
                raise self._too_long()
            yield request

    def _cut(self, sessions: Iterable[Session]) -> Iterator[Session]:
        misfits = 0
        for session in sessions:
            cut = session.within(self._longest)
            misfits = 0 if cut else misfits + 1
            if misfits > _MAX_MISFITS:
                raise self._too_long()
            yield cut

    def _too_long(self) -> SetupError:
        return SetupError(
            f"The requests do not fit the model's context at scale {self._study.scale:g}. Shrink them with --scale."
        )


def _from_zero(requests: Iterable[Request], speed: float) -> Iterator[Request]:
    start_s = None
    for request in requests:
        start_s = request.at_s if start_s is None else start_s
        yield request._replace(at_s=(request.at_s - start_s) / speed)
