"""What a check found, and how findings are printed."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

Status = Literal["ok", "warning", "failure"]
"""From best to worst."""
_STATUS_WIDTH = max(len(status) for status in get_args(Status))


class Finding(NamedTuple):
    """The result of one check. `kvgrid doctor --json` prints its fields under these names."""

    check: str
    status: Status
    message: str
    fix: str | None


def ok(check: str, message: str) -> Finding:
    return Finding(check, "ok", message, None)


def warning(check: str, message: str, fix: str) -> Finding:
    """The server would start, but be slower or hold less than it could."""
    return Finding(check, "warning", message, fix)


def failure(check: str, message: str, fix: str) -> Finding:
    """The server would not start, or not work."""
    return Finding(check, "failure", message, fix)


def worst(findings: Sequence[Finding]) -> Status:
    return max((finding.status for finding in findings), key=get_args(Status).index)


def to_json(findings: Sequence[Finding]) -> str:
    report = {"status": worst(findings), "findings": [finding._asdict() for finding in findings]}
    return json.dumps(report, indent=2)


def to_text(findings: Sequence[Finding]) -> str:
    width = max(len(finding.check) for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.status:{_STATUS_WIDTH}}  {finding.check:{width}}  {finding.message}")
        if finding.fix:
            lines.append(f"{'':{_STATUS_WIDTH}}  {'':{width}}  Fix: {finding.fix}")
    statuses = [finding.status for finding in findings]
    summary = f"{statuses.count('failure')} failure(s), {statuses.count('warning')} warning(s)"
    return "\n".join([*lines, "", summary])
