"""What a stage found, and the verdict on it."""

import math

import msgspec

from kvgrid_cache.types.json import JsonObject


class Check(msgspec.Struct):
    """One measured value beside its limit."""

    name: str
    value: float | None
    """None if it was not a finite number, which meets no limit."""
    limit: str
    met: bool
    needs_gpu: bool
    """A limit that holds for a real GPU and drive. A rehearsal shows it, and cannot fail on it."""


class Outcome(msgspec.Struct):
    """What a stage returns when it runs to its end."""

    setup: str
    checks: list[Check]
    figures: dict[str, float]


class StageResult(msgspec.Struct, kw_only=True):
    """One stage's entry in the report."""

    started: str
    machine: JsonObject
    """The hardware and versions. Another commit may have saved other members, and the report shows them all."""
    seconds: float = 0.0
    passed: bool = False
    error: str | None = None
    setup: str = ""
    checks: list[Check] = []
    figures: dict[str, float] = {}
    """Empty unless the stage passed."""


def at_most(name: str, value: float, limit: float, needs_gpu: bool = False) -> Check:
    return _check(name, value, f"at most {limit:g}", value <= limit, needs_gpu)


def at_least(name: str, value: float, limit: float, needs_gpu: bool = False) -> Check:
    return _check(name, value, f"at least {limit:g}", value >= limit, needs_gpu)


def _check(name: str, value: float, limit: str, met: bool, needs_gpu: bool) -> Check:
    if not math.isfinite(value):
        return Check(name, None, limit, False, needs_gpu)
    return Check(name, value, limit, met, needs_gpu)


def judge(result: StageResult, outcome: Outcome, on_gpu: bool) -> None:
    """Enters the outcome in the result. A stage that missed a limit keeps its checks and loses its figures."""
    missed = [check.name for check in outcome.checks if not check.met and (on_gpu or not check.needs_gpu)]
    result.setup = outcome.setup
    result.checks = outcome.checks
    result.passed = not missed
    result.error = f"It missed: {'; '.join(missed)}." if missed else None
    result.figures = {} if missed else outcome.figures
