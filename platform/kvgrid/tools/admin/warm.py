"""Sends a file of requests through /cache/warm."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from http import HTTPStatus
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvgrid.tools.admin.client import Refused
from kvgrid.tools.admin.request_files import read_lines
from kvgrid_cache.types.errors import SetupError

_PLAIN_REPORTS = 10


def warm_from(path: Path, send: Callable[[dict[str, Any]], dict[str, Any]], concurrency: int) -> Counter[str]:
    """Reads the whole file before it sends anything. A request that the server refuses is reported, and skipped."""
    entries = read_lines(path) if path.is_file() else list(read_lines(path))  # a pipe can be read only once
    total = len(entries) if isinstance(entries, list) else sum(1 for _ in read_lines(path))
    if not total:
        raise SetupError(f"{path} holds no request.")
    counts: Counter[str] = Counter()
    pending: dict[Future[dict[str, Any]], int] = {}
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    progress = Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console, disable=not console.is_terminal
    )
    task = progress.add_task("Warming", total=total)

    def collect() -> None:
        for done in wait(pending, return_when=FIRST_COMPLETED).done:
            line = pending.pop(done)
            try:
                answer = done.result()
                if "bypass" in answer:
                    raise Refused(answer["bypass"], HTTPStatus.CONFLICT)
                counts.update(warmed=1, tokens=answer["prompt_tokens"], cached=sum(answer["cached"].values()))
            except Refused as refusal:
                if refusal.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                    raise
                counts["failed"] += 1
                console.print(f"{path}, line {line}: {refusal}")
            progress.advance(task)
            if progress.disable and not (finished := counts["warmed"] + counts["failed"]) % -(-total // _PLAIN_REPORTS):
                console.print(f"Warming: {finished} of {total}")

    with progress, ThreadPoolExecutor(concurrency) as pool:
        for line, order in entries:
            pending[pool.submit(send, order)] = line
            if len(pending) >= concurrency:
                collect()
        while pending:
            collect()
    return counts
