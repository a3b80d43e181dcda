"""What a check found, and how findings are printed."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

Status = Literal["ok", "warning", "failure"]


class Finding(NamedTuple):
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
    return Finding(check, "failure", message, fix)


def worst(findings: Sequence[Finding]) -> Status:
    return max((finding.status for finding in findings), key=get_args(Status).index)


def to_json(findings: Sequence[Finding]) -> str:
    return json.dumps({"status": worst(findings), "findings": [finding._asdict() for finding in findings]}, indent=2)


def to_text(findings: Sequence[Finding]) -> str:
    width = max(len(finding.check) for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.status:7}  {finding.check:{width}}  {finding.message}")
        if finding.fix:
            lines.append(f"{'':7}  {'':{width}}  Fix: {finding.fix}")
    statuses = [finding.status for finding in findings]
    return "\n".join([*lines, "", f"{statuses.count('failure')} failure(s), {statuses.count('warning')} warning(s)"])
