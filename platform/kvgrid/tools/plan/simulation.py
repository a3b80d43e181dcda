"""Plays traffic through a simulated cluster, with the real router and the real choice to restore or recompute.

A replica computes one prompt at a time, and decoding does not slow it. A node's drives and its link are one queue each.
"""

import heapq
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from kvgrid.tools.plan.simulated_affinity import SimulatedAffinity
from kvgrid.tools.plan.simulated_pool import Cluster, SimulatedPool
from kvgrid.tools.traces.request import Request
from kvgrid_cache.policy.restore_plan import plan_restore
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import KEY_BYTES, split_keys
from kvgrid_cache.types.rates import Meter
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import Booking, LoadBook
from kvgrid_router.router import Policy, Router

_DECODE_S_PER_TOKEN = 0.02
"""Decides only how long the router sees a request as active."""


class _Channel(Meter):
    """A source with a known rate."""

    def __init__(self, bytes_per_s: float) -> None:
        super().__init__()
        self._bytes_per_s, self._free_at = bytes_per_s, 0.0

    @property
    def rate(self) -> float:
        return self._bytes_per_s

    def enqueue(self, size: int, now: float) -> float:
        """Returns when those bytes have arrived."""
        self._free_at = max(self._free_at, now) + size / self.rate
        self.backlog_bytes = round((self._free_at - now) * self.rate)
        return self._free_at if size else now


@dataclass(slots=True)
class _Job:
    request: Request
    keys: list[bytes]
    replica: Candidate
    booking: Booking
    first: int
    restored: list[Tier]
    """Where the chunks from `first` on came from."""


class Simulation:
    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self._cluster, self._pool = cluster, SimulatedPool(cluster)
        self._now = self._busy_s = 0.0
        self._router = Router(policy, self._pool.mirror, LoadBook(clock=lambda: self._now), always_restore=False)
        self._replicas = {candidate.replica: candidate for candidate in self._pool.replicas}
        self._affinity = SimulatedAffinity(list(self._replicas))
        self._channels: dict[str, dict[str, _Channel]] = {
            node: {Tier.DISK: _Channel(cluster.disk_bytes_per_s), Tier.REMOTE: _Channel(cluster.network_bytes_per_s)}
            for _, node in self._pool.replicas
        }
        self._queues: dict[str, deque[_Job]] = {replica: deque() for replica in self._replicas}
        self._events: list[tuple[float, int, Callable[[_Job], None], _Job]] = []
        self._ticks = count(1)
        self._hits: Counter[Tier] = Counter()
        self._ttfts, self._prompt_tokens = array("d"), 0

    async def run(self, requests: Iterable[Request]) -> dict[str, Any]:
        """The requests' blocks must be chunks. It is a coroutine only because the mirror is written to by one."""
        for request in requests:
            self._advance(request.at_s)
            self._now = request.at_s
            await self._pool.publish()
            self._arrive(request)
        span_s = self._now
        self._advance(float("inf"))
        p50, p95, p99 = np.percentile(self._ttfts, [50, 95, 99]).tolist()
        prompt_tokens = max(1, self._prompt_tokens)
        return {
            "hit_rate": self._hits.total() / prompt_tokens,
            "hit_rate_by_tier": {tier.value: self._hits[tier] / prompt_tokens for tier in Tier},
            "ttft_s": {"p50": p50, "p95": p95, "p99": p99},
            "prefill_load": self._busy_s / (span_s * len(self._replicas)) if span_s else None,
            "written_bytes": self._pool.written_chunks * self._cluster.chunk_bytes,
        }

    def _advance(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self._now, _, handle, job = heapq.heappop(self._events)
            handle(job)

    def _at(self, time_s: float, handle: Callable[[_Job], None], job: _Job) -> None:
        heapq.heappush(self._events, (time_s, next(self._ticks), handle, job))

    def _arrive(self, request: Request) -> None:
        size, chunk_bytes = self._cluster.chunk_tokens, self._cluster.chunk_bytes
        keys = split_keys(np.repeat(request.blocks[: request.prompt_tokens // size], KEY_BYTES // 8).tobytes())
        prompt = Prompt(request.prompt_tokens, keys, size, chunk_bytes, keys, block_tokens=size)
        decision = self._router.decide(prompt, self._pool.replicas)
        replica = self._replicas[decision.ranking[0] if decision.ranking else self._affinity.choose(keys)]
        first = self._pool.hbm_chunks(replica.replica, keys)
        tiers, channels = self._pool.locate(replica.node, keys[first:]), self._channels[replica.node]
        for channel in channels.values():
            channel.enqueue(0, self._now)
        fetches = [None if tier is Tier.DRAM else (tier.value, chunk_bytes) for tier in tiers]
        prefill, load = self._cluster.prefill, self._router.loads.own().get(replica.replica)
        restored = plan_restore(
            fetches, channels, lambda n: prefill.seconds(first * size, (first + n) * size), load.active if load else 0
        ).end
        job = _Job(
            request, keys, replica, self._router.book(prompt, decision, replica.replica), first, tiers[:restored]
        )
        counts: Counter[str] = Counter(job.restored)
        staged_at = max(channel.enqueue(counts[tier] * chunk_bytes, self._now) for tier, channel in channels.items())
        self._at(staged_at + restored * chunk_bytes / self._cluster.load_bytes_per_s, self._enqueue, job)

    def _enqueue(self, job: _Job) -> None:
        queue = self._queues[job.replica.replica]
        queue.append(job)
        if len(queue) == 1:
            self._prefill(job)

    def _prefill(self, job: _Job) -> None:
        """An earlier request in the queue may have computed more of the prefix since this one arrived."""
        size, tokens = self._cluster.chunk_tokens, job.request.prompt_tokens
        cached = max(job.first + len(job.restored), self._pool.hbm_chunks(job.replica.replica, job.keys))
        for tier, chunks in (Counter(job.restored) + Counter({Tier.HBM: cached - len(job.restored)})).items():
            self._hits[tier] += chunks * size
        self._prompt_tokens += tokens
        took_s = self._cluster.prefill.seconds(cached * size, tokens)
        self._busy_s += took_s
        self._at(self._now + took_s, self._first_token, job)

    def _first_token(self, job: _Job) -> None:
        self._ttfts.append(self._now - job.request.at_s)
        self._pool.use(job.replica, job.keys, job.first, next(self._ticks))
        self._router.loads.prefilled(job.booking)
        ends_at = self._now + job.request.output_tokens * _DECODE_S_PER_TOKEN
        self._at(ends_at, lambda job: self._router.loads.finished(job.booking), job)
        queue = self._queues[job.replica.replica]
        queue.popleft()
        if queue:
            self._prefill(queue[0])
