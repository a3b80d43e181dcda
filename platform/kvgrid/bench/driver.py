"""Plays a schedule's lanes against a server."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf

from kvgrid.bench.client import Client
from kvgrid.bench.journal import Sample
from kvgrid.bench.prompts import Prompts
from kvgrid.bench.workloads import Lane
from kvgrid.traces.request import Request
from kvgrid.traces.reuse import Reuse


class Driver:
    def __init__(self, client: Client, prompts: Prompts) -> None:
        self._client, self._prompts = client, prompts
        self._reuse = Reuse()
        self._last_turn: dict[str, asyncio.Event] = {}
        self._servers: dict[object, int] = {}
        self._began = 0.0
        self.distinct_tokens = self.in_flight = 0

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._began

    async def play(self, lanes: Sequence[Lane], duration_s: float | None, record: Callable[[Sample], None]) -> None:
        """Sends nothing new after `duration_s`, and waits for what is in flight."""
        self._began, end_s = time.perf_counter(), duration_s or inf

        async def send(lane: Lane, request: Request) -> None:
            record(await self._send(lane.name, request))

        async def on_its_clock(lane: Lane) -> None:
            for request in lane.requests:
                if request.at_s >= end_s:
                    return
                await asyncio.sleep(request.at_s - self.elapsed_s)
                tasks.create_task(send(lane, request))

        async def slot(lane: Lane) -> None:
            while self.elapsed_s < end_s and (request := next(lane.requests, None)):
                done = await self._await_turn(request.session)
                if self.elapsed_s < end_s:
                    await send(lane, request)
                done()

        try:
            async with asyncio.TaskGroup() as tasks:
                for lane in lanes:
                    for _ in range(1 if lane.slots is None else lane.slots):
                        tasks.create_task(on_its_clock(lane) if lane.slots is None else slot(lane))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _await_turn(self, session: str | None) -> Callable[[], None]:
        """A session has one request in flight at most. Returns what to call when this one has ended."""
        if session is None:
            return lambda: None
        before, mine = self._last_turn.get(session), asyncio.Event()
        self._last_turn[session] = mine

        def done() -> None:
            mine.set()
            if self._last_turn[session] is mine:
                del self._last_turn[session]

        if before is not None:
            await before.wait()
        return done

    async def _send(self, lane: str, request: Request) -> Sample:
        body, tokens = self._prompts.make(request)
        reusable = self._reuse.add(request) / max(1, request.prompt_tokens)
        self.distinct_tokens += round(tokens * (1 - reusable))
        sent_s = self.elapsed_s
        self.in_flight += 1
        answer = await self._client.send(self._prompts.path, body, self._server(request))
        self.in_flight -= 1
        tokens = answer.prompt_tokens or tokens
        return Sample(
            lane,
            sent_s,
            answer.total_s,
            tokens,
            round(tokens * reusable),
            answer.ttft_s,
            answer.output_tokens,
            answer.cached,
            answer.replica,
            answer.shortfall,
            answer.error,
            answer.stalled,
        )

    def _server(self, request: Request) -> int:
        """Plain servers are dealt the conversations in turn, and each keeps its own, as behind a sticky balancer."""
        if self._client.servers == 1:
            return 0
        conversation: object = request.session or len(self._servers)
        with suppress(IndexError):  # the first block may be a preamble that all share
            conversation = request.session or (int(request.blocks[1]),)
        return self._servers.setdefault(conversation, len(self._servers))
