"""`report.html`: one file, which loads nothing else."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jinja2

from kvgrid.tools.bench.document import PERCENTILES, TIERS, Figures, RunSummary, Summary
from kvgrid.tools.bench.plots import Bar, Point, line_chart, share_chart
from kvgrid.tools.bench.remarks import remarks
from kvgrid.tools.bench.tables import detail_table, run_name, run_table, tier_label
from kvgrid.units import number, percent, seconds, size

_TEMPLATE = Path(__file__).parent / "page.html"
_FACTS_IN_BYTES = ("dram", "disk", "drive_rate", "memory_bytes")


class _Metric(NamedTuple):
    """A figure that is plotted over time, and by load."""

    title: str
    value: Callable[[Figures], float | None]
    format: Callable[[float], str]
    log_scale: bool = False


class _Details(NamedTuple):
    """One run's table, with a column for each time window and for each lane."""

    name: str
    columns: list[str]
    rows: list[list[str]]


_METRICS = [
    _Metric("Median time to first token", lambda figures: figures["ttft_s"]["p50"], seconds, log_scale=True),
    _Metric(
        "95th percentile of time to first token", lambda figures: figures["ttft_s"]["p95"], seconds, log_scale=True
    ),
    _Metric("Requests per second", lambda figures: figures["requests_per_s"], number),
    _Metric("Hit rate", lambda figures: figures["hit_rate"], percent),
    _Metric("GPU joules per request", lambda figures: figures["joules_per_request"], number),
]


def render_page(summary: Summary) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(_TEMPLATE.read_text())
    runs = summary["runs"]
    return template.render(
        summary=summary,
        names=[run_name(summary, run) for run in runs],
        rows=run_table(runs),
        remarks=list(remarks(summary)),
        plots=[plot for plot in _plots(summary) if plot],
        details=[_details(run_name(summary, run), run) for run in runs],
        facts={"Hardware of the client": _facts(summary["hardware"]), "Settings": _facts(summary["study"])},
    )


def _details(name: str, run: RunSummary) -> _Details:
    window_headings = [f"from {number(window['start_s'])} s" for window in run["windows"]]
    return _Details(
        name=name,
        columns=[*window_headings, *run["lanes"]],
        rows=detail_table([*run["windows"], *run["lanes"].values()]),
    )


def _plots(summary: Summary) -> Iterator[str | None]:
    """Each plot as SVG, or None if it has nothing to show."""
    runs = {run_name(summary, run): run for run in summary["runs"]}
    note = " (simulated)" if summary["simulated"] else ""
    if summary["headroom"]:
        is_trace = summary["study"]["workload"] == "trace"
        load_label = "Speed of the trace's clock" if is_trace else "Requests in flight"
        for metric in _METRICS:
            yield _plot_by_load(runs, metric, load_label, note)
    for metric in _METRICS:
        yield _plot_over_time(runs, metric, note)
    yield _plot_hits_by_tier(runs, note)
    yield _plot_ttft_percentiles(runs, note)


def _plot_by_load(runs: Mapping[str, RunSummary], metric: _Metric, load_label: str, note: str) -> str | None:
    series: dict[str, list[Point]] = {}
    for run in sorted(runs.values(), key=lambda run: run["load"]):
        series.setdefault(run["arm"], []).append(Point(run["load"], metric.value(run)))
    return line_chart(f"{metric.title}, by load{note}", series, load_label, metric.format, metric.log_scale)


def _plot_over_time(runs: Mapping[str, RunSummary], metric: _Metric, note: str) -> str | None:
    series: dict[str, list[Point]] = {name: [] for name in runs}
    for name, run in runs.items():
        for window in run["windows"]:
            middle_s = window["start_s"] + window["duration_s"] / 2
            series[name].append(Point(middle_s, metric.value(window)))
    title = f"{metric.title}, over time{note}"
    return line_chart(title, series, "Seconds into the run", metric.format, metric.log_scale)


def _plot_hits_by_tier(runs: Mapping[str, RunSummary], note: str) -> str | None:
    tiers = [tier for tier in TIERS if any(run["hit_rate_by_tier"].get(tier) for run in runs.values())]
    bars = []
    for name, run in runs.items():
        if run["hit_rate"] is not None and run["ceiling_hit_rate"] is not None:
            shares = [run["hit_rate_by_tier"].get(tier, 0.0) for tier in tiers]
            bars.append(Bar(name, shares, mark=run["ceiling_hit_rate"]))
    legend = [tier_label(tier) for tier in tiers]
    return share_chart(f"Hits by tier{note}; the line is the ceiling", bars, legend)


def _plot_ttft_percentiles(runs: Mapping[str, RunSummary], note: str) -> str | None:
    series = {name: [Point(rank, run["ttft_s"][f"p{rank}"]) for rank in PERCENTILES] for name, run in runs.items()}
    return line_chart(f"Time to first token, by percentile{note}", series, "Percentile", seconds, log_scale=True)


def _facts(facts: Mapping[str, object]) -> list[tuple[str, str]]:
    """The name and the text of each member that has a value."""
    return [
        (name.removesuffix("_bytes"), _fact_text(name, value)) for name, value in facts.items() if value is not None
    ]


def _fact_text(name: str, value: object) -> str:
    if name in _FACTS_IN_BYTES and isinstance(value, int):
        return size(value)
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return str(value)
