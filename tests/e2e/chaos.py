"""Clients that check every answer against plain vLLM's, while faults come and go."""

import itertools
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.e2e.harness import assert_same, hits, tokens
from tests.support import wait_for

HANG_S = 120
CANCELLED_SHARE = 0.2
_LATE_CORRUPTION = "in the last minute"


class Chaos:
    def __init__(self, cluster, plain, prompts, seed):
        """The prompts share preambles, some are far more popular than others, and some end on a chunk's edge."""
        rng, self._cluster, self._plain, self._seed = random.Random(seed), cluster, plain, seed
        preambles = [tokens(length, rng.random()) for length in (0, 260, 520)]
        lengths = [rng.choice((767, 768, 769, rng.randrange(600, 1300))) for _ in range(prompts)]
        self._prompts = [(rng.choice(preambles) + tokens(length, rng.random()))[:length] for length in lengths]
        self._references = [plain.uncached(prompt) for prompt in self._prompts]
        self._popularity = list(itertools.accumulate(1 / (rank + 5) for rank in range(prompts)))
        self._stopping, self._counting = threading.Event(), threading.Lock()
        self._deaths = []
        self.counts, self.tokens, self.faults = Counter(), Counter(), Counter()
        self.complaints, self.slowest_s = [], 0.0

    @contextmanager
    def under_load(self, clients):
        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(self._client, random.Random(f"{self._seed}/{n}")) for n in range(clients)]
            try:
                yield
            finally:
                self._stopping.set()
        for client in running:
            client.result()

    def suffer(self, fault, at_least_s):
        """Holds a fault until the status shows it, and then waits for the cluster to be well again, unaided."""
        began, shown = time.monotonic(), []
        if fault.fatal:
            self._deaths.append([began, float("inf")])
        with fault.inject():
            if fault.fatal:
                self._deaths[-1][1] = time.monotonic()
            if fault.shown:
                shown = self._until(lambda: self._degraded("corrupt" in fault.name), 45, f"{fault.name} is not shown")
            time.sleep(max(0, began + at_least_s - time.monotonic()))
        self._until(self._is_well, 400, f"no recovery from {fault.name}")
        self.faults[fault.name] += 1
        print(f"{fault.name}: well after {time.monotonic() - began:.0f} s, {self.counts}; shown as {shown}", flush=True)

    def assert_unharmed(self):
        assert not self.complaints
        self._cluster.assert_idle()
        prompt, (first, second) = tokens(1300), self._cluster.replicas()
        self._cluster.complete(prompt, first)
        self._cluster.clear("hbm", "dram")
        answer = self._cluster.complete(prompt, second, restore="always")  # or the shard may choose to compute a part
        assert hits(answer) == 1280, answer["kvgrid"]
        assert_same(answer, self._plain.uncached(prompt))
        self._cluster.assert_idle()

    def _until(self, condition, timeout_s, complaint):
        try:
            return wait_for(condition, timeout_s, pause_s=0.3)
        except AssertionError:
            self.complaints.append(f"{complaint}: {self._degraded(True)}")

    def _status(self):
        with suppress(httpx.HTTPError):
            return self._cluster.http.get("/cache/status", timeout=7).raise_for_status().json()

    def _degraded(self, corruption):
        return [line for line in (self._status() or {}).get("degraded", ()) if (_LATE_CORRUPTION in line) == corruption]

    def _is_well(self):
        status = self._status()
        return status and len(status["shards"]) == 3 and all(_LATE_CORRUPTION in line for line in status["degraded"])

    def _client(self, rng):
        while not self._stopping.is_set():
            (number,) = rng.choices(range(len(self._prompts)), cum_weights=self._popularity)
            body = {"prompt": self._prompts[number], "temperature": 0, "stream": rng.random() < 0.5}
            body |= {"stream_options": {"include_usage": True}} if body["stream"] else {}
            began, cached = time.monotonic(), {}
            if rng.random() < CANCELLED_SHARE:
                outcome = self._cancel(body, 0.001 + rng.choice((0.03, 0.3)) * rng.random())
            else:
                outcome, cached = self._check(body, self._references[number], began)
            with self._counting:
                self.counts[outcome] += 1
                self.tokens.update(cached)
                self.slowest_s = max(self.slowest_s, time.monotonic() - began)

    def _cancel(self, body, after_s):
        deadline, body = time.monotonic() + after_s, body | {"max_tokens": 2500, "ignore_eos": True}
        request = self._cluster.http.stream(
            "POST", "/v1/completions", json=body, timeout=httpx.Timeout(60, read=after_s)
        )
        with suppress(httpx.TransportError), request as response:
            next((piece for piece in response.iter_raw() if time.monotonic() > deadline), None)
        return "cancelled"

    def _check(self, body, reference, began):
        try:
            response = self._cluster.http.post(
                "/v1/completions", json=body | {"max_tokens": 4, "logprobs": 1}, timeout=HANG_S
            )
            lines = [line.removeprefix("data: ") for line in response.raise_for_status().text.split("\n\n")]
            events = [json.loads(line) for line in lines if line.startswith("{")]
            report, choices = events[-1]["kvgrid"], [choice for event in events for choice in event["choices"]]
        except httpx.TimeoutException:
            self.complaints.append("a request hung")
            return "hung", {}
        except (httpx.HTTPError, LookupError, ValueError) as error:
            if any(began < ended and start < time.monotonic() for start, ended in self._deaths):
                return "lost with its replica or gateway", {}
            self.complaints.append(f"failed: {error!r} {getattr(error, 'response', None) and error.response.text}")
            return "failed", {}
        (expected,) = reference["choices"]
        logprobs = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
        same = logprobs == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-3)
        counted = sum(report["cached"].values()) + sum(report["missed"].values()) == len(body["prompt"])
        if not (same and counted and "".join(choice["text"] for choice in choices) == expected["text"]):
            self.complaints.append(f"wrong answer: {report}")
            return "wrong", {}
        return "right", report["cached"] | report["missed"]
