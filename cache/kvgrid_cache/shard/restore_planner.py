"""Decides how much of a prefix to restore. It gives a shard's measurements to `policy/restore_plan.py`."""

import time
from collections.abc import Sequence

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.lower_tier import Locator, Source
from kvgrid_cache.policy.restore_plan import Origin, RestorePlan, plan_restore
from kvgrid_cache.shard.staging import Stager, StagingOptions
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import page_aligned
from kvgrid_cache.types.protocol import Stage, Staged

_MIN_WAIT_S = 0.5
_PROBE_INTERVAL_S = 2.0
_MAX_ARENA_EIGHTHS = 7
"""A restore that is of use only as a whole may take 7/8 of the arena."""

# A split is one more request. It costs a trip to the engine, and a step in which the weights are read.
_SPLIT_TRIP_S = 0.01
_SPLIT_STEP_TOKENS = 64


class RestorePlanner:
    """Chooses between restoring a request's prefix, recomputing it, and doing both at once."""

    def __init__(self, dram: DramTier, stager: Stager, background: Background) -> None:
        self._dram = dram
        self._stager = stager
        self._background = background

    def depth_that_fits(self, request: Stage, staged: Staged) -> int:
        """Where the restore ends. One that is of use only as a whole must end where it still fits in the arena."""
        if request.groups.is_single:
            return staged.matched_length
        quota = self._dram.ledger.limits.get(request.tenant or b"", self._dram.capacity)
        room = min(self._dram.capacity * _MAX_ARENA_EIGHTHS // 8, quota)
        depths = request.groups.depths_within(room // page_aligned(request.chunk_bytes))
        if depths is None or staged.matched_length <= request.first + depths:
            return staged.matched_length
        return request.groups.matched_length(staged.tiers, request.first, request.first + depths)

    def plan(self, request: Stage, keys: list[bytes], end: int, used_at: int, locate: Locator) -> RestorePlan:
        """Which of `keys`, which lead to depth `end`, to restore, and how long to wait for them."""
        prefill = request.prefill
        in_arena = self._dram.published
        if prefill is None or all(key in in_arena for key in keys):
            return RestorePlan(start=0, end=len(keys), timeout_s=request.deadline_s)

        def compute_s(chunks: int) -> float:
            """The time to compute what the first so many of `keys` would restore."""
            if request.groups.is_single:
                depth = request.first + chunks
            elif chunks == len(keys):
                depth = end
            else:
                depth = request.first
            return prefill.seconds(request.first * request.chunk_tokens, depth * request.chunk_tokens)

        sources = [None if key in in_arena else locate(key, ()) for key in keys]
        split_costs_s = _SPLIT_TRIP_S + prefill.seconds(0, _SPLIT_STEP_TOKENS)
        plan = plan_restore(
            self._origins(keys, sources, request.chunk_bytes),
            {source.name: source.meter for source in sources if source},
            compute_s,
            concurrent_requests=request.concurrent_requests,
            split_costs_s=split_costs_s if request.may_split else None,
            deadline_s=request.deadline_s,
        )
        for key in _keys_to_probe(keys, sources, plan):
            self._background.spawn(self._probe(key, request, used_at, locate))
        # The deadline runs from the end of the front: while the engine computes that, nobody is waiting yet.
        deadline_s = compute_s(plan.start) + request.deadline_s
        return RestorePlan(plan.start, plan.end, timeout_s=min(deadline_s, max(_MIN_WAIT_S, plan.timeout_s)))

    def _origins(self, keys: Sequence[bytes], sources: Sequence[Source | None], chunk_bytes: int) -> list[Origin]:
        origins: list[Origin] = []
        for key, source in zip(keys, sources, strict=True):
            if source is None:
                origins.append(None)
            elif self._stager.is_loading(key):
                origins.append((source.name, 0))  # its bytes are in the source's backlog, and must not count twice
            else:
                origins.append((source.name, chunk_bytes))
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
