"""Reads the files of requests that users write: one JSON object, or one on each line."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from kvgrid_cache.types.errors import SetupError


class Entry(NamedTuple):
    line: int
    order: dict[str, Any]
    """`request`, and `path` if the file names one, as the /cache routes take them."""


def read_one(path: Path) -> dict[str, Any]:
    with _open(path) as file:
        return _parse(file.read(), path, 1)


def read_lines(path: Path) -> Iterator[Entry]:
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            if line := line.lstrip("\ufeff").strip():  # files that were joined have a mark at each seam
                yield Entry(number, _parse(line, path, number))


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    try:
        with open(sys.stdin.fileno(), "rb", closefd=False) if str(path) == "-" else path.open("rb") as raw:
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SetupError(f"{path} is not text in UTF-8 or UTF-16.") from None


def _parse(text: str, path: Path, first_line: int) -> dict[str, Any]:
    """Takes a request's body, or a line of an OpenAI batch file."""
    try:
        fields = json.loads(text)
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()  # or sending it would fail
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {first_line + error.lineno - 1} is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}, line {first_line} is not valid JSON: {error}.") from None
    is_batch = isinstance(fields, dict) and "body" in fields
    order = {"request": fields["body"], "path": fields.get("url")} if is_batch else {"request": fields}
    if not (isinstance(order["request"], dict) and order["request"].keys() & {"messages", "prompt", "input"}):
        raise SetupError(f"{path}, line {first_line} must be an object with `messages`, `prompt` or `input`.")
    return order
