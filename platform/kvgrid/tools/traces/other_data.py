"""Recognises files that people take for traces, and says why they cannot be used."""

import re
from collections.abc import Iterable

_LENGTH_FIELD = re.compile(r"token|length|(^|[^a-z])(len|isl|osl)($|[^a-z])", re.IGNORECASE)
_TEXT_FIELDS = {"messages", "conversations", "conversation", "prompt", "body", "text_input"}
_COLUMN_SEPARATOR = re.compile(r"[,;\t|]")
_RECORD_INSTEAD = "Record your own traffic with `kvgrid up --record-dir`, or see docs/traces.md for public traces"
_LENGTHS_ALONE = (
    "it has lengths but no `hash_ids`, and lengths alone show no reuse, since they do not say which prompts share a "
    f"prefix. {_RECORD_INSTEAD}"
)


def problem_of_fields(names: Iterable[str]) -> str | None:
    """For a JSON object with these members. None unless it is a request of another kind of data set."""
    fields = set(names)
    if "hash_ids" in fields:
        return None
    if not fields.isdisjoint(_TEXT_FIELDS):
        return f"it has the text of requests, and a trace has their `hash_ids`. {_RECORD_INSTEAD}"
    return _LENGTHS_ALONE if any(map(_LENGTH_FIELD.search, fields)) else None


def problem_of_table(lines: Iterable[str]) -> str | None:
    """For the first lines of a file that is not JSON. None unless one of them is the header of a table of requests."""
    for line in lines:
        if line.lstrip().startswith(("{", "[")) or not _COLUMN_SEPARATOR.search(line):
            continue
        if "hash_ids" in line:
            return "it is a table, and a trace is JSON. Write one object on each line, with `hash_ids` as a list"
        if _LENGTH_FIELD.search(line):
            return _LENGTHS_ALONE
    return None
