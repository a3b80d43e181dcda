"""Draws /cache/status in 80 columns."""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvgrid.cluster.overview import NodeNote, PinDetails
from kvgrid.gateway.admin.answers import (
    HistoryStep,
    ReplicaEntry,
    ShardEntry,
    StatusAnswer,
    TenantUsage,
    UsageAnswer,
    UsageCounts,
)
from kvgrid.replica.status import COMPUTED, TokenTotals
from kvgrid.tools.admin.names import short_node_id
from kvgrid.units import number, percent, size
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.status import SharedStatus, TierStatus

_SOURCES = (*Tier, COMPUTED)
"""Where a prompt token's KV can come from."""
_SPARKLINE_LEVELS = "·▁▂▃▄▅▆▇█"
_SPARKLINE_CELLS = 45
_FILL_BAR_CELLS = 6
_MISS_BAR_CELLS = 24
_MAX_TENANT_ROWS = 20
_SECONDS_PER_UNIT = {"d": 86_400, "h": 3600, "min": 60}
_ALARM_STYLE = "bold reverse red"
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f-\x9f]")
"""These are removed from the server's text, because a problem can quote one of Ray's coloured errors."""

_Row = Sequence[str]


class _Column(NamedTuple):
    """One column of a table."""

    heading: str
    justify: Literal["left", "right"] = "left"


def show(status: StatusAnswer) -> None:
    Console().print(Group(*_health(status), *_figures(status)))


def follow(polls: Iterable[StatusAnswer | SetupError]) -> None:
    """Redraws the screen for each poll. Without a terminal it prints one frame after another."""
    console = Console()
    if not console.is_terminal or console.is_dumb_terminal:
        for frame in _frames(polls):
            console.print(frame, "")
        return
    with Live("Asking the server…", console=console, screen=True, auto_refresh=False) as live:
        for frame in _frames(polls):
            live.update(frame, refresh=True)


def shared_tier_of(shards: list[ShardEntry]) -> SharedStatus | None:
    """Every shard describes the whole tier. One that it answers is preferred."""
    views = [shard["shared"] for shard in shards if "dram" in shard and "shared" in shard]
    return max(views, key=lambda view: view["available"], default=None)


def _frames(polls: Iterable[StatusAnswer | SetupError]) -> Iterator[Group]:
    """A failed poll shows its error above the last good figures."""
    figures: list[RenderableType] = []
    updated = ""
    for poll in polls:
        if isinstance(poll, SetupError):
            stale = f"The figures below are stale, from {updated}. " if figures else ""
            yield Group(Text(" NO STATUS ", _ALARM_STYLE), _plain(poll), Text(f"{stale}Trying again."), *figures)
        else:
            figures = list(_figures(poll))
            updated = time.strftime("%H:%M:%S")
            yield Group(*_health(poll), Text(f"Updated {updated}. Ctrl-C ends.", "dim"), *figures)


def _health(status: StatusAnswer) -> Iterator[Text]:
    if status["degraded"]:
        yield Text(" DEGRADED ", _ALARM_STYLE)
    else:
        yield Text("All is well.", "bold green")
    for problem in status["degraded"]:
        yield _plain(f"! {problem}", "red")
    for warning in status.get("warnings", []):  # kvgrid 0.1 has no such member
        yield _plain(f"Warning: {warning}", "yellow")


def _figures(status: StatusAnswer) -> Iterator[RenderableType]:
    usage = status.get("usage")  # an older server has none
    totals: TokenTotals = usage or status["totals"]
    since = _date(usage["since"]) if usage else "the replicas started"
    hit_rate = _hit_rate(totals["cached"], totals["missed"])
    saved = number(totals["prefill_saved_s"])
    yield Text(f"Hit rate {hit_rate}, and {saved} s of prefill saved, since {since}.")
    yield from _nodes(status["shards"], status.get("nodes", []))
    yield from _replicas(status["replicas"])
    yield from _sources(totals, status["history"])
    yield from _misses(totals["missed"])
    if usage:
        yield from _usage(usage)
    yield from _tenants(status["tenants"])
    yield from _pins(status["pins"], status.get("pin_details", {}))


def _nodes(shards: list[ShardEntry], notes: list[NodeNote]) -> Iterator[RenderableType]:
    columns = [_Column("Node"), _Column("Address"), _Column("DRAM"), _Column("Disk")]
    yield from _table(columns, [_node_row(shard) for shard in shards])
    yield from _node_notes(notes)
    described = {note["node"] for note in notes if note["state"] in ("draining", "drained")}
    for shard in shards:
        if shard.get("draining") and shard["node"] not in described:
            yield _plain(f"{short_node_id(shard['node'])} is draining.", "yellow")
    if shared := shared_tier_of(shards):
        state = _fill(shared) if shared["available"] and shared["capacity_bytes"] else "no answer"
        erasing = ", erasing" if shared["erasing"] else ""
        yield from _table([_Column("Shared tier"), _Column("")], [[shared["location"], state + erasing]])


def _node_notes(notes: list[NodeNote]) -> Iterator[Text]:
    """Nodes with the same note share a line."""
    nodes_by_note: dict[tuple[str, str], list[str]] = {}
    for note in notes:
        nodes_by_note.setdefault((note["state"], note["detail"]), []).append(short_node_id(note["node"]))
    for (state, detail), nodes in nodes_by_note.items():
        subject = f"{nodes[0]} is" if len(nodes) == 1 else f"Each of {', '.join(nodes)} is"
        yield _plain(f"{subject} {state}: {detail}.", "dim" if state == "kept" else "yellow")


def _node_row(shard: ShardEntry) -> _Row:
    node = short_node_id(shard["node"])
    if "dram" not in shard:
        return [node, "no answer", "-", "-"]
    return [node, shard["address"], _fill(shard["dram"]), _fill(shard["disk"])]


def _fill(tier: TierStatus | SharedStatus) -> str:
    if not tier["capacity_bytes"]:
        return "none"
    share = tier["used_bytes"] / tier["capacity_bytes"]
    return f"{_bar(share, _FILL_BAR_CELLS)} {share:4.0%} of {size(tier['capacity_bytes'])}"


def _replicas(replicas: list[ReplicaEntry]) -> Iterator[RenderableType]:
    columns = [
        _Column("Replica"),
        _Column("Model"),
        _Column("Node"),
        _Column("Running", "right"),
        _Column("Hit rate", "right"),
    ]
    yield from _table(columns, [_replica_row(replica) for replica in replicas])
    for replica in replicas:
        if reason := replica.get("bypass"):
            yield _plain(f"{replica['id']} bypasses the cache: {reason}", "yellow")


def _replica_row(replica: ReplicaEntry) -> _Row:
    identity = [replica["id"], replica["model"], short_node_id(replica["node"])]
    if "cached" not in replica:
        return [*identity, "-", "no answer"]
    return [*identity, number(replica["requests_running"]), _hit_rate(replica["cached"], replica["missed"])]


def _sources(totals: TokenTotals, history: list[HistoryStep]) -> Iterator[RenderableType]:
    tokens = {**totals["cached"], COMPUTED: sum(totals["missed"].values())}
    all_tokens = sum(tokens.values())
    sparklines = _sparklines(history)
    columns = [
        _Column("Source"),
        _Column("Tokens", "right"),
        _Column("Share", "right"),
        _Column("Last 15 minutes, on one scale"),
    ]
    rows = []
    for source in _SOURCES:
        rows.append([source, number(tokens[source]), _share(tokens[source], all_tokens), sparklines[source]])
    yield from _table(columns, rows)


def _sparklines(history: list[HistoryStep]) -> dict[str, str]:
    """One line for each source. All are scaled to the highest cell of any of them, so that they can be compared."""
    steps_per_cell = math.ceil(len(history) / _SPARKLINE_CELLS)
    cells = [history[start : start + steps_per_cell] for start in range(0, len(history), steps_per_cell)]
    tokens_per_cell = {}
    for source in _SOURCES:
        tokens_per_cell[source] = [sum(step[source] for step in cell) for cell in cells]
    peak = max(max(counts) for counts in tokens_per_cell.values()) or 1
    return {source: _sparkline(counts, peak) for source, counts in tokens_per_cell.items()}


def _sparkline(counts: list[int], peak: int) -> str:
    top_level = len(_SPARKLINE_LEVELS) - 1
    return "".join(_SPARKLINE_LEVELS[math.ceil(count / peak * top_level)] for count in counts)


def _misses(missed: Mapping[str, int]) -> Iterator[RenderableType]:
    columns = [_Column("Missed because"), _Column("Tokens", "right"), _Column("Share", "right"), _Column("")]
    total = sum(missed.values())
    rows = []
    for reason in sorted(missed, key=lambda reason: missed[reason], reverse=True):
        tokens = missed[reason]
        rows.append([reason, number(tokens), _share(tokens, total), _bar(tokens / total, _MISS_BAR_CELLS)])
    yield from _table(columns, rows)


def _usage(usage: UsageAnswer) -> Iterator[RenderableType]:
    by_model: dict[str, dict[str, UsageCounts]] = {}
    for tenant, totals in usage["tenants"].items():
        for model, counts in totals["models"].items():
            by_model.setdefault(model, {})[tenant] = counts
    for model in sorted(by_model):
        yield Text()
        yield _plain(f"Usage of {model}, in requests and tokens", "bold")
        yield from _model_usage(by_model[model])


def _model_usage(tenants: Mapping[str, UsageCounts]) -> Iterator[RenderableType]:
    """The tenants that have used the most tokens."""
    largest_first = sorted(tenants.items(), key=lambda item: -item[1]["prompt_tokens"] - item[1]["output_tokens"])
    rows = []
    tier_rows = []
    for tenant, counts in largest_first[:_MAX_TENANT_ROWS]:
        figures = (counts["requests"], counts["prompt_tokens"], counts["cached_tokens"], counts["output_tokens"])
        rows.append([tenant, *(f"{figure:,}" for figure in figures)])
        if counts["cached_tokens"]:
            tier_rows.append([tenant, *(f"{counts['cached'][tier]:,}" for tier in Tier)])
    figure_columns = [_Column(heading, "right") for heading in ("Requests", "Prompt", "Cached", "Output")]
    yield from _table([_Column("Tenant"), *figure_columns], rows)
    yield from _rest(len(tenants))
    yield from _table([_Column("Cached for"), *(_Column(tier, "right") for tier in Tier)], tier_rows)


def _tenants(tenants: Mapping[str, TenantUsage]) -> Iterator[RenderableType]:
    columns = [_Column("Tenant"), _Column("DRAM", "right"), _Column("Disk", "right")]
    largest_first = sorted(tenants.items(), key=lambda item: -item[1]["dram_bytes"] - item[1]["disk_bytes"])
    rows = [[name, size(held["dram_bytes"]), size(held["disk_bytes"])] for name, held in largest_first]
    yield from _table(columns, rows[:_MAX_TENANT_ROWS])
    yield from _rest(len(rows))


def _rest(rows: int) -> Iterator[Text]:
    if rows > _MAX_TENANT_ROWS:
        yield Text(f"And {rows - _MAX_TENANT_ROWS:,} smaller. --json gives all.", "dim")


def _pins(ends_at: Mapping[str, float], details: Mapping[str, PinDetails]) -> Iterator[RenderableType]:
    now = time.time()
    soonest_first = sorted(ends_at, key=lambda name: ends_at[name])
    rows = [[name, _expiry(ends_at[name] - now), *_pin_contents(details.get(name))] for name in soonest_first]
    contents = [_Column("Tenant"), _Column("Model"), _Column("Tokens", "right"), _Column("Size", "right")]
    yield from _table([_Column("Pin"), _Column("Expires"), *contents], rows)


def _pin_contents(pin: PinDetails | None) -> _Row:
    """Nothing is known of a pin that kvgrid 0.1 has set."""
    if pin is None or pin["tokens"] is None or pin["bytes"] is None:
        return ["", "", "", ""]
    return [pin["tenant"] or "", pin["model"] or "", number(pin["tokens"]), size(pin["bytes"])]


def _table(columns: Sequence[_Column], rows: Sequence[_Row]) -> Iterator[RenderableType]:
    """Yields a blank line and the table, or nothing if there are no rows."""
    if not rows:
        return
    table = Table(box=None, pad_edge=False)
    for column in columns:
        is_figure = column.justify == "right"
        table.add_column(column.heading, justify=column.justify, overflow="fold", no_wrap=is_figure)
    for row in rows:
        table.add_row(*(_plain(cell) for cell in row))
    yield Text()
    yield table


def _hit_rate(cached: Mapping[str, int], missed: Mapping[str, int]) -> str:
    hits = sum(cached.values())
    return _share(hits, hits + sum(missed.values()))


def _share(part: int, whole: int) -> str:
    return percent(part / whole) if whole else "-"


def _bar(share: float, cells: int) -> str:
    filled = round(min(1, share) * cells)
    return ("█" * filled).ljust(cells, "░")


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _expiry(left_s: float) -> str:
    """Uses the largest unit of which at least two are left."""
    for unit, unit_s in _SECONDS_PER_UNIT.items():
        if left_s >= 2 * unit_s:
            return f"in {left_s / unit_s:.0f} {unit}"
    return f"in {left_s:.0f} s" if left_s > 0 else "expired"


def _plain(text: object, style: str = "") -> Text:
    """Wraps the server's text in a `Text`, because rich would read the brackets in a string as markup."""
    return Text(_TERMINAL_CODES.sub("", str(text)), style)
