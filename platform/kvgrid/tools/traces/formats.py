"""The trace formats, as docs/traces.md describes them: Mooncake's or Bailian's rows, WEKA's sessions, recordings."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from kvgrid.gateway.recording import RECORDING_FORMAT, BlockSize, RecordingHeader, Row, Timestamp, TokenCount
from kvgrid.tools.traces.files import TraceError, read_lines
from kvgrid.tools.traces.json_text import JsonText, decode_json, describe_error, members_of
from kvgrid.tools.traces.other_data import problem_of_fields, problem_of_table
from kvgrid.tools.traces.request import BlockIds, Request, blocks_covering, chained_ids, seed_of
from kvgrid.tools.traces.session import Session
from kvgrid.tools.traces.time_units import UNITS_PER_SECOND, TimeUnit

MOONCAKE_BLOCK_TOKENS = 512
BAILIAN_BLOCK_TOKENS = 16
GLOBAL_SCOPE = 0
"""The scope of block ids that mean the same in every file and session."""
_RECORDING_MEMBER = "kvgrid_trace"
"""The first member of a recording's header. Its value is the format's version."""
_HEADER_SEARCH_CHARACTERS = 32
_BAILIAN_MEMBERS = {"chat_id", "parent_chat_id"}
_TABLE_HEADER_LINES = 10
"""A table's header may stand below a title."""


class FileFormat(NamedTuple):
    """How to read a trace file, as far as its first line tells."""

    kind: Literal["rows", "sessions"]
    recording_block_tokens: int | None = None
    """The block size in a recording's header. None if the file is not a recording."""
    first_timestamp: float | None = None
    """None unless the file has rows and is not a recording."""
    is_bailian: bool = False


class _Row(Row):
    """A row of any trace. Its time may be in nanoseconds since 1970."""

    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e19)]


class _WekaSession(msgspec.Struct):
    """The top level of a session. Its entries are decoded one by one, so that an error can name the entry."""

    requests: list[msgspec.Raw]
    block_size: BlockSize = 64
    hash_id_scope: Literal["local", "global"] = "local"


class _WekaEntry(msgspec.Struct):
    """An entry of a session: a request, or a sub-agent with entries of its own."""

    t: Timestamp
    """When a request was sent, or when a sub-agent finished."""
    type: str = "n"
    requests: list[msgspec.Raw] = []
    duration_ms: Timestamp | None = None


class _WekaRequest(msgspec.Struct):
    """The further members of an entry that is a request."""

    prompt_tokens: TokenCount = msgspec.field(name="in")
    output_tokens: TokenCount = msgspec.field(name="out")
    hash_ids: list[int]


class _BadEntry(NamedTuple):
    """An entry of a session that could not be read."""

    problem: str
    raw: msgspec.Raw


def detect_format(path: Path) -> FileFormat | None:
    """Returns None for an empty file."""
    first_line = next(read_lines(path), None)
    if first_line is None:
        return None
    _, line = first_line
    members = members_of(line)
    text = JsonText.from_lines(path, [first_line])
    if members is None and line.lstrip().startswith("{") and "timestamp" not in line:
        return FileFormat("sessions")  # one session, over several lines
    if line.lstrip().startswith("["):
        raise text.error("a trace has one JSON object per line, or per file, and no list around them")
    if members and "requests" in members:
        return FileFormat("sessions")
    if members and _RECORDING_MEMBER in members:
        if bytes(members[_RECORDING_MEMBER]) != b"%d" % RECORDING_FORMAT:
            raise text.error(f"this kvgrid reads recordings of format {RECORDING_FORMAT} only; upgrade it")
        return FileFormat("rows", recording_block_tokens=text.decode(RecordingHeader).block_size)
    if members is None:
        problem = problem_of_table(line for _, line in islice(read_lines(path), _TABLE_HEADER_LINES))
    else:
        problem = problem_of_fields(members)
    if problem is not None:
        raise TraceError(path, None, problem)
    is_bailian = _BAILIAN_MEMBERS.issubset(members or ())
    return FileFormat("rows", first_timestamp=text.decode(_Row).timestamp, is_bailian=is_bailian)


def read_rows(path: Path, block_tokens: int, unit: TimeUnit, scope: int, is_recording: bool) -> Iterator[Request]:
    """Reads a file with one request on each line. Its ids can match only those of files with the same `scope`."""
    for number, line in read_lines(path):
        if is_recording and (_is_header(line) or _is_being_written(line)):
            continue
        text = JsonText.from_lines(path, [(number, line)])
        row = text.decode(_Row)
        try:
            blocks = _block_ids(row.hash_ids, row.input_length, block_tokens, scope)
        except ValueError as error:
            fix = "" if is_recording else ". If the trace's blocks have another size, give --trace-block-tokens"
            raise text.error(f"{error}{fix}") from None
        yield Request(
            prompt_tokens=row.input_length,
            output_tokens=row.output_length,
            blocks=blocks,
            block_tokens=block_tokens,
            at_s=row.timestamp / UNITS_PER_SECOND[unit],
            session=row.session,
        )


def _is_header(line: str) -> bool:
    return _RECORDING_MEMBER in line[:_HEADER_SEARCH_CHARACTERS]


def _is_being_written(line: str) -> bool:
    """A gateway may be in the middle of a recording's last row."""
    return not line.endswith("\n") and not members_of(line)


def read_sessions(path: Path, unit: TimeUnit) -> Iterator[Session]:
    """Reads a file that has one session, or one on each line."""
    lines = read_lines(path)
    # Look at two lines, since one of them may be damaged.
    first_lines = list(islice(lines, 2))
    if not first_lines:
        return
    all_lines = chain(first_lines, lines)
    if any(_is_whole_session(line) for _, line in first_lines):
        for line in all_lines:
            yield _read_session(JsonText.from_lines(path, [line]), unit)
    else:
        yield _read_session(JsonText.from_lines(path, list(all_lines)), unit)


def _is_whole_session(line: str) -> bool:
    """No line within a longer session passes: a sub-agent has `requests` too, but it also has a `t`."""
    members = members_of(line)
    return members is not None and "requests" in members and "t" not in members


def _read_session(text: JsonText, unit: TimeUnit) -> Session:
    session = text.decode(_WekaSession)
    name = f"{text.path}:{text.line_numbers[0]}"
    scope = seed_of(name) if session.hash_id_scope == "local" else GLOBAL_SCOPE
    requests: list[Request] = []
    bad_entries: list[_BadEntry] = []

    def read_entries(entries: list[msgspec.Raw], start_s: float, label_prefix: str) -> None:
        for number, raw in enumerate(entries, start=1):
            try:
                entry = decode_json(raw, _WekaEntry)
                at_s = start_s + entry.t / UNITS_PER_SECOND[unit]
                if entry.type == "subagent":
                    duration_s = (entry.duration_ms or 0) / 1000
                    read_entries(entry.requests, start_s=at_s - duration_s, label_prefix=f"{label_prefix}{number}.")
                else:
                    requests.append(_read_weka_request(raw, at_s, session.block_size, scope))
            except (ValueError, msgspec.ValidationError, RecursionError) as error:
                bad_entries.append(_BadEntry(f"request {label_prefix}{number}: {describe_error(error)}", raw))

    read_entries(session.requests, start_s=0.0, label_prefix="")
    if bad_entries:
        problem = bad_entries[0].problem
        if len(bad_entries) > 1:
            problem += f". {len(bad_entries)} of the session's {len(bad_entries) + len(requests)} requests are bad"
        raise text.error(problem, offset=text.content.find(bad_entries[0].raw))
    return Session(name, sorted(requests, key=lambda request: request.at_s))


def _read_weka_request(raw: msgspec.Raw, at_s: float, block_tokens: int, scope: int) -> Request:
    fields = decode_json(raw, _WekaRequest)
    return Request(
        prompt_tokens=fields.prompt_tokens,
        output_tokens=fields.output_tokens,
        blocks=_block_ids(fields.hash_ids, fields.prompt_tokens, block_tokens, scope),
        block_tokens=block_tokens,
        at_s=at_s,
    )


def _block_ids(hash_ids: list[int], prompt_tokens: int, block_tokens: int, scope: int) -> BlockIds:
    """Chains a request's `hash_ids`. Raises ValueError if their number does not match the prompt's length."""
    whole_blocks = prompt_tokens // block_tokens
    if not whole_blocks <= len(hash_ids) <= blocks_covering(prompt_tokens, block_tokens):
        raise ValueError(
            f"the id count disagrees with the length: {prompt_tokens:,} tokens fill {whole_blocks:,} blocks of "
            f"{block_tokens}, but there are {len(hash_ids):,} hash_ids"
        )
    try:
        ids = np.array(hash_ids, np.uint64)
    except OverflowError:  # some ids are negative, or have more than 64 bits
        ids = np.array([seed_of(hash_id) if hash_id >> 64 else hash_id for hash_id in hash_ids], np.uint64)
    return chained_ids(ids, scope)
