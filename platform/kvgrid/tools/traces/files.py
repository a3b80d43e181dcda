"""Finds a trace's files, and reads their lines however they were saved."""

import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kvgrid_cache.types.errors import SetupError

_TRACE_NAME = re.compile(r".*\.(json|jsonl|ndjson)(\.gz|\.xz|\.zst|\.bz2)?", re.IGNORECASE)
_UNREAD_COMPRESSIONS = (b"\x28\xb5\x2f\xfd", b"BZh", b"PK\3\4")
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


class TraceError(SetupError):
    def __init__(self, path: Path, line: int | None, problem: str) -> None:
        super().__init__(f"{path}{f', line {line}' if line else ''}: {problem}.")


def find_files(path: Path) -> list[Path]:
    """The file itself, or a folder's trace files in natural order. Other files, such as a licence, are passed over."""
    if not path.is_dir():
        if not path.exists():
            raise TraceError(path, None, "there is no such file or folder")
        if not path.is_file():
            raise TraceError(path, None, "a trace is read more than once, so it must be a file and not a pipe")
        return [path]
    files = [
        file
        for file in path.rglob("*")
        if _TRACE_NAME.fullmatch(file.name)
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise TraceError(path, None, "the folder has no .json or .jsonl file, plain, .gz or .xz")
    stems: dict[Path, Path] = {}
    for file in files:
        packed = file.suffix.lower() not in (".json", ".jsonl", ".ndjson")
        if (other := stems.setdefault(file.with_suffix("") if packed else file, file)) != file:
            raise TraceError(path, None, f"{other.name} and {file.name} would count one trace twice; keep one of them")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Compression is known by content, not by name."""
    number = 0
    try:
        with ExitStack() as opened:
            stream: Any = opened.enter_context(path.open("rb"))
            if stream.peek(6).startswith(b"\x1f\x8b"):
                stream = opened.enter_context(gzip.open(stream))
            elif stream.peek(6).startswith(b"\xfd7zXZ\0"):
                stream = opened.enter_context(lzma.open(stream))
            elif stream.peek(6).startswith(_UNREAD_COMPRESSIONS):
                raise TraceError(path, None, "of compressed files, only gzip and xz can be read; unpack it")
            encoding = "utf-16" if stream.peek(2).startswith(_UTF16_MARKS) else "utf-8"
            for number, line in enumerate(io.TextIOWrapper(stream, encoding, errors="replace"), 1):
                if (line := line.removeprefix("\ufeff")) and not line.isspace():
                    yield number, line
    except (EOFError, lzma.LZMAError, zlib.error, gzip.BadGzipFile):
        raise TraceError(path, number + 1, "the compressed data is damaged or cut short") from None
    except OSError as error:
        raise TraceError(path, None, f"cannot be read: {error.strerror}") from None
