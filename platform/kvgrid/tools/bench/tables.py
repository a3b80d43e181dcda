"""The report's tables and remarks, as text that the terminal and the page both show."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kvgrid.tools.bench.summary import PERCENTILES, TIERS, TTFT_LIMITS_S, Figures
from kvgrid.units import number, percent, seconds

TIER_NAMES = {"hbm": "HBM", "dram": "DRAM", "disk": "disk", "remote": "other nodes", "unknown": "an unnamed tier"}


class Row(NamedTuple):
    label: str
    path: tuple[str, ...]
    show: Callable[[float], str]
    is_latency: bool = False

    def value(self, figures: Figures) -> Any:
        key, *inner = self.path
        value = figures.get(key)  # a window or a lane lacks the figures of a whole run
        return value.get(inner[0]) if inner and value is not None else value

    def cell(self, figures: Figures) -> str:
        if (value := self.value(figures)) is not None:
            return self.show(value)
        return "failed" if self.is_latency and figures["failed"] else "-"


def _latencies(label: str, key: str) -> list[Row]:
    return [Row(f"{label} p{rank}", (key, f"p{rank}"), seconds, is_latency=True) for rank in PERCENTILES]


_ROWS = [
    Row("Requests", ("requests",), number),
    Row("  failed", ("failed",), number),
    Row("  of those, stalled", ("stalled",), number),
    Row("Requests/s", ("requests_per_s",), number),
    Row("Output tokens/s", ("output_tokens_per_s",), number),
    Row("Requests per GPU-hour", ("requests_per_gpu_hour",), number),
    Row("Output tokens per GPU-hour", ("output_tokens_per_gpu_hour",), number),
    Row("GPU joules per request", ("joules_per_request",), number),
    Row("Working set, tokens", ("working_set_tokens",), number),
    Row("  times the HBM", ("working_set_to_hbm",), number),
    Row("Hit rate ceiling", ("ceiling_hit_rate",), percent),
    Row("Hit rate", ("hit_rate",), percent),
    *(Row(f"  from {TIER_NAMES[tier]}", ("hit_rate_by_tier", tier), percent) for tier in TIERS),
    Row("Recomputed tokens", ("recomputed_tokens",), number),
    *_latencies("TTFT", "ttft_s"),
    *(Row(f"TTFT under {limit} s", ("ttft_under_s", str(limit)), percent) for limit in TTFT_LIMITS_S),
    *_latencies("Time per token", "time_per_token_s"),
    *_latencies("Total time", "total_s"),
    Row("Simulated GPU steps", ("paced_steps", "steps"), number),
    Row("  CPU behind the pace", ("paced_steps", "late_share"), percent),
    Row("  time lost to that", ("paced_steps", "late_time_share"), percent),
]


def table(columns: Sequence[Figures]) -> list[list[str]]:
    """A row for each figure that some column has."""
    rows = [[row.label, *(row.cell(column) for column in columns)] for row in _ROWS]
    return [row for row in rows if set(row[1:]) != {"-"}]


def run_names(summary: Figures) -> list[str]:
    several_loads = len({run["load"] for run in summary["runs"]}) > 1
    return [
        f"{run['arm']} at {load_name(summary, run['load'])}" if several_loads else run["arm"] for run in summary["runs"]
    ]


def load_name(summary: Figures, load: float) -> str:
    return f"{load:g}x" if summary["study"]["workload"] == "trace" else f"{load:g}"


def _simulation(study: Figures) -> str:
    if not study.get("pace"):
        return "Every figure is simulated: the server is a paced engine. Its log says how often the CPU fell behind."
    return (
        f"Every figure is simulated: vLLM ran on a CPU at the pace of {study['pace']}, "
        f"with drives that read {number(study['drive_rate'] / 1e9)} GB/s."
    )


def _comparison(run: Figures, base: Figures) -> str:
    gains = [f"{number(run['requests_per_s'] / base['requests_per_s'])}x the requests"]
    for rank in ("p50", "p99"):
        if (ours := run["ttft_s"][rank]) and (theirs := base["ttft_s"][rank]):
            ratio, way = (theirs / ours, "lower") if ours < theirs else (ours / theirs, "higher")
            gains.append(f"TTFT {rank} {number(ratio)}x {way}")
    return ", ".join(gains) + (" (simulated)" if run["simulated"] else "")


def remarks(summary: Figures) -> Iterator[str]:
    """Comparisons with the first arm and with vLLM's tiers, each sweep's outcome, and whatever makes a run doubtful."""
    runs = list(zip(run_names(summary), summary["runs"], strict=True))
    if summary["simulated"]:
        yield _simulation(summary["study"])
    for name, run in runs:
        first, *others = (other for _, other in runs if other["load"] == run["load"])
        bases = [first]
        if run is not first and not run["arm"].startswith("vllm-"):
            bases += [other for other in others if other["arm"].startswith("vllm-")]
        for base in bases:
            if base["arm"] != run["arm"] and base["requests_per_s"]:
                yield f"{name} against {base['arm']}: {_comparison(run, base)}."
    for sweep in summary["headroom"]:
        end = "and more load adds nothing" if sweep["saturated"] else "and was still rising"
        yield (
            f"{sweep['arm']} peaks at load {load_name(summary, sweep['peak_load'])} with "
            f"{number(sweep['peak_requests_per_s'])} requests/s ({number(sweep['times_lowest_load'] or 0)}x the lowest "
            f"load's; {number(sweep['restored_tokens_per_s'])} tokens/s restored from kvgrid's tiers), {end}."
        )
    for name, run in runs:
        if not run["complete"]:
            yield f"{name} was cut short."
        if run["hit_rate"] is None and run["succeeded"]:
            yield f"{name} reports no cached tokens. For vLLM, pass --enable-prompt-tokens-details."
        if run["failed_warm_ups"]:
            yield f"{name}: {run['failed_warm_ups']} warm-up requests failed, so its cache began colder than it should."
        for error, count in run["errors"].items():
            yield f"{name}: {count} failed with: {error}"
    for arm, reason in summary["failed_arms"].items():
        yield f"{arm} failed: {reason}"
    if any(run["arm"] == "vllm-fs" for _, run in runs):
        yield "vllm-fs has no disk budget, and uses the first cache directory alone."
    if left_out := max((run["left_out"] or 0 for _, run in runs), default=0):
        yield f"{left_out:,} of the trace's requests could not be used: they, or earlier turns, outgrow the context."
