"""Clients that compare every answer with plain vLLM's. They share one event loop, and so take little CPU."""

import asyncio
import itertools
import json
import random
import secrets
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import aiohttp

from tests.e2e.findings import Findings

HANG_S = 120
_TOLERANCE = 1e-3
_LONG_ANSWER_TOKENS = 24
_CANCELLED_ANSWER_TOKENS = 300
_PATIENCE_S = 3
"""A client then sends its next request too, so that one paused process does not end all traffic."""
_OPEN_REQUESTS_PER_CLIENT = 4
_EASED_CLIENTS = 2
_SAMPLING = {"temperature": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}


class Prompt(NamedTuple):
    """A prompt, and how plain vLLM continues it with nothing cached."""

    ids: list[int]
    tokens: list[str]
    logprobs: list[float]
    text: str


class Failure(NamedTuple):
    """A request that ended with an error. Its times are by `time.time`, as in the logs."""

    request_id: str
    began: float
    ended: float
    error: str
    has_error_event: bool
    """Whether it was a stream in which the server reported an error."""


def random_ids(rng, count, vocabulary):
    return [rng.randrange(100, vocabulary) for _ in range(count)]


def make_prompts(plain, count, seed, chunk_tokens=256, vocabulary=49000):
    """They share preambles, and most end next to a chunk's edge. Every eighth has a long answer."""
    rng = random.Random(seed)
    preambles = [random_ids(rng, chunks * (chunk_tokens + 4), vocabulary) for chunks in range(3)]
    prompts = []
    for _ in range(count):
        near_an_edge = rng.choice((3, 4)) * chunk_tokens + rng.choice((-1, 0, 1))
        anywhere = rng.randrange(5 * chunk_tokens // 2, 5 * chunk_tokens)
        length = rng.choice((near_an_edge, near_an_edge, anywhere))
        prompts.append((rng.choice(preambles) + random_ids(rng, length, vocabulary))[:length])
    answer_lengths = itertools.cycle([2] * 7 + [_LONG_ANSWER_TOKENS])
    with ThreadPoolExecutor(8) as pool:
        continued = pool.map(_continue, itertools.repeat(plain), prompts, answer_lengths)
        return [prompt for prompt in continued if prompt.tokens]


def _continue(plain, ids, max_tokens):
    """It ends before any token that is nearly tied with another, since rounding may then choose either."""
    (choice,) = plain.uncached(ids, max_tokens=max_tokens, logprobs=2, **_SAMPLING)["choices"]
    logprobs = choice["logprobs"]
    leads = [max(top.values()) - min(top.values()) for top in logprobs["top_logprobs"]]
    certain = len(list(itertools.takewhile(lambda lead: lead > _TOLERANCE, leads)))
    return Prompt(ids, logprobs["tokens"][:certain], logprobs["token_logprobs"][:certain], choice["text"])


class Traffic:
    """Some prompts are far more popular than others. Half of the answers are streamed."""

    def __init__(self, cluster, prompts, seed, cancelled_share, headers=({},)):
        """Each prompt is always sent with the same one of `headers`, such as a tenant's key."""
        self._cluster = cluster
        self._prompts = list(zip(prompts, itertools.cycle(headers)))
        self._popularity = list(itertools.accumulate(1 / (rank + 20) for rank in range(len(prompts))))
        self._rng = random.Random(seed)
        self._cancelled_share = cancelled_share
        self._id_prefix = secrets.token_hex(2)
        self._stopping = False
        self._eased = False
        self.sent = 0
        self.outcomes = Counter(right=0, cancelled=0, failed=0, wrong=0, hung=0)
        self.tokens = Counter()
        """The prompt tokens of right answers, by the tier that they hit or the reason why they missed."""
        self.failures = []
        self.findings = Findings()
        """It gets one for each request that was wrong or hung."""
        self.slowest_s = 0.0

    @contextmanager
    def running(self, clients):
        def run():
            with self._cluster.client_host.inside():
                asyncio.run(self._run(clients))

        with ThreadPoolExecutor(1) as pool:
            self._running = pool.submit(run)
            try:
                yield
            finally:
                self._stopping = True
                self._running.result()

    @contextmanager
    def eased(self):
        """Meanwhile only a few clients send, which leaves a core to a process that is starting."""
        self._eased = True
        try:
            yield
        finally:
            self._eased = False

    def wait_until_sent(self, count):
        while self.sent < count and not self._running.done():
            time.sleep(0.2)

    async def _run(self, clients):
        session = aiohttp.ClientSession(
            self._cluster.url,
            headers={"authorization": f"Bearer {self._cluster.key}"},
            connector=aiohttp.TCPConnector(limit=0),
        )
        async with session, asyncio.TaskGroup() as tasks:
            for number in range(clients):
                tasks.create_task(self._client(session, tasks, may_rest=number >= _EASED_CLIENTS))

    async def _client(self, session, tasks, may_rest):
        places = asyncio.Semaphore(_OPEN_REQUESTS_PER_CLIENT)
        while await places.acquire() and not self._stopping:
            while may_rest and self._eased:
                await asyncio.sleep(0.5)
            request = tasks.create_task(self._checked_request(session))
            request.add_done_callback(lambda _: places.release())
            await asyncio.wait([request], timeout=_PATIENCE_S)

    async def _checked_request(self, session):
        with self.findings.checking("an answer that cannot be read"):
            await self._request(session)

    async def _request(self, session):
        rng = self._rng
        ((prompt, headers),) = rng.choices(self._prompts, cum_weights=self._popularity)
        cancels = rng.random() < self._cancelled_share
        limit_s = rng.choice((0.03, 0.3, 2)) * rng.random() if cancels else HANG_S
        max_tokens = _CANCELLED_ANSWER_TOKENS if cancels else rng.choice((1, 1, len(prompt.tokens)))
        body = {"prompt": prompt.ids, "max_tokens": max_tokens, "logprobs": 1, **_SAMPLING}
        if rng.random() < 0.5:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        self.sent += 1
        request_id = f"{self._id_prefix}-{self.sent}"
        headers = headers | {"x-request-id": request_id}

        began = time.time()
        received = bytearray()
        try:
            async with (
                asyncio.timeout(limit_s),
                session.post("/v1/completions", json=body, headers=headers) as response,
            ):
                async for piece in response.content.iter_any():
                    received += piece
            is_whole = response.status == 200 and b'"kvgrid":' in received and b'"error":' not in received
            outcome = "right" if is_whole else "failed"
            error = f"status {response.status}"
        except TimeoutError:
            outcome = "cancelled" if cancels else "hung"
        except aiohttp.ClientError as cause:
            outcome = "failed"
            error = repr(cause)

        events = _events(received, outcome == "right")
        if not _continues(events, prompt) or (outcome == "right" and not _adds_up(events, prompt, max_tokens)):
            outcome = "wrong"
        self.outcomes[outcome] += 1
        self.slowest_s = max(self.slowest_s, time.time() - began)
        if outcome == "right":
            self.tokens.update(events[-1]["kvgrid"]["cached"])
            self.tokens.update(events[-1]["kvgrid"]["missed"])
        elif outcome == "failed":
            error = f"{error}: {bytes(received[-300:])}"
            has_error_event = any("error" in event for event in events)
            self.failures.append(Failure(request_id, began, time.time(), error, has_error_event))
        elif outcome != "cancelled":
            self.findings.add(
                f"{outcome}: request {request_id} of {time.ctime(began)}. "
                f"Sent {body}, expected {prompt[1:]}, and got {bytes(received)}"
            )


def _events(received, is_whole):
    """Of a stream that broke off, those that arrived whole."""
    if received.startswith(b"data: "):
        lines = received.split(b"\n\n")[:-1]
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return [json.loads(received)] if is_whole else []


def _generated(events):
    choices = [choice for event in events for choice in event.get("choices", ())]
    tokens = [token for choice in choices for token in choice["logprobs"]["tokens"]]
    logprobs = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]]
    return tokens, logprobs, "".join(choice["text"] for choice in choices)


def _continues(events, prompt):
    """Whether the answer is the same as plain vLLM's, for as far as both go."""
    tokens, logprobs, text = _generated(events)
    same_tokens = all(token == expected for token, expected in zip(tokens, prompt.tokens, strict=False))
    errors = [abs(logprob - expected) for logprob, expected in zip(logprobs, prompt.logprobs, strict=False)]
    same_text = len(tokens) > len(prompt.tokens) or prompt.text.startswith(text.rstrip("\N{REPLACEMENT CHARACTER}"))
    return same_tokens and same_text and all(error <= _TOLERANCE for error in errors)


def _adds_up(events, prompt, max_tokens):
    """Whether a whole answer has all its tokens, and counts each token of the prompt once."""
    tokens, logprobs, _ = _generated(events)
    report = events[-1]["kvgrid"]
    counted = sum(report["cached"].values()) + sum(report["missed"].values())
    return (len(tokens), len(logprobs), counted) == (max_tokens, max_tokens, len(prompt.ids))
