"""Computes the figures of `report.json` from a journal's entries."""

from collections import Counter
from collections.abc import Sequence
from math import ceil, inf

import numpy as np

from kvgrid.tools.bench.client import UNKNOWN_TIER
from kvgrid.tools.bench.document import (
    PERCENTILES,
    TIERS,
    TTFT_LIMITS_S,
    Figures,
    Headroom,
    PacedSteps,
    Percentiles,
    RunSummary,
    Summary,
    WindowFigures,
)
from kvgrid.tools.bench.journal import ArmFailure, Energy, Header, Run, RunStart, Sample
from kvgrid.tools.bench.study import SavedStudy
from kvgrid_cache.types.chunk import Tier

_MAX_ERRORS_SHOWN = 5
_SATURATION_GAIN = 1.1
_WORKING_SET_LANES = ("steady", "documents")
_HOUR_S = 3600


def summarise(header: Header, runs: Sequence[Run], failures: Sequence[ArmFailure] = ()) -> Summary:
    """Leaves out the runs in which no request ended."""
    summaries = [_summarise_run(run, header.study) for run in runs if run.samples]
    return Summary(
        format=header.format,
        kvgrid=header.kvgrid,
        started=header.started,
        simulated=any(run["simulated"] for run in summaries),
        study=header.study,
        hardware=header.hardware,
        runs=summaries,
        headroom=_headroom(summaries),
        failed_arms={failure.arm: failure.reason for failure in failures},
    )


def is_saturated(throughput: float, best_at_lower_loads: float) -> bool:
    return throughput <= _SATURATION_GAIN * best_at_lower_loads


def _summarise_run(run: Run, study: SavedStudy) -> RunSummary:
    last_end_s = max(sample.ended_s for sample in run.samples)
    duration_s = min(run.start.duration_s or inf, last_end_s)
    working_set_tokens = _working_set_tokens(run, study)
    hbm_tokens = (study.get("hbm_tokens") or 0) * study.get("replicas", 1)
    errors = Counter(sample.error for sample in run.samples if sample.error)
    return {
        "arm": run.start.arm,
        "load": run.start.load,
        "model": run.start.model,
        "gpus": run.start.gpus,
        "simulated": run.start.simulated,
        "paced_steps": _paced_steps(run),
        "working_set_tokens": working_set_tokens,
        "working_set_to_hbm": _ratio(working_set_tokens, hbm_tokens),
        "complete": run.end is not None,
        "distinct_tokens": run.end.distinct_tokens if run.end else None,
        "failed_warm_ups": run.end.failed_warm_ups if run.end else None,
        "left_out": run.end.left_out if run.end else None,
        **_figures(run.samples, duration_s, run.start, joules=_joules(run.energy, 0.0, duration_s)),
        "errors": dict(errors.most_common(_MAX_ERRORS_SHOWN)),
        "shortfalls": dict(Counter(sample.shortfall for sample in run.samples if sample.shortfall)),
        "replicas": dict(Counter(sample.replica for sample in run.samples if sample.replica)),
        "lanes": _lanes(run, duration_s),
        "windows": _windows(run, duration_s, study["windows"]),
    }


def _lanes(run: Run, duration_s: float) -> dict[str, Figures]:
    """Lanes run at the same time, so the energy cannot be divided among them."""
    figures = {}
    for lane in sorted({sample.lane for sample in run.samples}):
        samples = [sample for sample in run.samples if sample.lane == lane]
        figures[lane] = _figures(samples, duration_s, run.start, joules=None)
    return figures


def _windows(run: Run, duration_s: float, count: int) -> list[WindowFigures]:
    """A request belongs to the window in which it ended.

    One that ends after the run's duration adds to the last window's latencies, hits and failures, but to no rate.
    """
    width_s = duration_s / count
    samples_by_window: list[list[Sample]] = [[] for _ in range(count)]
    for sample in run.samples:
        number = min(count - 1, int(sample.ended_s / width_s))
        samples_by_window[number].append(sample)
    windows: list[WindowFigures] = []
    for number, samples in enumerate(samples_by_window):
        start_s = number * width_s
        end_s = (number + 1) * width_s
        figures = _figures(samples, end_s - start_s, run.start, joules=_joules(run.energy, start_s, end_s))
        windows.append({"start_s": start_s, **figures})
    return windows


def _paced_steps(run: Run) -> PacedSteps | None:
    counts = run.end.paced_steps if run.end else None
    if counts is None:
        return None
    return PacedSteps(
        steps=counts.steps,
        late_steps=counts.late_steps,
        late_s=counts.late_s,
        busy_s=counts.busy_s,
        late_share=_ratio(counts.late_steps, counts.steps),
        late_time_share=_ratio(counts.late_s, counts.late_s + counts.busy_s),
    )


def _working_set_tokens(run: Run, study: SavedStudy) -> int | None:
    lengths = [sample.prompt_tokens for sample in run.samples if sample.lane in _WORKING_SET_LANES]
    if not lengths:
        return None
    return round(study["sessions"] * sum(lengths) / len(lengths))


def _figures(samples: Sequence[Sample], duration_s: float, run: RunStart, joules: float | None) -> Figures:
    succeeded = [sample for sample in samples if sample.error is None]
    failed = len(samples) - len(succeeded)
    in_time = [sample for sample in samples if sample.succeeded_within(run.duration_s)]
    output_tokens = sum(sample.output_tokens for sample in in_time)
    gpu_hours = run.gpus * duration_s / _HOUR_S

    ttfts = [sample.ttft_s or 0.0 for sample in succeeded]
    times_per_token = [_time_per_token_s(sample) for sample in succeeded if sample.output_tokens > 1]
    ttft_under_s = {str(limit): _ratio(sum(ttft < limit for ttft in ttfts), len(samples)) for limit in TTFT_LIMITS_S}

    prompt_tokens = sum(sample.prompt_tokens for sample in samples)
    ceiling_tokens = sum(sample.ceiling_tokens for sample in samples)
    recomputed_tokens = sum(max(0, sample.ceiling_tokens - sample.cached_tokens) for sample in succeeded)
    cached_by_tier: Counter[str] = Counter()
    for sample in succeeded:
        cached_by_tier.update(sample.cached)
    reports_hits = bool(cached_by_tier)

    return Figures(
        duration_s=duration_s,
        requests=len(samples),
        succeeded=len(succeeded),
        failed=failed,
        stalled=sum(sample.stalled for sample in samples),
        requests_per_s=len(in_time) / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        requests_per_gpu_hour=_ratio(len(in_time), gpu_hours),
        output_tokens_per_gpu_hour=_ratio(output_tokens, gpu_hours),
        joules_per_request=_ratio(joules, len(in_time)),
        ttft_s=_percentiles(ttfts, failed),
        time_per_token_s=_percentiles(times_per_token, failed),
        total_s=_percentiles([sample.total_s for sample in succeeded], failed),
        ttft_under_s=ttft_under_s,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        recomputed_tokens=recomputed_tokens if reports_hits else None,
        hit_rate=_ratio(cached_by_tier.total(), prompt_tokens) if reports_hits else None,
        hit_rate_by_tier={tier: cached_by_tier[tier] / prompt_tokens for tier in TIERS if tier in cached_by_tier},
        ceiling_hit_rate=_ratio(ceiling_tokens, prompt_tokens),
    )


def _time_per_token_s(sample: Sample) -> float:
    """The mean over the tokens after the first."""
    decode_s = sample.total_s - (sample.ttft_s or 0.0)
    return decode_s / (sample.output_tokens - 1)


def _ratio(part: float | None, whole: float) -> float | None:
    return part / whole if part is not None and whole else None


def _percentiles(times_s: list[float], failed: int) -> Percentiles:
    """By nearest rank. The `failed` requests rank after all the times."""
    ranked = sorted(times_s)
    percentiles: Percentiles = {}
    for percent in PERCENTILES:
        rank = ceil((len(ranked) + failed) * percent / 100)
        percentiles[f"p{percent}"] = ranked[rank - 1] if 1 <= rank <= len(ranked) else None
    return percentiles


def _joules(readings: Sequence[Energy], start_s: float, end_s: float) -> float | None:
    """The energy used between two times, interpolated from the readings."""
    if len(readings) < 2:
        return None
    times_s = [reading.at_s for reading in readings]
    totals = [reading.joules for reading in readings]
    at_start, at_end = np.interp([start_s, end_s], times_s, totals)
    return float(at_end - at_start)


def _headroom(runs: Sequence[RunSummary]) -> list[Headroom]:
    headroom = []
    for arm in dict.fromkeys(run["arm"] for run in runs):
        complete_runs = [run for run in runs if run["arm"] == arm and run["complete"]]
        if len(complete_runs) >= 2:
            headroom.append(_headroom_of_arm(complete_runs))
    return headroom


def _headroom_of_arm(runs: Sequence[RunSummary]) -> Headroom:
    by_load = sorted(runs, key=lambda run: run["load"])
    throughputs = [run["requests_per_s"] for run in by_load]
    peak = max(by_load, key=lambda run: run["requests_per_s"])
    by_tier = peak["hit_rate_by_tier"]
    restored_share = sum(rate for tier, rate in by_tier.items() if tier not in (Tier.HBM, UNKNOWN_TIER))
    return Headroom(
        arm=peak["arm"],
        peak_load=peak["load"],
        peak_requests_per_s=peak["requests_per_s"],
        times_lowest_load=_ratio(peak["requests_per_s"], throughputs[0]),
        restored_tokens_per_s=restored_share * peak["prompt_tokens"] / peak["duration_s"],
        saturated=is_saturated(throughputs[-1], best_at_lower_loads=max(throughputs[:-1])),
    )
