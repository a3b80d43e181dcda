"""Sends hostile requests while another client, with the same key, sends ordinary ones."""

import asyncio
import json
import secrets
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from statistics import median
from typing import NamedTuple

from benchmarks.hostile.bodies import MIB, PARAGRAPH, PARAGRAPH_TOKENS, Body, Hostile
from benchmarks.hostile.target import Answer, Target, hang_up, upload
from kvgrid.tools.up.haproxy import connections_that_files_allow
from tests.e2e.harness import tokens

MAX_REFUSAL_S = 1.0
MAX_GROWTH = 200 * MIB
MAX_SLOWDOWN = 2.0
_PROBES = 7
_CONNECTIONS_AT_ONCE = 128
_SPARE_CONNECTIONS = 256
_HEALTH_INTERVAL_S = 0.1


class Trial(NamedTuple):
    """What one hostile request, or one set of stalled uploads, has cost."""

    route: str
    answer: Answer | None
    """None for stalled uploads."""
    gateway_growth: int
    replica_growth: int
    slowdown: float
    """The other client's latency, against its latency alone."""

    @property
    def excess(self) -> float:
        """Its worst figure, as a share of what is allowed."""
        refusal_s = self.answer.seconds if self.answer else 0.0
        growth = max(self.gateway_growth, self.replica_growth)
        return max(refusal_s / MAX_REFUSAL_S, growth / MAX_GROWTH, self.slowdown / MAX_SLOWDOWN)

    @property
    def is_refused(self) -> bool:
        """A model that generates answers 404 to embeddings."""
        statuses = (400, 404, 413) if self.route == "/v1/embeddings" else (400, 413)
        return self.answer is None or self.answer.status in statuses


class Burst(NamedTuple):
    """What happened while many clients sent a chat at once."""

    statuses: list[int]
    slowest_health_s: float


class Chat(NamedTuple):
    """What one valid chat, of which nothing was cached, has cost."""

    tokens: int
    seconds: float
    gateway_growth: int
    replica_growth: int


class Trials:
    """Call `begin` first."""

    def __init__(self, target: Target, model: str, probe_tokens: int, answer_tokens: int) -> None:
        self._target = target
        self._model = model
        self._probe_fields = {"model": model, "prompt": tokens(probe_tokens), "max_tokens": answer_tokens}
        self.alone_s = 0.0

    async def begin(self) -> None:
        self.alone_s = await self._median_probe_s()
        self._target.set_baseline()

    async def refuse(self, hostile: Hostile, route: str) -> Trial:
        """A trial that misses is run twice more, and the middle one counts."""
        trials = [await self._refuse_once(hostile, route)]
        if trials[0].excess > 1:
            trials += [await self._refuse_once(hostile, route) for _ in range(2)]
        return sorted(trials, key=lambda trial: trial.excess)[len(trials) // 2]

    async def stall(self, uploads: int, sent_bytes: int) -> Trial:
        """Each upload stops one byte before its end. The other client is timed once all have stalled.

        A refused upload stays connected too, unless HAProxy could then open no more files.
        """
        route = "/v1/chat/completions"
        self._target.reset_peaks()
        max_connections = connections_that_files_allow() - _SPARE_CONNECTIONS
        writers: deque[asyncio.StreamWriter] = deque()
        with ExitStack() as connections:

            async def start() -> None:
                reader, writer = await self._target.connect(f"POST {route}", sent_bytes + 1)
                connections.callback(hang_up, writer)
                writers.append(writer)
                if len(writers) > max_connections:
                    hang_up(writers.popleft())
                sending = asyncio.create_task(upload(writer, Body(b"", b" ", sent_bytes)))
                refusal = asyncio.create_task(_any_answer(reader))
                await asyncio.wait([sending, refusal], return_when=asyncio.FIRST_COMPLETED)
                sending.cancel()
                refusal.cancel()

            for first in range(0, uploads, _CONNECTIONS_AT_ONCE):
                await asyncio.gather(*(start() for _ in range(min(_CONNECTIONS_AT_ONCE, uploads - first))))
                await self._health()  # the gateway has now seen them
            return self._trial(route, None, await self._median_probe_s())

    async def burst(self, clients: int, messages: int) -> Burst:
        fields = {"model": self._model, "messages": [{"role": "user", "content": "Hello"}] * messages, "max_tokens": 1}
        body = Body(json.dumps(fields).encode())
        answers = asyncio.gather(*(self._target.send("/v1/chat/completions", body) for _ in range(clients)))
        health_s = []
        while not answers.done():
            health_s.append(await self._health())
            await asyncio.sleep(_HEALTH_INTERVAL_S)
        return Burst([answer.status for answer in answers.result()], max(health_s))

    async def long_chats(self, model: str, lengths: Sequence[int]) -> list[Chat]:
        """Give the `lengths` in rising order, since a process keeps some of the memory that it has used."""
        self._target.set_baseline()
        chats = []
        for length in lengths:
            turns = [f"{number}{PARAGRAPH.decode()}" for number in range(-(-length // PARAGRAPH_TOKENS))]
            messages = [{"role": "user", "content": turn} for turn in turns]
            fields = {"model": model, "messages": messages, "max_tokens": 1, "cache_salt": secrets.token_hex()}
            self._target.reset_peaks()
            answer = await self._succeed("/v1/chat/completions", Body(json.dumps(fields).encode()))
            prompt_tokens = json.loads(answer.text)["usage"]["prompt_tokens"]
            growths = (self._target.growth("gateway"), self._target.growth("replica"))
            chats.append(Chat(prompt_tokens, answer.seconds, *growths))
        return chats

    async def _refuse_once(self, hostile: Hostile, route: str) -> Trial:
        """The other client sends one request after another, and its slowest counts."""
        self._target.reset_peaks()
        sending = asyncio.create_task(self._target.send(route, hostile.body(route, self._model)))
        probes_s = []
        while not sending.done():
            probes_s.append(await self._probe_s())
        return self._trial(route, sending.result(), max(probes_s))

    def _trial(self, route: str, answer: Answer | None, probe_s: float) -> Trial:
        growths = (self._target.growth("gateway"), self._target.growth("replica"))
        return Trial(route, answer, *growths, probe_s / self.alone_s)

    async def _median_probe_s(self) -> float:
        return median([await self._probe_s() for _ in range(_PROBES)])

    async def _probe_s(self) -> float:
        body = Body(json.dumps(self._probe_fields | {"cache_salt": secrets.token_hex()}).encode())
        return (await self._succeed("/v1/completions", body)).seconds

    async def _health(self) -> float:
        return (await self._succeed("/health", Body(b""), "GET")).seconds

    async def _succeed(self, route: str, body: Body, method: str = "POST") -> Answer:
        answer = await self._target.send(route, body, method)
        if answer.status != 200:
            raise RuntimeError(f"an ordinary request to {route} failed: {answer}")
        return answer


async def _any_answer(reader: asyncio.StreamReader) -> None:
    with suppress(ConnectionError):
        await reader.read(1)
