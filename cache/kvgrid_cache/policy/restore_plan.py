"""The choice between restoring a prefix, recomputing it, and doing both at once. Free of I/O and clocks."""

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
    patience_s: float
    """Waiting longer for them than this would be worse than having restored nothing."""


def plan_restore(
    origins: Sequence[Origin],
    meters: Mapping[str, Meter],
    compute_s: Callable[[int], float],
    concurrent_requests: int = 0,
    split_costs_s: float | None = None,
) -> RestorePlan:
    """Minimises the time that all requests lose.

    Waiting delays only this request. Computing also delays the engine's `concurrent_requests`.
    `compute_s(n)` is the time to compute the first n chunks. Without `split_costs_s`, `start` is 0.
    """
    others = min(concurrent_requests, _MAX_CONCURRENT_REQUESTS)
    computed = [compute_s(count) for count in range(len(origins) + 1)]
    costs = [wait + (1 + others) * (computed[-1] - computed[end]) for end, wait in enumerate(_waits(origins, meters))]
    start, end = 0, min(reversed(range(len(costs))), key=costs.__getitem__)
    if split_costs_s is not None:
        tails = _waits(reversed(origins), meters)[::-1]
        splits = {m: max(computed[m], tails[m]) + others * computed[m] for m in range(1, len(origins))}
        split_point = min(splits, key=splits.__getitem__, default=0)
        if split_point and splits[split_point] + (1 + others) * split_costs_s < (1 - _SPLIT_GAIN) * costs[end]:
            start, end = split_point, len(origins)
    return RestorePlan(start, end, (1 + others) * computed[end])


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
