"""The report's tables, as text that the terminal and the page both show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from kvgrid.tools.bench.client import UNKNOWN_TIER
from kvgrid.tools.bench.document import PERCENTILES, TIERS, TTFT_LIMITS_S, Figures, RunSummary, Summary
from kvgrid.units import number, percent, seconds
from kvgrid_cache.types.chunk import Tier

_TIER_LABELS: dict[str, str] = {
    Tier.HBM: "HBM",
    Tier.DRAM: "DRAM",
    Tier.REMOTE: "other nodes",
    UNKNOWN_TIER: "an unnamed tier",
}
_NO_VALUE = "-"

_Column = TypeVar("_Column", bound=Figures, contravariant=True)


def tier_label(tier: str) -> str:
    return _TIER_LABELS.get(tier, tier)


@dataclass(frozen=True)
class _Row(Generic[_Column]):
    """Says which figure a row of a table shows, and how."""

    label: str
    value: Callable[[_Column], float | None]
    format: Callable[[float], str] = number
    is_latency: bool = False

    def cell(self, column: _Column) -> str:
        value = self.value(column)
        if value is not None:
            return self.format(value)
        return "failed" if self.is_latency and column["failed"] else _NO_VALUE


def _tier_row(tier: str) -> _Row[Figures]:
    return _Row(f"  from {tier_label(tier)}", lambda figures: figures["hit_rate_by_tier"].get(tier), percent)


def _latency_row(label: str, member: Literal["ttft_s", "time_per_token_s", "total_s"], rank: int) -> _Row[Figures]:
    return _Row(f"{label} p{rank}", lambda figures: figures[member][f"p{rank}"], seconds, is_latency=True)


def _ttft_limit_row(limit_s: int) -> _Row[Figures]:
    return _Row(f"TTFT under {limit_s} s", lambda figures: figures["ttft_under_s"][str(limit_s)], percent)


def _of_paced_steps(member: Literal["steps", "late_share", "late_time_share"]) -> Callable[[RunSummary], float | None]:
    return lambda run: run["paced_steps"][member] if run["paced_steps"] else None


_THROUGHPUT_ROWS: list[_Row[Figures]] = [
    _Row("Requests", lambda figures: figures["requests"]),
    _Row("  failed", lambda figures: figures["failed"]),
    _Row("  of those, stalled", lambda figures: figures["stalled"]),
    _Row("Requests/s", lambda figures: figures["requests_per_s"]),
    _Row("Output tokens/s", lambda figures: figures["output_tokens_per_s"]),
    _Row("Requests per GPU-hour", lambda figures: figures["requests_per_gpu_hour"]),
    _Row("Output tokens per GPU-hour", lambda figures: figures["output_tokens_per_gpu_hour"]),
    _Row("GPU joules per request", lambda figures: figures["joules_per_request"]),
]
_WORKING_SET_ROWS: list[_Row[RunSummary]] = [
    _Row("Working set, tokens", lambda run: run["working_set_tokens"]),
    _Row("  times the HBM", lambda run: run["working_set_to_hbm"]),
]
_HIT_ROWS: list[_Row[Figures]] = [
    _Row("Hit rate ceiling", lambda figures: figures["ceiling_hit_rate"], percent),
    _Row("Hit rate", lambda figures: figures["hit_rate"], percent),
    *(_tier_row(tier) for tier in TIERS),
    _Row("Recomputed tokens", lambda figures: figures["recomputed_tokens"]),
]
_LATENCY_ROWS: list[_Row[Figures]] = [
    *(_latency_row("TTFT", "ttft_s", rank) for rank in PERCENTILES),
    *(_ttft_limit_row(limit_s) for limit_s in TTFT_LIMITS_S),
    *(_latency_row("Time per token", "time_per_token_s", rank) for rank in PERCENTILES),
    *(_latency_row("Total time", "total_s", rank) for rank in PERCENTILES),
]
_PACE_ROWS: list[_Row[RunSummary]] = [
    _Row("Simulated GPU steps", _of_paced_steps("steps")),
    _Row("  CPU behind the pace", _of_paced_steps("late_share"), percent),
    _Row("  time lost to that", _of_paced_steps("late_time_share"), percent),
]


def run_table(runs: Sequence[RunSummary]) -> list[list[str]]:
    """A table with a column for each run. A row starts with its label."""
    return _table([*_THROUGHPUT_ROWS, *_WORKING_SET_ROWS, *_HIT_ROWS, *_LATENCY_ROWS, *_PACE_ROWS], runs)


def detail_table(windows_and_lanes: Sequence[Figures]) -> list[list[str]]:
    """Like `run_table`, without the figures that only a whole run has."""
    return _table([*_THROUGHPUT_ROWS, *_HIT_ROWS, *_LATENCY_ROWS], windows_and_lanes)


def _table(rows: Sequence[_Row[_Column]], columns: Sequence[_Column]) -> list[list[str]]:
    """Leaves out a row for which no column has a value."""
    table = []
    for row in rows:
        cells = [row.cell(column) for column in columns]
        if any(cell != _NO_VALUE for cell in cells):
            table.append([row.label, *cells])
    return table


def run_name(summary: Summary, run: RunSummary) -> str:
    """The run's arm, and its load if the runs differ in that."""
    loads = {other["load"] for other in summary["runs"]}
    if len(loads) == 1:
        return run["arm"]
    return f"{run['arm']} at {load_name(summary, run['load'])}"


def load_name(summary: Summary, load: float) -> str:
    return f"{load:g}x" if summary["study"]["workload"] == "trace" else f"{load:g}"
