"""Makes the terminal table, `report.json` and `report.html` from a journal."""

import json
from itertools import groupby
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvgrid.tools.bench.document import RunSummary, Summary
from kvgrid.tools.bench.journal import read_journal
from kvgrid.tools.bench.page import render_page
from kvgrid.tools.bench.remarks import remarks
from kvgrid.tools.bench.summary import summarise
from kvgrid.tools.bench.tables import run_name, run_table
from kvgrid_cache.types.errors import SetupError

_MAX_COLUMNS = 4
"""More runs than this would not fit in 80 characters, so each arm then gets its own table."""


def write_reports(directory: Path, console: Console) -> Summary:
    """Reads the journal in `directory`, writes both reports beside it, and prints the figures."""
    journal = read_journal(directory)
    summary = summarise(journal.header, journal.runs, journal.failures)
    if not summary["runs"]:
        console.print("No request has ended, so there is nothing to report.")
        return summary
    try:
        (directory / "report.json").write_text(json.dumps(summary, indent=1) + "\n")
        (directory / "report.html").write_text(render_page(summary), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"Cannot write the reports to {directory}: {error.strerror}.") from None
    for runs in _runs_by_table(summary["runs"]):
        console.print(_terminal_table(summary, runs), soft_wrap=False)
    for remark in remarks(summary):
        console.print(remark)
    console.print(f"The report is {directory / 'report.html'}")
    return summary


def _runs_by_table(runs: list[RunSummary]) -> list[list[RunSummary]]:
    if len(runs) <= _MAX_COLUMNS:
        return [runs]
    return [list(runs_of_arm) for _, runs_of_arm in groupby(runs, key=lambda run: run["arm"])]


def _terminal_table(summary: Summary, runs: list[RunSummary]) -> Table:
    label_heading = "Simulated" if summary["simulated"] else ""
    columns = [Column(run_name(summary, run), justify="right") for run in runs]
    table = Table(label_heading, *columns, box=box.SIMPLE_HEAD)
    for row in run_table(runs):
        table.add_row(*row)
    return table
