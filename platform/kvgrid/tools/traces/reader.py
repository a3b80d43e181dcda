"""Reads a trace that consists of one file or many."""

import heapq
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvgrid.tools.traces.files import TraceError, find_files
from kvgrid.tools.traces.formats import (
    BAILIAN_BLOCK_TOKENS,
    GLOBAL_SCOPE,
    MOONCAKE_BLOCK_TOKENS,
    FileFormat,
    detect_format,
    read_rows,
    read_sessions,
)
from kvgrid.tools.traces.request import Request, seed_of
from kvgrid.tools.traces.session import Session
from kvgrid.tools.traces.time_units import TimeUnit, assume_unit


class _NextRow(NamedTuple):
    """A file's entry in the heap that merges the files by time."""

    at_s: float
    file_number: int
    """It breaks ties, so the heap never compares the later fields."""
    request: Request | None
    """None until the merge has come to this file's first row and has opened the file."""
    later_rows: Iterator[Request]


class Trace:
    """Gives the requests of a trace on disk. It reads them as they are used, so memory does not grow with its size."""

    def __init__(self, path: Path, block_tokens: int | None = None, time_unit: TimeUnit | None = None) -> None:
        """`block_tokens` is for the formats that do not state their block size, `time_unit` for all but recordings."""
        self.path = path
        self._block_tokens = block_tokens
        self._time_unit = time_unit
        self._formats: dict[Path, FileFormat] = {}
        for file in find_files(path):
            file_format = detect_format(file)
            if file_format is not None:
                self._formats[file] = file_format
        file_by_kind = {file_format.kind: file for file, file_format in self._formats.items()}
        if not file_by_kind:
            raise TraceError(path, None, "the trace has no requests")
        if len(file_by_kind) > 1:
            problem = (
                f"{file_by_kind['rows']} has requests on one clock, and {file_by_kind['sessions']} a session with "
                "its own. Name a folder that holds one kind"
            )
            raise TraceError(path, None, problem)
        self.has_sessions = "sessions" in file_by_kind
        """If true, read the trace with `sessions`. Otherwise read it with `rows`."""
        self.notes: list[str] = []
        """For the user: what is assumed of the trace, and which option has no effect on it."""
        self._settle_units()

    def _settle_units(self) -> None:
        """All files get one unit of time, since a late file of a long trace could seem to start at a date."""
        formats = self._formats.values()
        starts = [each.first_timestamp for each in formats if each.first_timestamp is not None]
        if not starts:
            if self._block_tokens:
                self.notes.append("--trace-block-tokens has no effect, since this trace states its block size.")
            if self._time_unit and not self.has_sessions:
                self.notes.append("--trace-time-unit has no effect on a recording, which is in milliseconds.")
            return
        are_bailian = {each.is_bailian for each in formats if each.first_timestamp is not None}
        if len(are_bailian) > 1 and not self._time_unit:
            problem = "some files are in Bailian's format, in seconds, and some are not. Name a folder with one kind"
            raise TraceError(self.path, None, problem)
        if not self._time_unit:
            assumed = assume_unit(min(starts), is_bailian=all(are_bailian))
            self._time_unit = assumed.unit
            self.notes.append(assumed.note)

    @property
    def files(self) -> list[Path]:
        return list(self._formats)

    def sessions(self) -> Iterator[Session]:
        for file in self._formats:
            yield from read_sessions(file, self._time_unit or "s")

    def rows(self) -> Iterator[Request]:
        """All files' requests, merged by time. A file is open only from its first row's time to its last row's."""
        heap: list[_NextRow] = []
        mooncake_scope = GLOBAL_SCOPE
        for file_number, (file, file_format) in enumerate(self._formats.items()):
            # A Mooncake file shares ids with the file before it only if it continues that file's clock.
            if file_format.first_timestamp == 0:
                mooncake_scope = seed_of(file_number)
            first = next(self._rows_of(file, mooncake_scope), None)
            if first is not None:
                heapq.heappush(heap, _NextRow(first.at_s, file_number, None, self._rows_of(file, mooncake_scope)))
        while heap:
            earliest = heapq.heappop(heap)
            if earliest.request is not None:
                yield earliest.request
            following = next(earliest.later_rows, None)
            if following is not None:
                heapq.heappush(heap, _NextRow(following.at_s, earliest.file_number, following, earliest.later_rows))

    def _rows_of(self, file: Path, mooncake_scope: int) -> Iterator[Request]:
        file_format = self._formats[file]
        if file_format.recording_block_tokens is not None:
            return read_rows(file, file_format.recording_block_tokens, "ms", GLOBAL_SCOPE, is_recording=True)
        assert self._time_unit is not None
        usual_block_tokens = BAILIAN_BLOCK_TOKENS if file_format.is_bailian else MOONCAKE_BLOCK_TOKENS
        block_tokens = self._block_tokens or usual_block_tokens
        return read_rows(file, block_tokens, self._time_unit, mooncake_scope, is_recording=False)
