"""Puts a cluster through rounds of faults while `Traffic` runs, and judges what came of them."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx

from tests.e2e.faults import Victims, gateways
from tests.e2e.harness import assert_same, hits
from tests.e2e.traffic import random_ids
from tests.e2e.usage import request_lines
from tests.support import wait_for

_LATE_CORRUPTION = "in the last minute"
_SHOWN_S = 45
_RECOVERY_S = 400
_PROGRESS_S = 20
_DYING_S = 2
"""A killed process keeps its sockets until the kernel has freed its memory."""


class Chaos:
    """The cluster has three shards and two gateways."""

    def __init__(self, cluster, traffic):
        self._cluster = cluster
        self._traffic = traffic
        self._dead_replicas = set()
        self._gateway_deaths = []
        self._judged_failures = 0
        self.findings = traffic.findings
        self.faults = Counter()
        self.overlap = Counter()
        """The rounds, by how many faults they had at once."""
        self.requests_under_faults = 0
        """Those that were sent from a round's first fault until the cluster was well again."""

    def suffer(self, faults, hold_s, slow_recovery=False):
        """Injects the faults one after another, holds them together, and waits for the cluster to recover unaided.

        The first is injected into a cluster that is well, so the status must show that one. It also ends last.
        With `slow_recovery`, the traffic eases once the faults have been held, since vLLM then has to start.
        """
        names = ", ".join(fault.name for fault in faults)
        began = time.time()
        sent_before = self._traffic.sent
        print(f"{time.strftime('%T')} {names}", flush=True)
        with ExitStack() as recovery:
            with self.findings.checking(f"injecting {names}"), ExitStack() as held:
                self._inject_all(faults, held)
                time.sleep(hold_s)
                if slow_recovery:
                    recovery.enter_context(self._traffic.eased())
            ended = time.time()
            wait_until_well(self._cluster, self.findings, f"after {names}")
        with self.findings.checking("reading the gateways' logs"):
            self._judge_failures()
        self.faults.update(fault.name for fault in faults)
        self.overlap[len(faults)] += 1
        self.requests_under_faults += self._traffic.sent - sent_before
        print(
            f"  held {ended - began:.0f} s, well {time.time() - ended:.0f} s later. {dict(+self._traffic.outcomes)}",
            flush=True,
        )

    def assert_unharmed(self, plain, chunk_tokens=256, vocabulary=49000):
        """Call it once the traffic has stopped. It fails with all findings of the run."""
        self._judge_failures()
        with self.findings.checking("idle after the traffic"):
            self._cluster.assert_idle()
        with self.findings.checking("a hit after the traffic"):
            self._assert_hits(plain, chunk_tokens, vocabulary)
        self.findings.assert_none()

    def _assert_hits(self, plain, chunk_tokens, vocabulary):
        cluster = self._cluster
        prompt = random_ids(random.Random(), 5 * chunk_tokens + 20, vocabulary)
        first, second = cluster.replicas()
        cluster.complete(prompt, first)
        cluster.clear("hbm", "dram")
        answer = cluster.complete(prompt, second, restore="always")  # or the shard may choose to compute a part
        assert hits(answer) == 5 * chunk_tokens, answer["kvgrid"]
        assert_same(answer, plain.uncached(prompt))
        cluster.assert_idle()

    def _inject_all(self, faults, held):
        first, *others = [fault.prepare() for fault in faults]
        self._inject(first, held)
        if faults[0].shown and not self._comes_to_show(corruption="corrupt" in faults[0].name):
            self.findings.add(f"the status did not show {faults[0].name}")
        for fault in others:
            self._inject(fault, held)

    def _inject(self, fault, held):
        began = time.time()
        victims = held.enter_context(fault) or Victims()
        if victims.replica:
            self._dead_replicas.add(victims.replica)
        if victims.gateway:
            self._gateway_deaths.append((began, time.time() + _DYING_S))

    def _judge_failures(self):
        failures = self._traffic.failures[self._judged_failures :]
        self._judged_failures += len(failures)
        lines = request_lines(self._cluster.directory) if failures else {}
        for failure in failures:
            line = lines.get(failure.request_id)
            if not self._is_excused(failure, line):
                self.findings.add(f"failed from {time.ctime(failure.began)}: {failure}. Its gateway logged {line}")

    def _is_excused(self, failure, line):
        """Only the death of the request's own replica or gateway excuses it. `line` is from the gateway's log."""
        # When its engine dies, vLLM ends a stream in good order with an error event, so the gateway logs "completed".
        if line is not None and (line["outcome"] != "completed" or failure.has_error_event):  # its gateway lived
            return line["replica"] in self._dead_replicas and line["status"] == 200
        return any(failure.began < dead and dying < failure.ended for dying, dead in self._gateway_deaths)

    def _comes_to_show(self, corruption):
        """It asks again before it has an answer, since a question may go to the gateway that the fault has frozen."""

        def shows():
            return any((_LATE_CORRUPTION in line) == corruption for line in _status(self._cluster).get("degraded", ()))

        def ask_again():
            questions.append(pool.submit(shows))
            time.sleep(0.5)
            return any(question.done() and question.result() for question in questions)

        questions = []
        pool = ThreadPoolExecutor(32)
        try:
            return wait_for(ask_again, _SHOWN_S, pause_s=0)
        except AssertionError:
            return False
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def wait_until_well(cluster, findings, when):
    """Says what it is waiting for now and then."""
    for _ in range(_RECOVERY_S // _PROGRESS_S):
        with suppress(AssertionError):
            wait_for(lambda: _is_well(cluster), _PROGRESS_S, pause_s=0.5)
            return
        degraded = _status(cluster).get("degraded", "no status")
        print(f"  {time.strftime('%T')} not yet well: {degraded}", flush=True)
    findings.add(f"not well {when}: {degraded}. Serve says {cluster.application()}")


def _status(cluster):
    """Empty if no gateway answers."""
    with suppress(httpx.HTTPError):
        return cluster.http.get("/cache/status", timeout=20).raise_for_status().json()
    return {}


def _is_well(cluster):
    status = _status(cluster)
    if not status or len(status["shards"]) != 3 or any(_LATE_CORRUPTION not in line for line in status["degraded"]):
        return False
    with suppress(httpx.HTTPError, KeyError):
        return cluster.application()["status"] == "RUNNING" and len(gateways(cluster)) == 2
    return False
