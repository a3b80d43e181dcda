"""Sends a file of requests through /cache/warm."""

import math
from collections import Counter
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
_MAX_REFUSALS_ALIKE = 5


@dataclass
class WarmTotals:
    """What became of a file's requests."""

    warmed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the `prompt_tokens` that were in the cache before."""
    tenant: str | None = None


def warm_from(path: Path, send: Callable[[Prompt], WarmAnswer], concurrency: int) -> WarmTotals:
    """Checks the whole file, and then calls `send` for each request, on `concurrency` threads.

    A request that the server refuses is reported and skipped. It stops if the server refuses the key, or refuses the
    first requests all for one reason, such as a missing tenant.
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
    place_of: dict[Future[WarmAnswer], str] = {}

    def wait_for_one() -> None:
        for future in wait(place_of, return_when=FIRST_COMPLETED).done:
            report.add(future, place_of.pop(future))

    with report.progress, ThreadPoolExecutor(concurrency) as pool:
        for entry in entries:
            future = pool.submit(send, entry.prompt)
            place_of[future] = entry.place
            if len(place_of) >= concurrency:
                wait_for_one()
        while place_of:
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
        self._first_refusals: Counter[str] = Counter()

    def add(self, finished: Future[WarmAnswer], place: str) -> None:
        try:
            answer = finished.result()
        except Refused as refusal:
            if refusal.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            self._add_failure(place, str(refusal))
            self._stop_if_all_are_refused(str(refusal))
        else:
            if "bypass" in answer:
                self._add_failure(place, answer["bypass"])
            else:
                self.totals.warmed += 1
                self.totals.tenant = answer.get("tenant")
                self.totals.prompt_tokens += answer["prompt_tokens"]
                self.totals.cached_tokens += sum(answer["cached"].values())
        self._advance()

    def _add_failure(self, place: str, reason: str) -> None:
        self.totals.failed += 1
        self._console.print(f"{self._path}, {place}: {reason}")

    def _stop_if_all_are_refused(self, reason: str) -> None:
        finished = self.totals.warmed + self.totals.failed
        if finished > _MAX_REFUSALS_ALIKE:
            return
        self._first_refusals[reason] += 1
        if self._first_refusals[reason] == _MAX_REFUSALS_ALIKE:
            raise SetupError(f"Stopped, because the first {finished} requests were all refused: {reason}")

    def _advance(self) -> None:
        self.progress.advance(self._task)
        finished = self.totals.warmed + self.totals.failed
        requests_per_report = math.ceil(self._total / _PLAIN_REPORTS)
        if self.progress.disable and finished % requests_per_report == 0:
            self._console.print(f"Warming: {finished} of {self._total}")
