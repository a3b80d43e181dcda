"""The three trace formats, as docs/traces.md describes them."""

import re
from collections.abc import Iterator
from itertools import chain as concatenate
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from kvgrid.gateway.recording import RECORDING_FORMAT, BlockSize, RecordingHeader, Row, Timestamp, TokenCount
from kvgrid.tools.traces.files import TraceError, read_lines
from kvgrid.tools.traces.request import Request, chain, seed_of
from kvgrid.tools.traces.session import Session

MOONCAKE_BLOCK_TOKENS = 512

T = TypeVar("T")


class _WekaSession(msgspec.Struct):
    requests: list[msgspec.Raw]
    block_size: BlockSize = 64
    hash_id_scope: Literal["local", "global"] = "local"


class _WekaEntry(msgspec.Struct):
    """A request, or a sub-agent with requests of its own."""

    t: Timestamp
    type: str = "n"
    requests: list[msgspec.Raw] = []
    duration_ms: Timestamp | None = None


class _WekaRequest(msgspec.Struct):
    prompt: TokenCount = msgspec.field(name="in")
    out: TokenCount
    hash_ids: list[int]


class Opening(NamedTuple):
    """What a file's first line tells."""

    kind: Literal["rows", "sessions"]
    block_tokens: int | None = None
    """Only a recording states it here."""
    starts_at_zero: bool = False


class _Text(NamedTuple):
    """Some lines of a file, with the means to point at a place in them."""

    path: Path
    numbers: list[int]
    content: bytes

    @classmethod
    def of(cls, path: Path, lines: list[tuple[int, str]]) -> "_Text":
        return cls(path, [number for number, _ in lines], "".join(line for _, line in lines).encode())

    def error(self, problem: str, offset: int = 0) -> TraceError:
        line = min(self.content.count(b"\n", 0, offset), len(self.numbers) - 1)
        return TraceError(self.path, self.numbers[line], problem)

    def decode(self, schema: type[T]) -> T:
        try:
            return msgspec.json.decode(self.content, type=schema)
        except msgspec.ValidationError as error:
            raise self.error(_plain(error)) from None
        except (msgspec.DecodeError, RecursionError) as error:
            at = re.search(r"byte (\d+)", str(error))
            raise self.error(f"not valid JSON: {_plain(error)}", int(at[1]) if at else len(self.content)) from None


def _plain(error: Exception) -> str:
    message = str(error).replace("JSON is malformed: ", "").replace(" - at `$.", " for `")
    return message[:1].lower() + message[1:]


def _fields(line: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return None


def read_opening(path: Path) -> Opening | None:
    """None for an empty file."""
    for number, line in read_lines(path):
        fields, text = _fields(line), _Text.of(path, [(number, line)])
        if fields is None and line.lstrip().startswith("{") and "timestamp" not in line:
            return Opening("sessions")  # one session, over several lines
        if line.lstrip().startswith("["):
            raise text.error("a trace has one JSON object per line, or per file, and no list around them")
        if fields and "requests" in fields:
            return Opening("sessions")
        if fields and "kvgrid_trace" in fields:
            if bytes(fields["kvgrid_trace"]) != b"%d" % RECORDING_FORMAT:
                raise text.error(f"this kvgrid reads recordings of format {RECORDING_FORMAT} only; upgrade it")
            return Opening("rows", text.decode(RecordingHeader).block_size)
        return Opening("rows", starts_at_zero=text.decode(Row).timestamp == 0)
    return None


def _to_request(tokens: int, output: int, ids: list[int], block_tokens: int, scope: int, at_s: float) -> Request:
    """Raises ValueError."""
    whole = tokens // block_tokens
    if not whole <= len(ids) <= -(-tokens // block_tokens):
        raise ValueError(
            f"the id count disagrees with the length: {tokens:,} tokens fill {whole:,} blocks of {block_tokens}, "
            f"but there are {len(ids):,} hash_ids"
        )
    try:
        array = np.array(ids, np.uint64)
    except OverflowError:  # signed or very long hashes
        array = np.array([seed_of(each) if each >> 64 else each for each in ids], np.uint64)
    return Request(tokens, output, chain(array, scope), block_tokens, at_s)


def read_rows(path: Path, block_tokens: int, scope: int, recording: bool) -> Iterator[Request]:
    for number, line in read_lines(path):
        if recording and ("kvgrid_trace" in line[:32] or not (line.endswith("\n") or _fields(line))):
            continue  # a header, or the row that the gateway is writing just now
        text = _Text.of(path, [(number, line)])
        row = text.decode(Row)
        try:
            request = _to_request(
                row.input_length, row.output_length, row.hash_ids, block_tokens, scope, row.timestamp / 1000
            )
        except ValueError as error:
            raise text.error(str(error)) from None
        yield request._replace(session=row.session)


def read_sessions(path: Path) -> Iterator[Session]:
    """A file has one session, or one on each line."""
    lines = read_lines(path)
    opening = list(islice(lines, 2))
    # Either of two lines may be the bad one. A line within a longer session is never a session itself.
    one_per_line = any((fields := _fields(line)) and "requests" in fields and "t" not in fields for _, line in opening)
    rest = concatenate(opening, lines)
    for group in ([line] for line in rest) if one_per_line or not opening else [list(rest)]:
        yield _read_session(_Text.of(path, group))


def _read_session(text: _Text) -> Session:
    session, name = text.decode(_WekaSession), f"{text.path}:{text.numbers[0]}"
    scope = seed_of(name) if session.hash_id_scope == "local" else 0
    requests: list[Request] = []
    problems: list[tuple[str, msgspec.Raw]] = []

    def read(entries: list[msgspec.Raw], start_s: float, label: str) -> None:
        for number, raw in enumerate(entries, 1):
            try:
                entry = msgspec.json.decode(raw, type=_WekaEntry)
                if entry.type == "subagent":  # its own `t` is when it finished
                    read(entry.requests, start_s + entry.t - (entry.duration_ms or 0) / 1000, f"{label}{number}.")
                    continue
                fields = msgspec.json.decode(raw, type=_WekaRequest)
                at_s = start_s + entry.t
                requests.append(
                    _to_request(fields.prompt, fields.out, fields.hash_ids, session.block_size, scope, at_s)
                )
            except (ValueError, msgspec.ValidationError, RecursionError) as error:
                problems.append((f"request {label}{number}: {_plain(error)}", raw))

    read(session.requests, 0.0, "")
    if problems:
        problem, raw = problems[0]
        total = f". {len(problems)} of the session's {len(problems) + len(requests)} requests are bad"
        raise text.error(problem + (total if len(problems) > 1 else ""), text.content.find(raw))
    return Session(name, sorted(requests, key=lambda request: request.at_s))
