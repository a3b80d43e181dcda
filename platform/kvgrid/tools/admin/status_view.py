"""Draws /cache/status in 80 columns."""

import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvgrid.units import number, percent, size
from kvgrid_cache.types.errors import SetupError

Status = dict[str, Any]

_SOURCES = ("hbm", "dram", "disk", "remote", "computed")
_LEVELS = "·▁▂▃▄▅▆▇█"
_SPARK_CELLS, _FILL_CELLS, _MISS_CELLS = 45, 6, 24
_ALARM = "bold reverse red"
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f-\x9f]")
"""Ray colours its errors, and a problem quotes them."""


def show(status: Status) -> None:
    Console().print(Group(*_health(status), *_figures(status)))


def follow(polls: Iterable[Status | SetupError]) -> None:
    console = Console()
    if not console.is_terminal or console.is_dumb_terminal:
        for frame in _frames(polls):
            console.print(frame, "")
        return
    with Live("Asking the server…", console=console, screen=True, auto_refresh=False) as live:
        for frame in _frames(polls):
            live.update(frame, refresh=True)


def _frames(polls: Iterable[Status | SetupError]) -> Iterator[Group]:
    figures: list[RenderableType] = []
    updated = ""
    for poll in polls:
        if isinstance(poll, SetupError):
            stale = f"The figures below are stale, from {updated}. " if figures else ""
            yield Group(Text(" NO STATUS ", _ALARM), _plain(poll), Text(f"{stale}Trying again."), *figures)
        else:
            figures, updated = list(_figures(poll)), time.strftime("%H:%M:%S")
            yield Group(*_health(poll), Text(f"Updated {updated}. Ctrl-C ends.", "dim"), *figures)


def _health(status: Status) -> Iterator[Text]:
    yield Text(" DEGRADED ", _ALARM) if status["degraded"] else Text("All is well.", "bold green")
    yield from (_plain(f"! {problem}", "red") for problem in status["degraded"])
    yield from (_plain(f"Warning: {warning}", "yellow") for warning in status.get("warnings", []))


def _figures(status: Status) -> Iterator[RenderableType]:
    totals, shards, replicas = status["totals"], status["shards"], status["replicas"]
    saved = number(totals["prefill_saved_s"])
    yield Text(f"Hit rate {_hit_rate(totals)}, and {saved} s of prefill saved, since the replicas started.")
    yield from _table(("Node", "Address", "DRAM", "Disk"), map(_node, shards))
    yield from (_plain(f"{part['node'][:12]} is draining.", "yellow") for part in shards if part.get("draining"))
    yield from _table(("Replica", "Model", "Node", ">Running", ">Hit rate"), map(_replica, replicas))
    yield from (
        _plain(f"{part['id']} bypasses the cache: {part['bypass']}", "yellow")
        for part in replicas
        if part.get("bypass")
    )
    yield from _table(("Source", ">Tokens", ">Share", "Last 15 minutes, on one scale"), _sources(status))
    yield from _table(("Missed because", ">Tokens", ">Share", ""), _misses(totals["missed"]))
    tenants = [(name, size(held["dram_bytes"]), size(held["disk_bytes"])) for name, held in status["tenants"].items()]
    yield from _table(("Tenant", ">DRAM", ">Disk"), tenants)
    pins = sorted(status["pins"].items(), key=lambda pin: pin[1])
    yield from _table(("Pin", "Expires"), [(name, _expiry(until - time.time())) for name, until in pins])


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[RenderableType]:
    """Nothing if there are no rows. A heading that starts with > aligns its column to the right."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    if table.rows:
        yield from (Text(), table)


def _node(shard: Status) -> tuple[str, ...]:
    if "dram" not in shard:
        return shard["node"][:12], "no answer", "-", "-"
    return shard["node"][:12], shard["address"], _fill(shard["dram"]), _fill(shard["disk"])


def _fill(tier: Status) -> str:
    if not tier["capacity_bytes"]:
        return "none"
    share = tier["used_bytes"] / tier["capacity_bytes"]
    return f"{_bar(share, _FILL_CELLS)} {share:4.0%} of {size(tier['capacity_bytes'])}"


def _replica(replica: Status) -> tuple[str, ...]:
    load = (number(replica["requests_running"]), _hit_rate(replica)) if "cached" in replica else ("-", "no answer")
    return replica["id"], replica["model"], replica["node"][:12], *load


def _sources(status: Status) -> Iterator[tuple[str, ...]]:
    totals, history = status["totals"], status["history"]
    tokens = totals["cached"] | {"computed": sum(totals["missed"].values())}
    steps = math.ceil(len(history) / _SPARK_CELLS)
    cells = [history[start : start + steps] for start in range(0, len(history), steps)]
    series = {source: [sum(step[source] for step in cell) for cell in cells] for source in _SOURCES}
    peak = max(map(max, series.values())) or 1
    for source, counts in series.items():
        sparkline = "".join(_LEVELS[math.ceil(count / peak * (len(_LEVELS) - 1))] for count in counts)
        yield source, number(tokens[source]), _share(tokens[source], sum(tokens.values())), sparkline


def _misses(missed: dict[str, int]) -> Iterator[tuple[str, ...]]:
    total = sum(missed.values())
    for reason, tokens in sorted(missed.items(), key=lambda miss: -miss[1]):
        yield reason, number(tokens), _share(tokens, total), _bar(tokens / total, _MISS_CELLS)


def _hit_rate(counts: Status) -> str:
    cached = sum(counts["cached"].values())
    return _share(cached, cached + sum(counts["missed"].values()))


def _share(part: int, whole: int) -> str:
    return percent(part / whole) if whole else "-"


def _bar(share: float, cells: int) -> str:
    return ("█" * round(min(1, share) * cells)).ljust(cells, "░")


def _expiry(left_s: float) -> str:
    for length, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if left_s >= 2 * length:
            return f"in {left_s / length:.0f} {unit}"
    return f"in {left_s:.0f} s" if left_s > 0 else "expired"


def _plain(text: object, style: str = "") -> Text:
    """As a `Text`, since rich would read the brackets in a string as markup."""
    return Text(_TERMINAL_CODES.sub("", str(text)), style)
