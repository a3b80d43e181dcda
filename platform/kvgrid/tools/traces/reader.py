"""A trace on disk, of one file or many. It is read as it is used, so memory does not grow with its size."""

import heapq
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from kvgrid.tools.traces.files import TraceError, find_files
from kvgrid.tools.traces.formats import MOONCAKE_BLOCK_TOKENS, read_opening, read_rows, read_sessions
from kvgrid.tools.traces.request import Request, seed_of
from kvgrid.tools.traces.session import Session


class Trace:
    def __init__(self, path: Path, block_tokens: int | None = None) -> None:
        """`block_tokens` is for Mooncake's format, which does not state it."""
        self.path, self._block_tokens = path, block_tokens or MOONCAKE_BLOCK_TOKENS
        self._openings = {file: opening for file in find_files(path) if (opening := read_opening(file))}
        kinds = {opening.kind: file for file, opening in self._openings.items()}
        if not kinds:
            raise TraceError(path, None, "the trace has no requests")
        if len(kinds) > 1:
            raise TraceError(
                path,
                None,
                f"{kinds['rows']} has requests on one clock, and {kinds['sessions']} a session with its own. "
                "Name a folder that holds one kind",
            )
        self.has_sessions = "sessions" in kinds
        """If so, use `sessions`, and otherwise `rows`."""

    @property
    def files(self) -> list[Path]:
        return list(self._openings)

    def sessions(self) -> Iterator[Session]:
        return chain.from_iterable(map(read_sessions, self._openings))

    def rows(self) -> Iterator[Request]:
        """All files' requests, merged by time. A file is open only while its turn lasts."""
        heap: list[tuple[float, int, Request | None, Iterator[Request]]] = []
        scope = 0
        for position, (file, opening) in enumerate(self._openings.items()):
            # A Mooncake file's ids hold for that file, unless it carries on the clock of the one before.
            scope = seed_of(position) if opening.starts_at_zero else scope
            recording = opening.block_tokens is not None
            arguments = file, opening.block_tokens or self._block_tokens, 0 if recording else scope, recording
            if first := next(read_rows(*arguments), None):
                heapq.heappush(heap, (first.at_s, position, None, read_rows(*arguments)))
        while heap:
            _, position, request, rest = heapq.heappop(heap)
            if request is not None:
                yield request
            if following := next(rest, None):
                heapq.heappush(heap, (following.at_s, position, following, rest))
