"""Reads the files of requests that users write: JSON objects, one after another or in a list."""

import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NotRequired, TextIO, TypedDict

from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_PROMPT_MEMBERS = {"messages", "prompt", "input"}
_BYTE_ORDER_MARK = "\ufeff"
_BLANKS = re.compile(f"[\\s{_BYTE_ORDER_MARK}]*")
"""In concatenated files, each part may start with a byte order mark."""


class Prompt(TypedDict):
    """A prompt as the /cache routes take it."""

    request: JsonObject
    """The body that a client would send."""
    path: NotRequired[str | None]
    """The route that it would go to, if the file names one."""


class Entry(NamedTuple):
    """One request of a file."""

    place: str
    """Where it stands, for messages."""
    prompt: Prompt


def read_one(path: Path) -> Prompt:
    entries = list(itertools.islice(read_lines(path), 2))
    if not entries:
        raise SetupError(f"{path} holds no request.")
    if len(entries) > 1:
        raise SetupError(f"{path} holds a second request ({entries[1].place}). This command takes one at a time.")
    return entries[0].prompt


def read_lines(path: Path) -> Iterator[Entry]:
    """Only one line of a JSONL file is in memory at a time."""
    with _open(path) as file:
        for line, value in _values(file, path):
            if not isinstance(value, list):
                yield _entry(value, path, f"line {line}")
                continue
            for number, item in enumerate(value, 1):
                yield _entry(item, path, f"item {number} of the list on line {line}")


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    """Opens the file, or standard input for `-`, in the encoding that its first four bytes show."""
    try:
        with _open_binary(path) as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            yield io.TextIOWrapper(raw, encoding)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SetupError(f"{path} is not text in UTF-8 or UTF-16.") from None


def _open_binary(path: Path) -> io.BufferedReader:
    if str(path) == "-":
        return open(sys.stdin.fileno(), "rb", closefd=False)
    return path.open("rb")


def _values(file: TextIO, path: Path) -> Iterable[tuple[int, object]]:
    """Each JSON value, and the line that it starts on. Unless the first line holds a whole one, values span lines."""
    is_first = True
    for number, line in enumerate(file, 1):
        try:
            values = list(_decode(line.rstrip(), path, number))
        except SetupError:
            if not is_first:
                raise
            yield from _decode((line + file.read()).rstrip(), path, number)
            return
        yield from values
        is_first = is_first and not values


def _decode(text: str, path: Path, first_line: int) -> Iterator[tuple[int, object]]:
    line = first_line
    start = 0
    end = 0
    while (next_start := _skip_blanks(text, end)) < len(text):
        line += text.count("\n", start, next_start)
        start = next_start
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # raises for what could not be sent
        except json.JSONDecodeError as error:
            bad_line = first_line + error.lineno - 1
            within = f", in the value that starts on line {line}" if bad_line != line else ""
            raise SetupError(f"{path}, line {bad_line} is not valid JSON: {error.msg}{within}.") from None
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path}, line {line} is not valid JSON: {error}.") from None
        yield line, value


def _skip_blanks(text: str, start: int) -> int:
    blanks = _BLANKS.match(text, start)
    return blanks.end() if blanks else start


def _entry(fields: object, path: Path, place: str) -> Entry:
    """Takes a request's body, or a line of an OpenAI batch file."""
    batch_line = fields if isinstance(fields, dict) and "body" in fields else None
    body = batch_line["body"] if batch_line else fields
    if not isinstance(body, dict) or _PROMPT_MEMBERS.isdisjoint(body):
        raise SetupError(f"{path}, {place} must be an object with `messages`, `prompt` or `input`.")
    if batch_line:
        return Entry(place, Prompt(request=body, path=batch_line.get("url")))
    return Entry(place, Prompt(request=body))
