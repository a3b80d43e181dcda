"""The report that all stages add to: `report.json` holds it, and `report.md` shows it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.gpu_check.agents import compare_arms
from benchmarks.gpu_check.results import Check, StageResult
from benchmarks.gpu_check.stages import STAGES
from kvgrid.units import number, size
from kvgrid_cache.types.errors import SetupError

_REHEARSAL = (
    "**This is a rehearsal: not run on a GPU.** Its timings are simulated by the paced engine, so the limits on speed "
    "are shown and not enforced. Its logprobs come from a tiny model on the CPU."
)


class Report(msgspec.Struct):
    """The latest result of each stage that has run."""

    on_gpu: bool
    stages: dict[str, StageResult] = {}
    format: int = 1


def load_report(folder: Path, on_gpu: bool) -> Report:
    path = folder / "report.json"
    if not path.exists():
        return Report(on_gpu)
    try:
        report = msgspec.json.decode(path.read_bytes(), type=Report)
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"{path} is not a report of gpu-check ({error}). Name another folder with --out.") from None
    if report.on_gpu != on_gpu:
        held = "a run on a GPU" if report.on_gpu else "a rehearsal"
        raise SetupError(f"{folder} holds {held}, and this run is not one. Name another folder with --out.")
    return report


def save_report(report: Report, folder: Path) -> None:
    """Replaces each file in one step, so that a run which is killed loses no earlier stage."""
    contents = {
        "report.json": msgspec.json.format(msgspec.json.encode(report)) + b"\n",
        "report.md": to_markdown(report).encode(),
    }
    draft = folder / "report.draft"
    for name, content in contents.items():
        draft.write_bytes(content)
        draft.replace(folder / name)


def headline(report: Report) -> str:
    failed = [name for name, result in report.stages.items() if not result.passed]
    not_run = [name for name in STAGES if name not in report.stages]
    if failed:
        verdict = f"FAILED in {', '.join(failed)}"
    elif not_run:
        verdict = f"incomplete, with {len(not_run)} of {len(STAGES)} stages still to run"
    else:
        verdict = "passed"
    return f"GPU check: {verdict}" if report.on_gpu else f"GPU check rehearsal, not run on a GPU: {verdict}"


def to_markdown(report: Report) -> str:
    parts = [f"# {headline(report)}"]
    if not report.on_gpu:
        parts.append(_REHEARSAL)
    parts.append(_table(["Stage", "Result", "Started", "Seconds"], (_overview(report, name) for name in STAGES)))
    for name in STAGES:
        if name in report.stages:
            parts += _stage_section(name, report.stages[name], report.on_gpu)
    if rows := compare_arms(report.stages):
        parts.append("## kvgrid beside the other arms" + ("" if report.on_gpu else " (simulated)"))
        parts.append(_table(["Against", "Times the requests", "Times lower median TTFT"], rows))
    parts.append("## Hardware and versions")
    parts += _machine_sections(report)
    return "\n\n".join(parts) + "\n"


def _overview(report: Report, name: str) -> list[str]:
    result = report.stages.get(name)
    if result is None:
        return [name, "not run", "", ""]
    return [name, "pass" if result.passed else "**FAIL**", result.started, f"{result.seconds:.0f}"]


def _stage_section(name: str, result: StageResult, on_gpu: bool) -> list[str]:
    parts = [f"## {name}"]
    if result.setup:
        parts.append(result.setup)
    if not result.passed:
        parts.append(f"**Failed.** {result.error} The logs are in [{name}.log]({name}.log).")
    if result.checks:
        parts.append(_table(["Check", "Measured", "Limit", "Result"], (_check_row(c, on_gpu) for c in result.checks)))
    if result.figures:
        rows = ([label, number(value)] for label, value in result.figures.items())
        parts.append(_table(["Figure", "Measured" if on_gpu else STAGES[name].rehearsal_label], rows))
    return parts


def _check_row(check: Check, on_gpu: bool) -> list[str]:
    if check.needs_gpu and not on_gpu:
        verdict = f"{'met' if check.met else 'missed'} in simulation; not enforced"
    else:
        verdict = "pass" if check.met else "**FAIL**"
    return [check.name, "not a number" if check.value is None else f"{check.value:.5g}", check.limit, verdict]


def _machine_sections(report: Report) -> list[str]:
    """One table for each machine or version of the code, since stages can run days apart."""
    stages_by_table: dict[str, list[str]] = {}
    for name, result in report.stages.items():
        rows = (_machine_row(key, value) for key, value in result.machine.items())
        stages_by_table.setdefault(_table(["Part", "Version or size"], rows), []).append(name)
    return [f"For {', '.join(names)}:\n\n{table}" for table, names in stages_by_table.items()]


def _machine_row(key: str, value: Any) -> list[str]:
    if key.endswith("_bytes"):
        return [key.removesuffix("_bytes"), size(value)]
    text = ", ".join(value) if isinstance(value, list) else value
    return [key, str(text or "none")]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
