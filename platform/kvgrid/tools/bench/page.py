"""`report.html`: one file, which loads nothing else."""

from collections.abc import Callable, Iterator
from pathlib import Path

import jinja2

from kvgrid.tools.bench.plots import Point, line_chart, share_chart
from kvgrid.tools.bench.summary import PERCENTILES, TIERS, Figures
from kvgrid.tools.bench.tables import TIER_NAMES, remarks, run_names, table
from kvgrid.units import number, percent, seconds, size

_SIZES = ("dram", "disk", "drive_rate", "memory_bytes")
_Measure = tuple[str, Callable[[Figures], float | None], Callable[[float], str], bool]
_MEASURES: list[_Measure] = [
    ("Median time to first token", lambda figures: figures["ttft_s"]["p50"], seconds, True),
    ("95th percentile of time to first token", lambda figures: figures["ttft_s"]["p95"], seconds, True),
    ("Requests per second", lambda figures: figures["requests_per_s"], number, False),
    ("Hit rate", lambda figures: figures["hit_rate"], percent, False),
    ("GPU joules per request", lambda figures: figures["joules_per_request"], number, False),
]


def render_page(summary: Figures) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((Path(__file__).parent / "page.html").read_text())
    names, runs = run_names(summary), summary["runs"]
    details = [
        {
            "name": name,
            "columns": [f"from {number(window['start_s'])} s" for window in run["windows"]] + list(run["lanes"]),
            "rows": table([*run["windows"], *run["lanes"].values()]),
        }
        for name, run in zip(names, runs, strict=True)
    ]
    return template.render(
        summary=summary,
        names=names,
        rows=table(runs),
        remarks=list(remarks(summary)),
        plots=[plot for plot in _plots(summary) if plot],
        details=details,
        facts={"Hardware of the client": _facts(summary["hardware"]), "Settings": _facts(summary["study"])},
    )


def _plots(summary: Figures) -> Iterator[str | None]:
    runs = dict(zip(run_names(summary), summary["runs"], strict=True))
    note = " (simulated)" if summary["simulated"] else ""
    for title, measure, show, log in _MEASURES if summary["headroom"] else ():
        by_arm: dict[str, list[Point]] = {}
        for run in sorted(runs.values(), key=lambda run: run["load"]):
            by_arm.setdefault(run["arm"], []).append((run["load"], measure(run)))
        axis = "Speed of the trace's clock" if summary["study"]["workload"] == "trace" else "Requests in flight"
        yield line_chart(f"{title}, by load{note}", by_arm, axis, show, log)
    for title, measure, show, log in _MEASURES:
        over_time = {
            name: [(window["start_s"] + window["duration_s"] / 2, measure(window)) for window in run["windows"]]
            for name, run in runs.items()
        }
        yield line_chart(f"{title}, over time{note}", over_time, "Seconds into the run", show, log)
    tiers = [tier for tier in TIERS if any(run["hit_rate_by_tier"].get(tier) for run in runs.values())]
    bars = [
        (name, [run["hit_rate_by_tier"].get(tier, 0.0) for tier in tiers], run["ceiling_hit_rate"])
        for name, run in runs.items()
        if run["hit_rate"] is not None
    ]
    yield share_chart(f"Hits by tier{note}; the line is the ceiling", bars, [TIER_NAMES[tier] for tier in tiers])
    ranks = {name: [(rank, run["ttft_s"][f"p{rank}"]) for rank in PERCENTILES] for name, run in runs.items()}
    yield line_chart(f"Time to first token, by percentile{note}", ranks, "Percentile", seconds, log=True)


def _facts(facts: Figures) -> list[tuple[str, str]]:
    def show(name: str, value: object) -> str:
        if name in _SIZES and isinstance(value, int):
            return size(value)
        return ", ".join(map(str, value)) or "none" if isinstance(value, list) else str(value)

    return [(name.removesuffix("_bytes"), show(name, value)) for name, value in facts.items() if value is not None]
