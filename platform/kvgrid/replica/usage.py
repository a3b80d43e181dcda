"""Adds the `kvgrid` member to answers. Only the parts that carry usage are parsed."""

import json
from collections.abc import Callable
from typing import Any

_USAGE = b'"usage":{'
"""Cannot occur within a JSON string, whose quotes are escaped."""

Report = Callable[[], dict[str, Any]]


def annotate_json(body: bytes, report: Report) -> bytes:
    if _USAGE not in body:
        return body
    answer = json.loads(body)
    usage = (answer.get("response") or answer.get("message") or answer).get("usage")
    if not isinstance(usage, dict):
        return body
    answer["kvgrid"] = report()
    if "prompt_tokens" in usage:  # for several prompts, vLLM counts the cached tokens of only one
        cached = {"cached_tokens": sum(answer["kvgrid"]["cached"].values())}
        usage["prompt_tokens_details"] = (usage.get("prompt_tokens_details") or {}) | cached
    return json.dumps(answer, separators=(",", ":")).encode()


def annotate_events(events: bytes, report: Report) -> bytes:
    """For whole server-sent events."""
    if _USAGE not in events:
        return events
    return b"\n".join(
        b"data: " + annotate_json(line[6:], report) if line.startswith(b"data: {") else line
        for line in events.split(b"\n")
    )
