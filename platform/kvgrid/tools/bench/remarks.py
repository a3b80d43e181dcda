"""The sentences that the terminal and the page show with the report's tables."""

from collections.abc import Iterator, Sequence

from kvgrid.tools.bench.document import Headroom, RunSummary, Summary
from kvgrid.tools.bench.study import SavedStudy
from kvgrid.tools.bench.tables import load_name, run_name
from kvgrid.units import number


def remarks(summary: Summary) -> Iterator[str]:
    """The comparisons between arms, the outcome of each sweep, and whatever makes a run doubtful."""
    runs = summary["runs"]
    if summary["simulated"]:
        yield _simulation_notice(summary["study"])
    for run in runs:
        for baseline in _baselines(run, runs):
            yield f"{run_name(summary, run)} against {baseline['arm']}: {_comparison(run, baseline)}."
    for headroom in summary["headroom"]:
        yield _sweep_outcome(summary, headroom)
    for run in runs:
        yield from _warnings(run_name(summary, run), run)
    for arm, reason in summary["failed_arms"].items():
        yield f"{arm} failed: {reason}"
    if any(run["arm"] == "vllm-fs" for run in runs):
        yield "vllm-fs has no disk budget, and uses the first cache directory alone."
    left_out = max((run["left_out"] or 0 for run in runs), default=0)
    if left_out:
        yield f"{left_out:,} of the trace's requests could not be used: they, or earlier turns, outgrow the context."


def _simulation_notice(study: SavedStudy) -> str:
    pace = study.get("pace")
    drive_rate = study.get("drive_rate")
    if not pace or drive_rate is None:
        return "Every figure is simulated: the server is a paced engine. Its log says how often the CPU fell behind."
    return (
        f"Every figure is simulated: vLLM ran on a CPU at the pace of {pace}, "
        f"with drives that read {number(drive_rate / 1e9)} GB/s."
    )


def _baselines(run: RunSummary, runs: Sequence[RunSummary]) -> list[RunSummary]:
    """The runs at the same load to compare this one with: the first arm's, and those with vLLM's own tiers."""
    first, *others = [other for other in runs if other["load"] == run["load"]]
    candidates = [first]
    if run is not first and not _uses_vllm_tiers(run):
        candidates += [other for other in others if _uses_vllm_tiers(other)]
    return [other for other in candidates if other["arm"] != run["arm"] and other["requests_per_s"]]


def _uses_vllm_tiers(run: RunSummary) -> bool:
    return run["arm"].startswith("vllm-")


def _comparison(run: RunSummary, baseline: RunSummary) -> str:
    parts = [f"{number(run['requests_per_s'] / baseline['requests_per_s'])}x the requests"]
    for rank in ("p50", "p99"):
        ttft_s = run["ttft_s"][rank]
        baseline_ttft_s = baseline["ttft_s"][rank]
        if not ttft_s or not baseline_ttft_s:
            continue
        if ttft_s < baseline_ttft_s:
            parts.append(f"TTFT {rank} {number(baseline_ttft_s / ttft_s)}x lower")
        else:
            parts.append(f"TTFT {rank} {number(ttft_s / baseline_ttft_s)}x higher")
    note = " (simulated)" if run["simulated"] else ""
    return ", ".join(parts) + note


def _sweep_outcome(summary: Summary, headroom: Headroom) -> str:
    trend = "and more load adds nothing" if headroom["saturated"] else "and was still rising"
    return (
        f"{headroom['arm']} peaks at load {load_name(summary, headroom['peak_load'])} "
        f"with {number(headroom['peak_requests_per_s'])} requests/s "
        f"({number(headroom['times_lowest_load'] or 0)}x the lowest load's; "
        f"{number(headroom['restored_tokens_per_s'])} tokens/s restored from kvgrid's tiers), {trend}."
    )


def _warnings(name: str, run: RunSummary) -> Iterator[str]:
    if not run["complete"]:
        yield f"{name} was cut short."
    if run["hit_rate"] is None and run["succeeded"]:
        yield f"{name} reports no cached tokens. For vLLM, pass --enable-prompt-tokens-details."
    if run["failed_warm_ups"]:
        yield f"{name}: {run['failed_warm_ups']} warm-up requests failed, so its cache began colder than it should."
    for error, count in run["errors"].items():
        yield f"{name}: {count} failed with: {error}"
