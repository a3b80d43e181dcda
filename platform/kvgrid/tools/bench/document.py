"""The JSON document in `report.json`. It is a public format: members may be added, but none changed.

A failed request counts as infinitely slow, as no throughput, and as no hit. A figure is None where it is unknown.
"""

from typing import TypedDict

from kvgrid.tools.bench.client import UNKNOWN_TIER
from kvgrid.tools.bench.hardware import Hardware
from kvgrid.tools.bench.study import SavedStudy
from kvgrid_cache.types.chunk import Tier

PERCENTILES = (50, 90, 95, 99)
TTFT_LIMITS_S = (1, 2, 5)
TIERS = (*(tier.value for tier in Tier), UNKNOWN_TIER)

Percentiles = dict[str, float | None]
"""`p50` and so on, for each of `PERCENTILES`. None where that rank is a failed request, or there is no request."""


class Figures(TypedDict):
    """The figures of some requests: those of a run, of one of its time windows, or of one of its lanes."""

    duration_s: float
    requests: int
    succeeded: int
    failed: int
    stalled: int
    """Of the failed ones."""
    requests_per_s: float
    """This and the next four count only the requests that succeeded within the run's duration."""
    output_tokens_per_s: float
    requests_per_gpu_hour: float | None
    output_tokens_per_gpu_hour: float | None
    joules_per_request: float | None
    ttft_s: Percentiles
    time_per_token_s: Percentiles
    total_s: Percentiles
    ttft_under_s: dict[str, float | None]
    """For each of `TTFT_LIMITS_S`, the share of the requests that had their first token sooner."""
    prompt_tokens: int
    output_tokens: int
    recomputed_tokens: int | None
    """Tokens that had been sent before, and were computed all the same."""
    hit_rate: float | None
    hit_rate_by_tier: dict[str, float]
    """For those of `TIERS` that the server reported."""
    ceiling_hit_rate: float | None


class WindowFigures(Figures):
    """The figures of the requests that ended within one time window."""

    start_s: float


class PacedSteps(TypedDict):
    """Says how far the CPU fell behind a paced arm's simulated GPU. `StepCounts` explains the first four members."""

    steps: int
    late_steps: int
    late_s: float
    busy_s: float
    late_share: float | None
    late_time_share: float | None


class RunSummary(Figures):
    """The figures of one arm at one load. `RunStart` and `RunEnd` explain the members that come from them."""

    arm: str
    load: float
    model: str
    gpus: int
    simulated: bool
    paced_steps: PacedSteps | None
    working_set_tokens: int | None
    """The tokens that one pass over the active sessions or the documents sends, on average."""
    working_set_to_hbm: float | None
    complete: bool
    """False if the run was cut short. The next three are then None."""
    distinct_tokens: int | None
    failed_warm_ups: int | None
    left_out: int | None
    errors: dict[str, int]
    """The number of requests for each of the five commonest errors."""
    shortfalls: dict[str, int]
    replicas: dict[str, int]
    lanes: dict[str, Figures]
    windows: list[WindowFigures]


class Headroom(TypedDict):
    """Says where the throughput peaked, for an arm that ran at several loads."""

    arm: str
    peak_load: float
    peak_requests_per_s: float
    times_lowest_load: float | None
    """The peak's throughput over that at the lowest load."""
    restored_tokens_per_s: float
    saturated: bool
    """Whether the highest load added at most 10% to the throughput."""


class Summary(TypedDict):
    """The whole document."""

    format: int
    kvgrid: str
    started: str
    simulated: bool
    study: SavedStudy
    hardware: Hardware
    runs: list[RunSummary]
    headroom: list[Headroom]
    failed_arms: dict[str, str]
    """The reason, by arm."""
