"""The `agents` stages: `kvgrid bench --preset agents-one-gpu`, one arm each, cut down to a few minutes."""

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.gpu_check import models
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.results import Outcome, StageResult, at_least, at_most
from kvgrid.tools.bench.document import RunSummary
from kvgrid.tools.bench.study import ArmName, Study, load_study
from kvgrid.units import number, size
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

PRESET = "agents-one-gpu"
ARMS: tuple[ArmName, ...] = ("hbm", "vllm-dram", "vllm-fs", "nvme")
_POOL_DIVISOR = 4
"""The preset's sessions, HBM and DRAM are all divided by this. Prompts keep their lengths, and tiers their ratios."""
_GPU_RUN = {"requests": 80, "duration_s": 120}
_REHEARSAL_RUN = {"requests": 12, "duration_s": 60}
_MAX_DRIVE_SHARE = 0.8
_REQUESTS_PER_S = "Requests a second"
_MEDIAN_TTFT = "Median TTFT, s"


def stage_name(arm: str) -> str:
    return f"agents-{arm}"


def cut_study(arm: ArmName, options: Options, model: models.Model, free_bytes: int) -> Study:
    preset = load_study(PRESET, {})
    assert preset.hbm_tokens is not None
    keys: JsonObject = {
        "arms": [arm],
        "warm_turns": 1,
        "trace": options.trace,
        "cache_dirs": options.cache_dir,
        "sessions": preset.sessions // _POOL_DIVISOR,
        "hbm_tokens": preset.hbm_tokens // _POOL_DIVISOR,
        "dram": preset.dram // _POOL_DIVISOR,
        "disk": min(preset.disk, int(_MAX_DRIVE_SHARE * free_bytes)),
    }
    return load_study(PRESET, keys | (_GPU_RUN if options.on_gpu else _REHEARSAL_RUN) | model.study_keys())


def run(arm: ArmName, options: Options, scratch: Path) -> Outcome:
    model = models.timed_model(options, scratch / "model")
    free_bytes = shutil.disk_usage(options.cache_dir).free
    study = cut_study(arm, options, model, free_bytes)
    preset = scratch / "preset.yaml"
    preset.write_text(study.model_dump_json(exclude_unset=True))
    out = scratch / "bench"
    with subprocess.Popen([sys.executable, "-m", "kvgrid", "bench", f"--preset={preset}", f"--out={out}"]) as bench:
        try:
            bench.wait()
        finally:
            bench.terminate()  # it then stops its arm and frees its shared memory
            bench.wait()
    if bench.returncode:
        raise SetupError(f"kvgrid bench failed on the {arm} arm, and its reason is in the log.")
    (measured,) = json.loads((out / "report.json").read_text())["runs"]
    sessions = f"sessions of {Path(study.trace).name}" if study.trace else "generated sessions"
    setup = (
        f"{model.description} The preset {PRESET} with 1/{_POOL_DIVISOR} of its pool: {study.sessions} {sessions}, "
        f"{study.hbm_tokens:,} tokens of HBM and {size(study.dram)} of DRAM. "
        f"After each session's first turn, {study.requests} requests are measured, for at most {study.duration_s:g} s."
    )
    return outcome_of(setup, measured, free_bytes)


def outcome_of(setup: str, measured: RunSummary, free_bytes: int) -> Outcome:
    by_tier = measured["hit_rate_by_tier"]
    checks = [at_most("Failed requests", measured["failed"], 0)]
    if measured["arm"] == "nvme":
        restored = sum(by_tier.get(tier, 0) for tier in ("dram", "disk")) * measured["prompt_tokens"]
        checks.append(at_least("Tokens from DRAM and disk", round(restored), 1))
    if measured["arm"] == "vllm-fs":  # it has no budget, and a full drive would make it look worse than it is
        assert measured["distinct_tokens"] is not None  # a run that ended has it
        written = measured["distinct_tokens"] * models.PACE.kv_bytes_per_token
        checks.append(at_most("KV written, as a share of the free disk", written / free_bytes, 1, needs_gpu=True))
    paced_steps = measured["paced_steps"]
    figures = {
        "Requests": measured["succeeded"],
        _REQUESTS_PER_S: measured["requests_per_s"],
        _MEDIAN_TTFT: measured["ttft_s"]["p50"],
        "TTFT p95, s": measured["ttft_s"]["p95"],
        "Hit rate": measured["hit_rate"],
        **{f"Hit rate from {tier}": rate for tier, rate in by_tier.items() if tier != "unknown"},
        "Hit rate of a cache without limit": measured["ceiling_hit_rate"],
        "Joules a request": measured["joules_per_request"],
        "Share of the steps in which the CPU fell behind the pace": paced_steps["late_share"] if paced_steps else None,
    }
    return Outcome(setup, checks, {label: value for label, value in figures.items() if value is not None})


def compare_arms(stages: Mapping[str, StageResult]) -> list[list[str]]:
    """A row for each arm that passed. It has ratios only if the set-up and the machine were those of kvgrid's arm."""
    ours = stages.get(stage_name("nvme"))
    if ours is None or not ours.passed:
        return []
    rows = []
    for arm in ARMS:
        other = stages.get(stage_name(arm))
        if other is None or other is ours or not other.passed:
            continue
        if (other.setup, other.machine) == (ours.setup, ours.machine):
            throughput = ours.figures[_REQUESTS_PER_S] / other.figures[_REQUESTS_PER_S]
            ttft = other.figures[_MEDIAN_TTFT] / ours.figures[_MEDIAN_TTFT]
            rows.append([arm, number(throughput), number(ttft)])
        else:
            rows.append([arm, "Not compared: another set-up, machine or commit", ""])
    return rows
