"""Decides how much of a prefix to restore. It gives a shard's measurements to `policy/restore_plan.py`."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.lower_tier import Locator, Source
from kvgrid_cache.policy.restore_costs import MAX_CONCURRENT_REQUESTS, split_overhead_s
from kvgrid_cache.policy.restore_plan import Origin, RestorePlan, plan_restore
from kvgrid_cache.shard.prefetcher import Prefetcher
from kvgrid_cache.shard.staging import Stager, StagingOptions
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import page_aligned
from kvgrid_cache.types.protocol import Plan, Split, Stage, Staged

_MIN_WAIT_S = 0.5
_PROBE_INTERVAL_S = 2.0


class Plans(NamedTuple):
    """What to restore if the request's turn comes at once, and what if it has to wait for the engine."""

    at_once: Plan
    queued: Plan


class RestorePlanner:
    """Chooses between restoring a request's prefix, recomputing it, and doing both at once."""

    def __init__(self, dram: DramTier, stager: Stager, prefetcher: Prefetcher, background: Background) -> None:
        self._dram = dram
        self._stager = stager
        self._prefetcher = prefetcher
        self._background = background

    def plan(self, request: Stage, surveyed: Staged, locate: Locator) -> Plans | Split:
        end = surveyed.matched_length
        keys = [request.keys[position] for position in request.groups.needed(request.first, end)]
        prefill = request.prefill
        in_arena = self._dram.published
        if prefill is None or all(key in in_arena for key in keys):
            everything = Plan(end, request.deadline_s)
            return Plans(everything, everything)

        def depth_after(chunks: int) -> int:
            """Where the first so many of `keys` take the engine."""
            if request.groups.is_single:
                return request.first + chunks
            return end if chunks == len(keys) else request.first

        def compute_s(chunks: int) -> float:
            return prefill.seconds(request.first * request.chunk_tokens, depth_after(chunks) * request.chunk_tokens)

        def timeout_s(plan: RestorePlan) -> float:
            # The deadline runs from the end of the front: while the engine computes that, nobody is waiting yet.
            deadline_s = compute_s(plan.start) + request.deadline_s
            return min(deadline_s, max(_MIN_WAIT_S, plan.timeout_s))

        sources = [None if key in in_arena else locate(key, ()) for key in keys]
        meters = {source.name: source.meter for source in sources if source}
        backlog_bytes = self._prefetcher.backlog_bytes(request.tenant)
        backlog_bytes.update({name: self._stager.backlog_bytes(request.tenant, name) for name in meters})
        choose = partial(
            plan_restore,
            self._origins(keys, sources, request),
            meters,
            compute_s,
            concurrent_requests=request.concurrent_requests,
            deadline_s=request.deadline_s,
            backlog_bytes=backlog_bytes,
        )
        # While the engine computes a split's front, only the prefetcher reads its tail.
        max_tail = self._prefetcher.free_bytes(request.tenant) // page_aligned(request.chunk_bytes)
        plan = choose(split_costs_s=split_overhead_s(prefill) if request.may_split else None, max_tail=max_tail)
        for key in _keys_to_probe(keys, sources, plan):
            self._background.spawn(self._probe(key, request, surveyed.used_at, locate))
        if plan.start:
            return Split(request.first, split_point=request.first + plan.start, deadline_s=timeout_s(plan))
        at_once = Plan(depth_after(plan.end), timeout_s(plan))
        if plan.end == len(keys) and request.concurrent_requests <= MAX_CONCURRENT_REQUESTS:
            return Plans(at_once, at_once)
        queued = choose(is_queued=True)
        return Plans(at_once, Plan(depth_after(max(plan.end, queued.end)), max(at_once.timeout_s, timeout_s(queued))))

    def _origins(self, keys: Sequence[bytes], sources: Sequence[Source | None], request: Stage) -> list[Origin]:
        origins: list[Origin] = []
        for key, source in zip(keys, sources, strict=True):
            if source is None:
                origins.append(None)
            elif self._stager.is_loading(key) or self._prefetcher.will_read(key, request.tenant):
                origins.append((source.name, 0))  # its bytes are in the source's backlog, and must not count twice
            else:
                origins.append((source.name, request.chunk_bytes))
        return origins

    async def _probe(self, key: bytes, request: Stage, used_at: int, locate: Locator) -> None:
        """Reads one chunk that nobody waits for, or a source that was once slow would never be measured again."""
        options = StagingOptions(
            locate, request.chunk_bytes, used_at, request.tenant, room_timeout_s=0, read_timeout_s=request.deadline_s
        )
        staged = await self._stager.stage([key], options)
        self._stager.release(staged.slots)


def _keys_to_probe(keys: Sequence[bytes], sources: Sequence[Source | None], plan: RestorePlan) -> list[bytes]:
    """The first chunk that the plan leaves out of each source that has been idle for a while."""
    left_out = [*range(plan.start), *range(plan.end, len(keys))]
    seen: set[str] = set()
    to_probe = []
    for index in left_out:
        source = sources[index]
        if source is not None and source.name not in seen:
            seen.add(source.name)
            if _is_due_for_a_probe(source):
                to_probe.append(keys[index])
    return to_probe


def _is_due_for_a_probe(source: Source) -> bool:
    idle_s = time.monotonic() - source.meter.updated_at
    return not source.meter.backlog_bytes and idle_s > _PROBE_INTERVAL_S
