"""The figures of `report.json`. A failed request counts as infinitely slow, as no throughput, and as no hit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from math import ceil, inf
from typing import Any

import numpy as np

from kvgrid.tools.bench.journal import ArmFailure, Energy, Header, Run, RunStart, Sample

PERCENTILES = (50, 90, 95, 99)
TTFT_LIMITS_S = (1, 2, 5)
TIERS = ("hbm", "dram", "disk", "remote", "unknown")
_COMMONEST_ERRORS = 5

Figures = dict[str, Any]


def summarise(header: Header, runs: Sequence[Run], failures: Sequence[ArmFailure] = ()) -> Figures:
    summaries = [_summarise_run(run, header.study) for run in runs if run.samples]
    return {
        "format": header.format,
        "kvgrid": header.kvgrid,
        "started": header.started,
        "simulated": any(run["simulated"] for run in summaries),
        "study": header.study,
        "hardware": header.hardware,
        "runs": summaries,
        "headroom": _headroom(summaries),
        "failed_arms": {failure.arm: failure.reason for failure in failures},
    }


def _summarise_run(run: Run, study: dict[str, Any]) -> Figures:
    """A request belongs to the window in which it ended.

    One that ends after the run's duration adds to the last window's latencies, hits and failures, but to no rate.
    """
    windows = study["windows"]
    duration_s = min(run.start.duration_s or inf, max(sample.ended_s for sample in run.samples))
    width_s = duration_s / windows
    groups: list[list[Sample]] = [[] for _ in range(windows)]
    for sample in run.samples:
        groups[min(windows - 1, int(sample.ended_s / width_s))].append(sample)
    lanes = {sample.lane for sample in run.samples}

    def figures(samples: Sequence[Sample], start_s: float = 0.0, end_s: float = duration_s) -> Figures:
        return _figures(samples, end_s - start_s, run.start, _joules(run.energy, start_s, end_s))

    return {
        "arm": run.start.arm,
        "load": run.start.load,
        "model": run.start.model,
        "gpus": run.start.gpus,
        "simulated": run.start.simulated,
        "paced_steps": _paced_steps(run),
        **_working_set(run, study),
        "complete": run.end is not None,
        "distinct_tokens": run.end and run.end.distinct_tokens,
        "failed_warm_ups": run.end and run.end.failed_warm_ups,
        "left_out": run.end and run.end.left_out,
        **figures(run.samples),
        "errors": dict(Counter(sample.error for sample in run.samples if sample.error).most_common(_COMMONEST_ERRORS)),
        "shortfalls": dict(Counter(sample.shortfall for sample in run.samples if sample.shortfall)),
        "replicas": dict(Counter(sample.replica for sample in run.samples if sample.replica)),
        "lanes": {
            lane: _figures([sample for sample in run.samples if sample.lane == lane], duration_s, run.start, None)
            for lane in sorted(lanes)
        },
        "windows": [
            {"start_s": number * width_s, **figures(group, number * width_s, (number + 1) * width_s)}
            for number, group in enumerate(groups)
        ],
    }


def _paced_steps(run: Run) -> Figures | None:
    counts = run.end.paced_steps if run.end else None
    if counts is None:
        return None
    shares = {
        "late_share": _ratio(counts.late_steps, counts.steps),
        "late_time_share": _ratio(counts.late_s, counts.late_s + counts.busy_s),
    }
    return asdict(counts) | shares


def _working_set(run: Run, study: dict[str, Any]) -> Figures:
    """The tokens that one pass over the active sessions or the documents sends, on average."""
    prompts = [sample.prompt_tokens for sample in run.samples if sample.lane in ("steady", "documents")]
    tokens = round(study["sessions"] * sum(prompts) / len(prompts)) if prompts else None
    hbm_tokens = (study.get("hbm_tokens") or 0) * study.get("replicas", 1)
    return {"working_set_tokens": tokens, "working_set_to_hbm": _ratio(tokens, hbm_tokens)}


def _figures(samples: Sequence[Sample], duration_s: float, run: RunStart, joules: float | None) -> Figures:
    good = [sample for sample in samples if sample.error is None]
    in_time = [sample for sample in good if sample.ended_s <= (run.duration_s or inf)]
    failures = [inf] * (len(samples) - len(good))
    ttfts = [sample.ttft_s or 0.0 for sample in good]
    per_token = [
        (sample.total_s - ttft) / (sample.output_tokens - 1)
        for sample, ttft in zip(good, ttfts, strict=True)
        if sample.output_tokens > 1
    ]
    prompt_tokens, output_tokens = sum(s.prompt_tokens for s in samples), sum(s.output_tokens for s in in_time)
    cached: Counter[str] = Counter()
    for sample in good:
        cached.update(sample.cached)
    hits = cached.total() if cached else None
    ceiling = sum(sample.ceiling_tokens for sample in samples)
    gpu_hours = run.gpus * duration_s / 3600
    return {
        "duration_s": duration_s,
        "requests": len(samples),
        "succeeded": len(good),
        "failed": len(failures),
        "stalled": sum(sample.stalled for sample in samples),
        "requests_per_s": len(in_time) / duration_s,
        "output_tokens_per_s": output_tokens / duration_s,
        "requests_per_gpu_hour": _ratio(len(in_time), gpu_hours),
        "output_tokens_per_gpu_hour": _ratio(output_tokens, gpu_hours),
        "joules_per_request": _ratio(joules, len(in_time)),
        "ttft_s": _percentiles(ttfts + failures),
        "time_per_token_s": _percentiles(per_token + failures if per_token else []),
        "total_s": _percentiles([sample.total_s for sample in good] + failures),
        "ttft_under_s": {str(limit): _ratio(sum(t < limit for t in ttfts), len(samples)) for limit in TTFT_LIMITS_S},
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "recomputed_tokens": None if hits is None else sum(_recomputed(sample) for sample in good),
        "hit_rate": _ratio(hits, prompt_tokens),
        "hit_rate_by_tier": {tier: cached[tier] / prompt_tokens for tier in TIERS if tier in cached},
        "ceiling_hit_rate": _ratio(ceiling, prompt_tokens),
    }


def _recomputed(sample: Sample) -> int:
    """Tokens that had been sent before, and were computed all the same."""
    return max(0, sample.ceiling_tokens - sum((sample.cached or {}).values()))


def _ratio(part: float | None, whole: float) -> float | None:
    return part / whole if part is not None and whole else None


def _percentiles(values: list[float]) -> Figures:
    """By nearest rank. None where that rank is a failed request, or there is no request."""
    values = sorted(values) or [inf]
    found = {f"p{percent}": values[ceil(len(values) * percent / 100) - 1] for percent in PERCENTILES}
    return {name: None if value == inf else value for name, value in found.items()}


def _joules(readings: Sequence[Energy], start_s: float, end_s: float) -> float | None:
    if len(readings) < 2:
        return None
    first, last = np.interp([start_s, end_s], [r.at_s for r in readings], [r.joules for r in readings])
    return float(last - first)


def _headroom(runs: Sequence[Figures]) -> list[Figures]:
    """For each arm that ran at several loads: where its throughput peaked."""
    found = []
    for arm in dict.fromkeys(run["arm"] for run in runs):
        levels = sorted((run for run in runs if run["arm"] == arm and run["complete"]), key=lambda run: run["load"])
        if len(levels) < 2:
            continue
        peak = max(levels, key=lambda run: run["requests_per_s"])
        restored = sum(rate for tier, rate in peak["hit_rate_by_tier"].items() if tier not in ("hbm", "unknown"))
        found.append(
            {
                "arm": arm,
                "peak_load": peak["load"],
                "peak_requests_per_s": peak["requests_per_s"],
                "times_lowest_load": _ratio(peak["requests_per_s"], levels[0]["requests_per_s"]),
                "restored_tokens_per_s": restored * peak["prompt_tokens"] / peak["duration_s"],
                "saturated": is_saturated(levels[-1]["requests_per_s"], max(r["requests_per_s"] for r in levels[:-1])),
            }
        )
    return found


def is_saturated(throughput: float, best_at_lower_loads: float) -> bool:
    return throughput <= 1.1 * best_at_lower_loads
