"""Finds a trace's files, and reads their lines whatever their compression and encoding."""

import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvgrid_cache.types.errors import SetupError

_TRACE_NAME = re.compile(r".*\.(json|jsonl|ndjson)(\.gz|\.xz|\.zst|\.bz2)?", re.IGNORECASE)
_TABLE_NAME = re.compile(r".*\.(csv|tsv|parquet)(\.gz|\.xz)?", re.IGNORECASE)
_UNCOMPRESSED_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SORT_DIGITS = 20

_GZIP_MAGIC = b"\x1f\x8b"
_XZ_MAGIC = b"\xfd7zXZ\0"
_UNSUPPORTED_MAGICS = (b"\x28\xb5\x2f\xfd", b"BZh", b"PK\3\4")
"""Zstandard, bzip2 and zip."""
_PARQUET_MAGIC = b"PAR1"
_UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")


class TraceError(SetupError):
    """Tells the user what is wrong with a trace, in which file and, if it is known, on which line."""

    def __init__(self, path: Path, line: int | None, problem: str) -> None:
        place = f"{path}, line {line}" if line else str(path)
        super().__init__(f"{place}: {problem}.")


def find_files(path: Path) -> list[Path]:
    """The file itself, or a folder's trace files in natural order. Other files, such as a licence, are ignored."""
    if not path.is_dir():
        if not path.exists():
            raise TraceError(path, None, "there is no such file or folder")
        if not path.is_file():
            raise TraceError(path, None, "a trace is read more than once, so it must be a file and not a pipe")
        return [path]
    # A table is no trace, but reading it gives the reason.
    files = _files_named(_TRACE_NAME, path) or _files_named(_TABLE_NAME, path)[:1]
    if not files:
        raise TraceError(path, None, "the folder has no .json or .jsonl file, plain, .gz or .xz")
    _refuse_compressed_copies(files, folder=path)
    return sorted(files, key=_natural_order)


def _files_named(name: re.Pattern[str], folder: Path) -> list[Path]:
    files = (file for file in folder.rglob("*") if name.fullmatch(file.name) and not file.is_dir())
    return [file for file in files if not _is_hidden(file.relative_to(folder))]


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _refuse_compressed_copies(files: list[Path], folder: Path) -> None:
    by_uncompressed_name: dict[Path, Path] = {}
    for file in files:
        is_compressed = file.suffix.lower() not in _UNCOMPRESSED_SUFFIXES
        uncompressed_name = file.with_suffix("") if is_compressed else file
        other = by_uncompressed_name.setdefault(uncompressed_name, file)
        if other != file:
            problem = f"{other.name} and {file.name} would count one trace twice; keep one of them"
            raise TraceError(folder, None, problem)


def _natural_order(file: Path) -> str:
    """A sort key that puts `part-2` before `part-10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(_SORT_DIGITS), str(file))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, after its number, as `enumerate` does."""
    number = 0
    try:
        with _open_as_text(path) as text:
            for number, raw_line in enumerate(text, start=1):
                line = raw_line.removeprefix("\ufeff")
                if line and not line.isspace():
                    yield number, line
    except (EOFError, lzma.LZMAError, zlib.error, gzip.BadGzipFile):
        raise TraceError(path, number + 1, "the compressed data is damaged or cut short") from None
    except OSError as error:
        raise TraceError(path, None, f"cannot be read: {error.strerror}") from None


@contextmanager
def _open_as_text(path: Path) -> Iterator[io.TextIOBase]:
    """The file's first bytes decide its compression, and its name does not."""
    with path.open("rb") as file, ExitStack() as decompressors:
        magic = file.peek(len(_XZ_MAGIC))
        if magic.startswith(_UNSUPPORTED_MAGICS):
            raise TraceError(path, None, "of compressed files, only gzip and xz can be read; unpack it")
        if magic.startswith(_PARQUET_MAGIC):
            raise TraceError(path, None, "it is Parquet, and a trace is JSON. Write one object on each line")
        stream: io.BufferedReader | gzip.GzipFile | lzma.LZMAFile = file
        if magic.startswith(_GZIP_MAGIC):
            stream = decompressors.enter_context(gzip.open(file))
        elif magic.startswith(_XZ_MAGIC):
            stream = decompressors.enter_context(lzma.open(file))
        encoding = "utf-16" if stream.peek(2).startswith(_UTF16_BOMS) else "utf-8"
        yield io.TextIOWrapper(stream, encoding, errors="replace")
