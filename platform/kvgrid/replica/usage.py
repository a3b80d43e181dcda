"""Adds the `kvgrid` member to answers. Only the parts that carry usage are parsed."""

import json
from collections.abc import Callable
from typing import NotRequired

from kvgrid.engine.admission import CacheReport

_USAGE = b'"usage":{'
"""These bytes cannot occur within a JSON string, because its quotes are escaped."""
_DATA = b"data: "
_JSON_DATA = _DATA + b"{"


class KvgridMember(CacheReport):
    """The `kvgrid` member of an answer: who answered, and what the request hit and missed."""

    replica: str
    node: str
    rank: NotRequired[int]
    """Only if the replica has several data-parallel ranks."""


Report = Callable[[], KvgridMember]
"""Gives the member for the request that is being answered. It is called for each part that carries usage."""


def annotate_json(body: bytes, report: Report) -> bytes:
    """Adds the member to one JSON document, if that carries usage."""
    if _USAGE not in body:
        return body
    answer = json.loads(body)
    # Events of the Responses API nest the usage under `response`, and Anthropic's first event under `message`.
    holder = answer.get("response") or answer.get("message") or answer
    usage = holder.get("usage")
    if not isinstance(usage, dict):
        return body
    member = report()
    answer["kvgrid"] = member
    if "prompt_tokens" in usage:  # for several prompts, vLLM counts the cached tokens of only one
        details = usage.get("prompt_tokens_details") or {}
        usage["prompt_tokens_details"] = details | {"cached_tokens": sum(member["cached"].values())}
    return json.dumps(answer, separators=(",", ":")).encode()


def annotate_embeddings(body: bytes, report: Report) -> bytes:
    """Like `annotate_json`, but it parses only what follows the vectors. A batch of those would take seconds."""
    start = body.rfind(_USAGE)
    if start < 0:
        return body
    last_members = annotate_json(b"{" + body[start:], report)
    return b"".join((memoryview(body)[:start], last_members.removeprefix(b"{")))


def annotate_events(events: bytes, report: Report) -> bytes:
    """Adds the member to each server-sent event that carries usage. `events` must not end within an event."""
    if _USAGE not in events:
        return events
    lines = events.split(b"\n")
    for number, line in enumerate(lines):
        if line.startswith(_JSON_DATA):
            lines[number] = _DATA + annotate_json(line.removeprefix(_DATA), report)
    return b"\n".join(lines)
