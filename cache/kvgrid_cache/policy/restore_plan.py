"""The choice between restoring a prefix, recomputing it, and doing both at once. Free of I/O and clocks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kvgrid_cache.types.rates import Meter

_MAX_CONCURRENT_REQUESTS = 3
_SPLIT_GAIN = 0.05
"""A split must promise so much more than it costs, since the rates are only estimates."""

Origin = tuple[str, int] | None
"""A chunk's source and bytes, or None for one that is at hand."""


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
) -> RestorePlan:
    """Minimises the time that all requests lose.

    Waiting delays only this request. Computing also delays the engine's `concurrent_requests`.
    `compute_s(n)` is the time to compute the first n chunks. Without `split_costs_s`, `start` is 0.

    A read is cut off at `deadline_s`. The engine then has to compute the end of the prefix, its most expensive part,
    so a split that ends in time is often better.
    """
    others = min(concurrent_requests, _MAX_CONCURRENT_REQUESTS)
    total = len(origins)
    computed = [compute_s(count) for count in range(total + 1)]
    waits = _waits(origins, meters)
    restore_costs = [waits[end] + (1 + others) * (computed[total] - computed[end]) for end in range(total + 1)]
    longest_first = range(total, -1, -1)
    end = min(longest_first, key=restore_costs.__getitem__)
    end_in_time = min((count for count in longest_first if waits[count] <= deadline_s), key=restore_costs.__getitem__)
    if end_in_time == 0:
        end = 0  # otherwise it asks for all that pays, since the source may be faster than its estimate
    restore = RestorePlan(0, end, (1 + others) * computed[end])
    if split_costs_s is None:
        return restore

    tail_waits = _waits(reversed(origins), meters)[::-1]
    split_costs = {
        start: max(computed[start], tail_waits[start]) + others * computed[start] + (1 + others) * split_costs_s
        for start in range(1, total)
        if tail_waits[start] <= computed[start] + deadline_s
    }
    start = min(split_costs, key=split_costs.__getitem__, default=0)
    if start and split_costs[start] < (1 - _SPLIT_GAIN) * restore_costs[end_in_time]:
        return RestorePlan(start, total, (1 + others) * computed[total])
    return restore


def _waits(origins: Iterable[Origin], meters: Mapping[str, Meter]) -> list[float]:
    """For the first 0, 1, 2... chunks. Sources work in parallel; an unmeasured one is tried as if instant."""
    rates = {name: meter.rate for name, meter in meters.items()}
    queued = {name: meter.backlog_bytes for name, meter in meters.items()}
    waits, wait_s = [0.0], 0.0
    for origin in origins:
        if origin is not None and (rate := rates[origin[0]]):
            queued[origin[0]] += origin[1]
            wait_s = max(wait_s, queued[origin[0]] / rate)
        waits.append(wait_s)
    return waits
