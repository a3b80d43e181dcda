"""Plays a schedule's lanes against a server."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from math import inf

from kvgrid.tools.bench.balancer import Balancer
from kvgrid.tools.bench.client import Client
from kvgrid.tools.bench.journal import Sample
from kvgrid.tools.bench.prompts import Prompts
from kvgrid.tools.bench.workloads import Lane
from kvgrid.tools.traces.request import Request
from kvgrid.tools.traces.reuse import ReuseTracker
from kvgrid_cache.tasks import Signal
from kvgrid_cache.types.errors import SetupError

_PASSED_OVER_PER_SLOT = 4
_PAUSE_AFTER_FAILURE_S = 0.5
"""Or a server that refuses at once would be sent thousands of requests a second."""
_MAX_FAILURES_IN_A_ROW = 20


class _Turns:
    """Deals a lane's requests to its slots. A session has one in flight at most, so others may overtake its next."""

    def __init__(self, requests: Iterator[Request], slots: int) -> None:
        self._requests, self._most_passed_over = requests, _PASSED_OVER_PER_SLOT * slots
        self._passed_over: list[Request] = []
        self._busy: set[str | None] = set()
        self._freed = Signal()

    async def take(self) -> Request | None:
        while True:
            for index, request in enumerate(self._passed_over):
                if request.session is None or request.session not in self._busy:
                    self._busy.add(request.session)
                    return self._passed_over.pop(index)
            if len(self._passed_over) < self._most_passed_over and (following := next(self._requests, None)):
                self._passed_over.append(following)
            elif self._passed_over:
                await self._freed.wait()
            else:
                return None

    def release(self, request: Request) -> None:
        self._busy.discard(request.session)
        self._freed.fire()


class Driver:
    def __init__(self, client: Client, prompts: Prompts, stall_s: float) -> None:
        self._client, self._prompts, self._stall_s = client, prompts, stall_s
        self._reuse, self._balancer = ReuseTracker(), Balancer(client.servers)
        self._began = self._last_success_s = 0.0
        self.distinct_tokens = self.in_flight = self._failures_in_a_row = 0

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._began

    async def play(self, lanes: Sequence[Lane], duration_s: float | None, record: Callable[[Sample], None]) -> None:
        """Sends nothing new after `duration_s`, and waits for what is in flight. Gives up on a dead server."""
        # A lane's first request builds its whole pool, which must not count as the server's time.
        lanes = [lane._replace(requests=chain(list(islice(lane.requests, 1)), lane.requests)) for lane in lanes]
        self._began, self._last_success_s, end_s = time.perf_counter(), 0.0, duration_s or inf

        async def send(lane: Lane, request: Request) -> bool:
            record(sample := await self._send(lane.name, request))
            self._check_alive(sample)
            return sample.error is None

        async def on_its_clock(lane: Lane) -> None:
            for request in lane.requests:
                if request.at_s >= end_s:
                    return
                await asyncio.sleep(request.at_s - self.elapsed_s)
                tasks.create_task(send(lane, request))

        async def slot(lane: Lane, turns: _Turns) -> None:
            while request := await turns.take():
                if self.elapsed_s >= end_s:
                    turns.release(request)
                    return
                succeeded = await send(lane, request)
                turns.release(request)
                if not succeeded:
                    await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)

        try:
            async with asyncio.TaskGroup() as tasks:
                for lane in lanes:
                    if lane.slots is None:
                        tasks.create_task(on_its_clock(lane))
                        continue
                    turns = _Turns(lane.requests, lane.slots)
                    for _ in range(lane.slots):
                        tasks.create_task(slot(lane, turns))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _send(self, lane: str, request: Request) -> Sample:
        body, tokens = self._prompts.make(request)
        reused = self._reuse.add(request)
        share = reused / max(1, request.prompt_tokens)
        self.distinct_tokens += round(tokens * (1 - share))
        sent_s = self.elapsed_s
        self.in_flight += 1
        answer = await self._client.send(self._prompts.path, body, self._balancer.choose(request, reused))
        self.in_flight -= 1
        tokens = answer.prompt_tokens or tokens
        return Sample(
            lane,
            sent_s,
            answer.total_s,
            tokens,
            round(tokens * share),
            answer.ttft_s,
            answer.output_tokens,
            answer.cached,
            answer.replica,
            answer.shortfall,
            answer.error,
            answer.stalled,
        )

    def _check_alive(self, sample: Sample) -> None:
        if sample.error is None:
            self._failures_in_a_row, self._last_success_s = 0, self.elapsed_s
        elif not sample.stalled:  # an overloaded server stalls, and is measured to the end
            self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW and self.elapsed_s - self._last_success_s > self._stall_s:
            raise SetupError(f"Every request for {self._stall_s:g} s has failed, the last with: {sample.error}")
