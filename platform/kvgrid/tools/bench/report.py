"""Makes the terminal table, `report.json` and `report.html` from a journal."""

import json
from itertools import groupby
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvgrid.tools.bench.journal import read_journal
from kvgrid.tools.bench.page import render_page
from kvgrid.tools.bench.summary import Figures, summarise
from kvgrid.tools.bench.tables import remarks, run_names, table
from kvgrid_cache.types.errors import SetupError

_MAX_COLUMNS = 4
"""More would not fit 80 characters, so each arm then gets its own table."""


def write_reports(directory: Path, console: Console) -> Figures:
    summary = summarise(*read_journal(directory))
    if not summary["runs"]:
        console.print("No request has ended, so there is nothing to report.")
        return summary
    try:
        (directory / "report.json").write_text(json.dumps(summary, indent=1) + "\n")
        (directory / "report.html").write_text(render_page(summary), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"Cannot write the reports to {directory}: {error.strerror}.") from None
    runs = list(zip(run_names(summary), summary["runs"], strict=True))
    for _, group in groupby(runs, key=lambda named: len(runs) > _MAX_COLUMNS and named[1]["arm"]):
        names, columns = zip(*group, strict=True)
        shown = Table(
            "Simulated" if summary["simulated"] else "",
            *(Column(name, justify="right") for name in names),
            box=box.SIMPLE_HEAD,
        )
        for row in table(columns):
            shown.add_row(*row)
        console.print(shown, soft_wrap=False)
    for remark in remarks(summary):
        console.print(remark)
    console.print(f"The report is {directory / 'report.html'}")
    return summary
