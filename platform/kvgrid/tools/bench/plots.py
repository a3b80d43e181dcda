"""Line and bar charts as SVG that needs no script, font or style sheet."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import cycle, groupby
from math import ceil, floor, log10
from typing import NamedTuple

_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#7b3294", "#8c510a")
_GRID_STROKE = 'stroke="#e4e4e4"'
_MARK_STROKE = 'stroke="#000" stroke-width="2"'
_MAX_LINEAR_STEPS = 6
_ROUNDING_ERROR = 1e-9

# All lengths are in pixels, and y grows downward. The small offsets in the code place a text beside what it labels.
_WIDTH = 560
_LEFT = 64
_RIGHT = 540
_TOP = 40
_PLOT_HEIGHT = 200
_BOTTOM = _TOP + _PLOT_HEIGHT
_BAR_HEIGHT = 30
_LEGEND_LINE_HEIGHT = 18
_CHARACTER_WIDTH = 6.8

Format = Callable[[float], str]


class Point(NamedTuple):
    """A point of a line chart. One with no `y` leaves a gap in its line."""

    x: float
    y: float | None


class Bar(NamedTuple):
    """A bar of a share chart."""

    name: str
    shares: Sequence[float]
    """Each is from 0 to 1, and they stand in the legend's order."""
    mark: float
    """The share at which a line crosses the bar."""


class _Axes(NamedTuple):
    """Converts the values of a line chart to pixels."""

    x_ticks: list[float]
    y_ticks: list[float]
    log_scale: bool

    def x_pixel(self, x: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * x / self.x_ticks[-1]

    def y_pixel(self, y: float) -> float:
        scaled = log10 if self.log_scale else float
        lowest = scaled(self.y_ticks[0])
        highest = scaled(self.y_ticks[-1])
        return _BOTTOM - _PLOT_HEIGHT * (scaled(y) - lowest) / (highest - lowest)


def line_chart(
    title: str, series: Mapping[str, Sequence[Point]], x_label: str, format_y: Format, log_scale: bool = False
) -> str | None:
    """Draws a line for each series. Returns None if there is nothing to draw."""
    all_points = [point for points in series.values() for point in points]
    values = [point.y for point in all_points if point.y is not None]
    if log_scale:
        values = [value for value in values if value > 0]
    if not values:
        return None
    axes = _Axes(
        x_ticks=_linear_ticks(max(point.x for point in all_points)),
        y_ticks=_log_ticks(min(values), max(values)) if log_scale else _linear_ticks(max(values)),
        log_scale=log_scale,
    )
    parts = [_text((_LEFT + _RIGHT) / 2, _BOTTOM + 34, x_label, anchor="middle")]
    for tick in axes.y_ticks:
        y = axes.y_pixel(tick)
        parts.append(_line(_LEFT, y, _RIGHT, y))
        parts.append(_text(_LEFT - 6, y + 4, format_y(tick), anchor="end"))
    for tick in axes.x_ticks:
        parts.append(_text(axes.x_pixel(tick), _BOTTOM + 17, f"{tick:g}", anchor="middle"))
    for (name, points), colour in zip(series.items(), cycle(_COLOURS)):
        for _, stretch in groupby(points, key=lambda point: point.y is None):
            parts += _polyline(name, list(stretch), axes, colour=colour, format_y=format_y)
    return _svg(title, parts, legend=list(series), legend_y=_BOTTOM + 56)


def _polyline(name: str, points: Sequence[Point], axes: _Axes, colour: str, format_y: Format) -> list[str]:
    """A line through the points that lie within the axes, and a dot with a tooltip on each."""
    coordinates = []
    dots = []
    for point in points:
        if point.y is None or point.y < axes.y_ticks[0]:
            continue
        x = axes.x_pixel(point.x)
        y = axes.y_pixel(point.y)
        coordinates.append(f"{x:.1f},{y:.1f}")
        tooltip = f"<title>{escape(name)}: {format_y(point.y)}</title>"
        dots.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}">{tooltip}</circle>')
    path = " ".join(coordinates)
    return [f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>', *dots]


def share_chart(title: str, bars: Sequence[Bar], legend: Sequence[str]) -> str | None:
    """Draws stacked horizontal bars from 0 to 100%. Returns None if there is no bar."""
    if not bars:
        return None
    longest_name = max(len(bar.name) for bar in bars)
    left = max(_LEFT, 16 + _CHARACTER_WIDTH * longest_name)
    width = _RIGHT - left
    bottom = _TOP + _BAR_HEIGHT * len(bars)
    parts = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        x = left + width * share
        parts.append(_line(x, _TOP, x, bottom))
        parts.append(_text(x, bottom + 15, f"{share:.0%}", anchor="middle"))
    for row, bar in enumerate(bars):
        y = _TOP + _BAR_HEIGHT * row
        parts.append(_text(left - 6, y + 19, bar.name, anchor="end"))
        x = left
        for share, label, colour in zip(bar.shares, legend, cycle(_COLOURS)):
            box = f'x="{x:.1f}" y="{y + 6}" width="{width * share:.1f}" height="18"'
            parts.append(f'<rect {box} fill="{colour}"><title>{escape(label)}: {share:.1%}</title></rect>')
            x += width * share
        mark_x = left + width * bar.mark
        parts.append(_line(mark_x, y + 2, mark_x, y + 28, stroke=_MARK_STROKE))
    return _svg(title, parts, legend=legend, legend_y=bottom + 38)


def _linear_ticks(highest: float) -> list[float]:
    """From zero to at least `highest`, in at most 6 steps of 1, 2 or 5 times a power of ten."""
    highest = highest or 1
    power = 10.0 ** floor(log10(highest / 5))
    round_steps = [factor * power for factor in (1, 2, 5, 10)]
    step = next(step for step in round_steps if highest / step <= _MAX_LINEAR_STEPS)
    steps = ceil(highest / step - _ROUNDING_ERROR)
    return [step * count for count in range(steps + 1)]


def _log_ticks(lowest: float, highest: float) -> list[float]:
    """Powers of ten that enclose the range. One of less than two decades also gets ticks at 2 and 5 times those."""
    factors = (1, 2, 5) if highest < 100 * lowest else (1,)
    exponents = range(floor(log10(lowest)) - 1, ceil(log10(highest)) + 2)
    ticks = [factor * 10.0**exponent for exponent in exponents for factor in factors]
    first = max(tick for tick in ticks if tick <= lowest)
    last = min(tick for tick in ticks if tick > highest)
    return [tick for tick in ticks if first <= tick <= last]


def _svg(title: str, parts: Sequence[str], legend: Sequence[str], legend_y: float) -> str:
    """Puts the title above the parts, and the legend below them, on as many lines as it needs."""
    legend_parts = []
    x: float = _LEFT
    y = legend_y
    for name, colour in zip(legend, cycle(_COLOURS)):
        entry_width = 30 + _CHARACTER_WIDTH * len(name)
        if x + entry_width > _WIDTH:
            x = _LEFT
            y += _LEGEND_LINE_HEIGHT
        legend_parts.append(f'<rect x="{x:.1f}" y="{y - 10}" width="11" height="11" fill="{colour}"/>')
        legend_parts.append(_text(x + 16, y, name))
        x += entry_width
    opening_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 14}" width="{_WIDTH}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="12" fill="#222">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    heading = _text(12, 22, title, attributes='font-size="14" font-weight="bold"')
    return "".join([opening_tag, background, heading, *parts, *legend_parts, "</svg>"])


def _text(x: float, y: float, content: str, anchor: str = "start", attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {attributes}>{escape(content)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, stroke: str = _GRID_STROKE) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" {stroke}/>'
