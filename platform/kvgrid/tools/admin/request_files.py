"""Reads the files of requests that users write: one JSON object, or one on each line."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NotRequired, TextIO, TypedDict

from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_PROMPT_MEMBERS = {"messages", "prompt", "input"}
_BYTE_ORDER_MARK = "\ufeff"


class Prompt(TypedDict):
    """A prompt as the /cache routes take it."""

    request: JsonObject
    """The body that a client would send."""
    path: NotRequired[str | None]
    """The route that it would go to, if the file names one."""


class Entry(NamedTuple):
    """One request of a JSONL file."""

    line: int
    prompt: Prompt


def read_one(path: Path) -> Prompt:
    with _open(path) as file:
        return _parse(file.read(), path, first_line=1)


def read_lines(path: Path) -> Iterator[Entry]:
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            text = line.lstrip(_BYTE_ORDER_MARK).strip()  # in concatenated files, each part may start with one
            if text:
                yield Entry(number, _parse(text, path, first_line=number))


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


def _parse(text: str, path: Path, first_line: int) -> Prompt:
    """Takes a request's body, or a line of an OpenAI batch file."""
    try:
        fields = json.loads(text)
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()  # raises for what could not be sent
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {first_line + error.lineno - 1} is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}, line {first_line} is not valid JSON: {error}.") from None
    is_batch = isinstance(fields, dict) and "body" in fields
    body = fields["body"] if is_batch else fields
    if not isinstance(body, dict) or _PROMPT_MEMBERS.isdisjoint(body):
        raise SetupError(f"{path}, line {first_line} must be an object with `messages`, `prompt` or `input`.")
    if is_batch:
        return Prompt(request=body, path=fields.get("url"))
    return Prompt(request=body)
