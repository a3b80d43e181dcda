"""The choice between restoring a prefix, recomputing it, and doing both at once. Free of I/O and clocks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kvgrid_cache.policy.restore_costs import MAX_CONCURRENT_REQUESTS, MIN_SPLIT_GAIN
from kvgrid_cache.types.rates import Meter

Origin = tuple[str, int] | None
"""The name of a chunk's source and the bytes to read from it, or None for a chunk that is in the arena."""


class RestorePlan(NamedTuple):
    """The engine computes the chunks before `start` while those from there to `end` arrive."""

    start: int
    end: int
    timeout_s: float
    """Waiting longer for them than this would be worse than having restored nothing."""


def plan_restore(
    origins: Sequence[Origin],
    meters: Mapping[str, Meter],
    compute_s: Callable[[int], float],
    concurrent_requests: int = 0,
    split_costs_s: float | None = None,
    deadline_s: float = math.inf,
    *,
    is_queued: bool = False,
    backlog_bytes: Mapping[str, int] | None = None,
    max_tail: float = math.inf,
) -> RestorePlan:
    """Minimises the time that all requests lose.

    Waiting delays only this request. Computing also delays the engine's `concurrent_requests`. Only a few of
    them count, unless the request `is_queued`: then all of them do, and the sources have time to clear their backlog.
    `compute_s(n)` is the time to compute the first n chunks. Without `split_costs_s`, `start` is 0.

    A read is cut off at `deadline_s`. The engine then has to compute the end of the prefix, its most expensive part,
    so a split that ends in time is often better. A split's tail has at most `max_tail` chunks.

    `backlog_bytes` gives, by source, the reads that will go first and that its meter has not seen.
    """
    other_requests = concurrent_requests if is_queued else min(concurrent_requests, MAX_CONCURRENT_REQUESTS)
    backlogs = {name: meter.backlog_bytes + (backlog_bytes or {}).get(name, 0) for name, meter in meters.items()}
    if is_queued:
        backlogs = dict.fromkeys(meters, 0)
    all_requests = 1 + other_requests
    total = len(origins)
    # These three lists have an item for each number of leading chunks, from 0 to `total`.
    computing_s = [compute_s(chunks) for chunks in range(total + 1)]
    reading_s = _reading_times(origins, meters, backlogs)
    restore_costs = [
        reading_s[end] + all_requests * (computing_s[total] - computing_s[end]) for end in range(total + 1)
    ]

    longest_first = range(total, -1, -1)
    ends_in_time = [end for end in longest_first if reading_s[end] <= deadline_s]
    best_end_in_time = min(ends_in_time, key=restore_costs.__getitem__)
    # If some restore pays within the deadline, ask for all that pays: the source may be faster than its estimate.
    best_end = min(longest_first, key=restore_costs.__getitem__) if best_end_in_time else 0
    restore = RestorePlan(start=0, end=best_end, timeout_s=all_requests * computing_s[best_end])
    if split_costs_s is None:
        return restore

    reading_tail_s = _reading_times(reversed(origins), meters, backlogs)[::-1]
    split_costs = {}
    for start in range(1, total):
        front_s = computing_s[start]
        tail_s = reading_tail_s[start]
        if tail_s <= front_s + deadline_s and total - start <= max_tail:
            split_costs[start] = max(front_s, tail_s) + other_requests * front_s + all_requests * split_costs_s
    best_start = min(split_costs, key=split_costs.__getitem__, default=0)
    if best_start and split_costs[best_start] < (1 - MIN_SPLIT_GAIN) * restore_costs[best_end_in_time]:
        return RestorePlan(start=best_start, end=total, timeout_s=all_requests * computing_s[total])
    return restore


def _reading_times(origins: Iterable[Origin], meters: Mapping[str, Meter], backlogs: Mapping[str, int]) -> list[float]:
    """For the first 0, 1, 2... chunks. Sources work in parallel, and an unmeasured one counts as instant."""
    rates = {name: meter.rate for name, meter in meters.items()}
    queued_bytes = dict(backlogs)
    slowest_s = 0.0
    times = [slowest_s]
    for origin in origins:
        if origin is not None:
            source, size = origin
            if rate := rates[source]:
                queued_bytes[source] += size
                slowest_s = max(slowest_s, queued_bytes[source] / rate)
        times.append(slowest_s)
    return times
