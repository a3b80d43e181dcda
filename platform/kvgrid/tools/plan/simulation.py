"""Plays traffic through a simulated cluster, with the real router and the real plan of each restore.

A replica computes one prompt at a time, and decoding does not slow it.
A node has one queue each for its drives, its link to the other nodes, and its link to the shared tier.
"""

import heapq
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from math import inf

import numpy as np

from kvgrid.tools.plan.document import SimulationResult, TtftPercentiles
from kvgrid.tools.plan.simulated_affinity import SimulatedAffinity
from kvgrid.tools.plan.simulated_pool import Cluster, SimulatedPool
from kvgrid.tools.traces.request import Request
from kvgrid_cache.index.feed import SHARED
from kvgrid_cache.policy.restore_costs import split_overhead_s
from kvgrid_cache.policy.restore_plan import plan_restore
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import KEY_BYTES, split_keys
from kvgrid_cache.types.rates import Meter
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import Booking, LoadBook
from kvgrid_router.router import Policy, Router

_DECODE_S_PER_TOKEN = 0.02
"""It decides only how long the router sees a request as active."""
_BLOCK_ID_BYTES = 8


class _Channel(Meter):
    """Simulates a node's drives or one of its links: a queue of transfers that are served at a fixed rate."""

    def __init__(self, bytes_per_s: float) -> None:
        super().__init__()
        self._bytes_per_s = bytes_per_s
        self._free_at = 0.0

    @property
    def rate(self) -> float:
        return self._bytes_per_s

    def enqueue(self, size: int, now: float) -> float:
        """Returns the time at which those bytes will have arrived. A size of 0 only updates `backlog_bytes`."""
        self._free_at = max(self._free_at, now) + size / self.rate
        self.backlog_bytes = round((self._free_at - now) * self.rate)
        return self._free_at if size else now


@dataclass(slots=True)
class _Job:
    """The state of one request, from its arrival to its last token."""

    request: Request
    keys: list[bytes]
    replica: Candidate
    booking: Booking
    hbm_chunks: int
    """The leading chunks that the replica's HBM held on arrival."""
    sources: list[str]
    """Of each chunk that hits after those."""
    front_chunks: int
    """How many of these a split computes while the rest arrives."""
    restored_at: float
    is_front_computed: bool = False


_Handler = Callable[[_Job], None]
_Event = tuple[float, int, _Handler, _Job]
"""Its time, a number that breaks ties, and what to call with which job."""


class Simulation:
    """Runs one discrete-event simulation.

    A request passes through `_arrive`, `_enqueue`, `_prefill`, `_first_token` and `_finish`, in this order. The
    front of a split first takes a turn of its own, through `_enqueue`, `_prefill` and `_front_computed`.
    """

    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self._cluster = cluster
        self._now = 0.0
        self._events: list[_Event] = []
        self._sequence = count(1)
        """It orders events at the same time, and is the clock of the tiers' LRU."""

        self._pool = SimulatedPool(cluster)
        self._router = Router(policy, self._pool.mirror, LoadBook(clock=lambda: self._now), always_restore=False)
        self._replicas = {candidate.replica: candidate for candidate in self._pool.replicas}
        self._affinity = SimulatedAffinity(list(self._replicas))
        self._prefill_queues: dict[str, deque[_Job]] = {replica: deque() for replica in self._replicas}
        """By replica. The first job of each queue is being computed."""
        self._channels_by_node: dict[str, dict[str, _Channel]] = {}
        for candidate in self._pool.replicas:
            self._channels_by_node[candidate.node] = {
                source: _Channel(rate) for source, rate in cluster.read_rates.items()
            }

        self._hit_tokens: Counter[Tier] = Counter()
        self._front_tokens = 0
        self._prompt_tokens = 0
        self._prefill_s = 0.0
        self._ttfts = array("d")

    async def run(self, requests: Iterable[Request]) -> SimulationResult:
        """Each block of the requests must be one chunk. This is a coroutine only because `Mirror.apply` is one."""
        for request in requests:
            self._run_events(until=request.at_s)
            self._now = request.at_s
            await self._pool.publish()
            self._arrive(request)
        last_arrival_s = self._now
        self._run_events(until=inf)

        p50, p95, p99 = np.percentile(self._ttfts, [50, 95, 99]).tolist()
        prompt_tokens = max(1, self._prompt_tokens)
        available_s = last_arrival_s * len(self._replicas)
        return SimulationResult(
            hit_rate=self._hit_tokens.total() / prompt_tokens,
            hit_rate_by_tier={tier.value: self._hit_tokens[tier] / prompt_tokens for tier in Tier},
            split_rate=self._front_tokens / prompt_tokens,
            ttft_s=TtftPercentiles(p50=p50, p95=p95, p99=p99),
            prefill_load=self._prefill_s / available_s if available_s else None,
            written_bytes=self._pool.written_chunks * self._cluster.chunk_bytes,
        )

    def _run_events(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self._now, _, handler, job = heapq.heappop(self._events)
            handler(job)

    def _schedule(self, at_s: float, handler: _Handler, job: _Job) -> None:
        heapq.heappush(self._events, (at_s, next(self._sequence), handler, job))

    def _arrive(self, request: Request) -> None:
        """Routes the request, and starts its restore."""
        chunk_tokens = self._cluster.chunk_tokens
        chunk_bytes = self._cluster.chunk_bytes
        keys = chunk_keys(request, chunk_tokens)
        prompt = Prompt(
            tokens=request.prompt_tokens,
            keys=keys,
            chunk_tokens=chunk_tokens,
            chunk_bytes=chunk_bytes,
            block_hashes=keys,
            block_tokens=chunk_tokens,
            may_split=self._cluster.may_split,
        )
        decision = self._router.decide(prompt, self._pool.replicas)
        # With `prefix_affinity` the router ranks nothing, and leaves the choice to Ray.
        name = decision.ranking[0] if decision.ranking else self._affinity.choose(keys)
        replica = self._replicas[name]
        hbm_chunks = self._pool.hbm_chunks(name, keys)
        front_chunks, sources = self._choose_restore(replica, keys, hbm_chunks, decision.active(name))
        restored = sources[front_chunks:]
        booking = self._router.book(prompt, decision, name)

        chunks_by_source = Counter(restored)
        restored_at = self._now + len(restored) * chunk_bytes / self._cluster.load_bytes_per_s
        for source, channel in self._channels_by_node[replica.node].items():  # these and the copy overlap
            restored_at = max(restored_at, channel.enqueue(chunks_by_source[source] * chunk_bytes, self._now))
        job = _Job(request, keys, replica, booking, hbm_chunks, sources, front_chunks, restored_at)
        self._schedule(self._now if front_chunks else restored_at, self._enqueue, job)

    def _choose_restore(
        self, replica: Candidate, keys: list[bytes], hbm_chunks: int, active_requests: int
    ) -> tuple[int, list[str]]:
        """The front of a split, in chunks, and the source of each chunk after the HBM hit that a shard would use."""
        chunk_tokens = self._cluster.chunk_tokens
        chunk_bytes = self._cluster.chunk_bytes
        prefill = self._cluster.prefill
        channels = self._channels_by_node[replica.node]
        for channel in channels.values():
            channel.enqueue(0, self._now)

        def compute_s(chunks: int) -> float:
            return prefill.seconds(hbm_chunks * chunk_tokens, (hbm_chunks + chunks) * chunk_tokens)

        sources = self._pool.locate(replica.node, keys[hbm_chunks:])
        origins = [None if source is Tier.DRAM else (source, chunk_bytes) for source in sources]
        if not any(origins):
            return 0, sources
        split_costs_s = split_overhead_s(prefill) if self._cluster.may_split else None
        plan = plan_restore(origins, channels, compute_s, active_requests, split_costs_s)
        return plan.start, sources[: plan.end]

    def _enqueue(self, job: _Job) -> None:
        queue = self._prefill_queues[job.replica.replica]
        queue.append(job)
        if len(queue) == 1:
            self._prefill(job)

    def _prefill(self, job: _Job) -> None:
        chunk_tokens = self._cluster.chunk_tokens
        if job.front_chunks and not job.is_front_computed:
            self._compute_front(job)
            return

        # An earlier request in the queue may have computed more of the prefix since this one arrived.
        hbm_chunks_now = self._pool.hbm_chunks(job.replica.replica, job.keys)
        cached_chunks = max(job.hbm_chunks + len(job.sources), hbm_chunks_now)
        self._hit_tokens[Tier.HBM] += (cached_chunks - len(job.sources)) * chunk_tokens
        self._front_tokens += job.front_chunks * chunk_tokens
        for source, chunks in Counter(job.sources).items():
            self._hit_tokens[Tier.REMOTE if source == SHARED else Tier(source)] += chunks * chunk_tokens
        self._prompt_tokens += job.request.prompt_tokens

        took_s = self._cluster.prefill.seconds(cached_chunks * chunk_tokens, job.request.prompt_tokens)
        self._prefill_s += took_s
        self._schedule(self._now + took_s, self._first_token, job)

    def _compute_front(self, job: _Job) -> None:
        prefill = self._cluster.prefill
        start = job.hbm_chunks * self._cluster.chunk_tokens
        end = start + job.front_chunks * self._cluster.chunk_tokens
        took_s = prefill.seconds(start, end) + split_overhead_s(prefill)
        self._prefill_s += took_s
        self._schedule(self._now + took_s, self._front_computed, job)

    def _front_computed(self, job: _Job) -> None:
        job.is_front_computed = True
        self._schedule(max(self._now, job.restored_at), self._enqueue, job)
        self._start_next(job.replica)

    def _first_token(self, job: _Job) -> None:
        self._ttfts.append(self._now - job.request.at_s)
        self._pool.use(job.replica, job.keys, job.hbm_chunks, used_at=next(self._sequence))
        self._router.loads.prefilled(job.booking)
        decode_s = job.request.output_tokens * _DECODE_S_PER_TOKEN
        self._schedule(self._now + decode_s, self._finish, job)
        self._start_next(job.replica)

    def _start_next(self, replica: Candidate) -> None:
        queue = self._prefill_queues[replica.replica]
        queue.popleft()
        if queue:
            self._prefill(queue[0])

    def _finish(self, job: _Job) -> None:
        self._router.loads.finished(job.booking)


def chunk_keys(request: Request, chunk_tokens: int) -> list[bytes]:
    """A key for each whole chunk, which is its block's id, repeated to the length of a key."""
    ids = request.blocks[: request.prompt_tokens // chunk_tokens]
    return split_keys(np.repeat(ids, KEY_BYTES // _BLOCK_ID_BYTES).tobytes())
