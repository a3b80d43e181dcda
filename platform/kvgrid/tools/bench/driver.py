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

_MAX_WAITING_PER_SLOT = 4
_PAUSE_AFTER_FAILURE_S = 0.5
"""Without the pause, a server that refuses at once would be sent thousands of requests a second."""
_MAX_FAILURES_IN_A_ROW = 20

OnSample = Callable[[Sample], None]
"""The driver calls it on the event loop when a request has ended. It must not block, or it delays other requests."""


class _LaneQueue:
    """Hands a lane's requests to its slots, with at most one of each session in flight.

    While a request waits for its session, later requests may overtake it.
    """

    def __init__(self, requests: Iterator[Request], slots: int) -> None:
        self._requests = requests
        self._waiting: list[Request] = []
        self._max_waiting = _MAX_WAITING_PER_SLOT * slots
        self._busy_sessions: set[str | None] = set()
        self._released = Signal()

    async def take(self) -> Request | None:
        """Returns None when the lane has no more requests. The caller must `release` the request that it gets."""
        while True:
            for index, request in enumerate(self._waiting):
                if request.session is None or request.session not in self._busy_sessions:
                    self._busy_sessions.add(request.session)
                    return self._waiting.pop(index)
            has_room = len(self._waiting) < self._max_waiting
            following = next(self._requests, None) if has_room else None
            if following is not None:
                self._waiting.append(following)
            elif self._waiting:
                await self._released.wait()
            else:
                return None

    def release(self, request: Request) -> None:
        self._busy_sessions.discard(request.session)
        self._released.fire()


class Driver:
    """Sends the requests of one run, and measures each. It plays the warm-up too, so that the ceiling counts it."""

    def __init__(self, client: Client, prompts: Prompts, stall_s: float) -> None:
        self._client = client
        self._prompts = prompts
        self._stall_s = stall_s
        self._reuse = ReuseTracker()
        self._balancer = Balancer(client.servers)
        self._began = 0.0
        self._last_success_s = 0.0
        self._failures_in_a_row = 0
        self.distinct_tokens = 0
        self.in_flight = 0

    @property
    def elapsed_s(self) -> float:
        """The time since the latest `play` began."""
        return time.perf_counter() - self._began

    async def play(self, lanes: Sequence[Lane], duration_s: float | None, on_sample: OnSample) -> None:
        """Sends nothing new after `duration_s`, and waits for the requests in flight.

        Raises SetupError if the server seems dead.
        """
        lanes = [_with_first_request_ready(lane) for lane in lanes]
        self._began = time.perf_counter()
        self._last_success_s = 0.0
        end_s = duration_s or inf
        try:
            async with asyncio.TaskGroup() as tasks:
                for lane in lanes:
                    if lane.slots is None:
                        tasks.create_task(self._play_on_clock(lane, tasks, end_s, on_sample))
                        continue
                    queue = _LaneQueue(lane.requests, lane.slots)
                    for _ in range(lane.slots):
                        tasks.create_task(self._play_slot(lane, queue, end_s, on_sample))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _play_on_clock(self, lane: Lane, tasks: asyncio.TaskGroup, end_s: float, on_sample: OnSample) -> None:
        """Sends each request at its own time, whether or not the earlier ones have ended."""
        for request in lane.requests:
            if request.at_s >= end_s:
                return
            await asyncio.sleep(request.at_s - self.elapsed_s)
            tasks.create_task(self._send(lane, request, on_sample))

    async def _play_slot(self, lane: Lane, queue: _LaneQueue, end_s: float, on_sample: OnSample) -> None:
        """Sends one request after the other."""
        while request := await queue.take():
            if self.elapsed_s >= end_s:
                queue.release(request)
                return
            sample = await self._send(lane, request, on_sample)
            queue.release(request)
            if sample.error is not None:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)

    async def _send(self, lane: Lane, request: Request, on_sample: OnSample) -> Sample:
        prompt = self._prompts.make(request)
        reused_tokens = self._reuse.add(request)
        # The request has the trace's lengths, and the prompt has the scaled ones. A share holds for both.
        reused_share = reused_tokens / max(1, request.prompt_tokens)
        self.distinct_tokens += round(prompt.tokens * (1 - reused_share))

        sent_s = self.elapsed_s
        server = self._balancer.choose(request, reused_tokens)
        self.in_flight += 1
        answer = await self._client.send(self._prompts.path, prompt.body, server)
        self.in_flight -= 1

        prompt_tokens = answer.prompt_tokens or prompt.tokens
        sample = Sample(
            lane=lane.name,
            sent_s=sent_s,
            total_s=answer.total_s,
            prompt_tokens=prompt_tokens,
            ceiling_tokens=round(prompt_tokens * reused_share),
            ttft_s=answer.ttft_s,
            output_tokens=answer.output_tokens,
            cached=answer.cached,
            replica=answer.replica,
            shortfall=answer.shortfall,
            error=answer.error,
            stalled=answer.stalled,
        )
        on_sample(sample)
        self._check_alive(sample)
        return sample

    def _check_alive(self, sample: Sample) -> None:
        if sample.error is None:
            self._failures_in_a_row = 0
            self._last_success_s = self.elapsed_s
        elif not sample.stalled:  # an overloaded server stalls, and is measured to the end
            self._failures_in_a_row += 1
        failing_for_s = self.elapsed_s - self._last_success_s
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW and failing_for_s > self._stall_s:
            raise SetupError(f"Every request for {self._stall_s:g} s has failed, the last with: {sample.error}")


def _with_first_request_ready(lane: Lane) -> Lane:
    """Making a lane's first request builds all of its active sessions, which must not count as the server's time."""
    first = list(islice(lane.requests, 1))
    return lane._replace(requests=chain(first, lane.requests))
