"""Sends a file of requests through /cache/warm."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvgrid.gateway.admin.answers import WarmAnswer
from kvgrid.tools.admin.client import Refused
from kvgrid.tools.admin.request_files import Entry, Prompt, read_lines
from kvgrid_cache.types.errors import SetupError

_PLAIN_REPORTS = 10
"""How many lines of progress stand in for the bar when standard error is not a terminal."""


@dataclass
class WarmTotals:
    """What became of a file's requests."""

    warmed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the `prompt_tokens` that were in the cache before."""


def warm_from(path: Path, send: Callable[[Prompt], WarmAnswer], concurrency: int) -> WarmTotals:
    """Checks the whole file, and then calls `send` for each request, on `concurrency` threads.

    A request that the server refuses is reported and skipped. If the server refuses the key, it stops.
    """
    entries: Iterable[Entry]
    if path.is_file():  # read it twice, so that it need not fit in memory
        total = sum(1 for _ in read_lines(path))
        entries = read_lines(path)
    else:  # a pipe can be read only once
        entries = list(read_lines(path))
        total = len(entries)
    if not total:
        raise SetupError(f"{path} holds no request.")

    report = _Report(path, total)
    line_of: dict[Future[WarmAnswer], int] = {}

    def wait_for_one() -> None:
        for future in wait(line_of, return_when=FIRST_COMPLETED).done:
            report.add(future, line=line_of.pop(future))

    with report.progress, ThreadPoolExecutor(concurrency) as pool:
        for entry in entries:
            future = pool.submit(send, entry.prompt)
            line_of[future] = entry.line
            if len(line_of) >= concurrency:
                wait_for_one()
        while line_of:
            wait_for_one()
    return report.totals


class _Report:
    """Adds up the finished requests, and shows the progress and the refusals on standard error."""

    def __init__(self, path: Path, total: int) -> None:
        self._path = path
        self._total = total
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self.progress = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        self._task = self.progress.add_task("Warming", total=total)
        self.totals = WarmTotals()

    def add(self, finished: Future[WarmAnswer], line: int) -> None:
        try:
            answer = finished.result()
        except Refused as refusal:
            if refusal.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            self._add_failure(line, str(refusal))
        else:
            if "bypass" in answer:
                self._add_failure(line, answer["bypass"])
            else:
                self.totals.warmed += 1
                self.totals.prompt_tokens += answer["prompt_tokens"]
                self.totals.cached_tokens += sum(answer["cached"].values())
        self._advance()

    def _add_failure(self, line: int, reason: str) -> None:
        self.totals.failed += 1
        self._console.print(f"{self._path}, line {line}: {reason}")

    def _advance(self) -> None:
        self.progress.advance(self._task)
        finished = self.totals.warmed + self.totals.failed
        requests_per_report = math.ceil(self._total / _PLAIN_REPORTS)
        if self.progress.disable and finished % requests_per_report == 0:
            self._console.print(f"Warming: {finished} of {self._total}")
