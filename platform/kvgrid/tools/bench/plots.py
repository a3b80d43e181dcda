"""Line and bar charts as SVG that needs no script, font or style sheet."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import cycle, groupby
from math import ceil, floor, log10

_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#7b3294", "#8c510a")
_WIDTH, _LEFT, _RIGHT, _TOP = 560, 64, 540, 40
_PLOT_HEIGHT, _BAR_HEIGHT, _CHARACTER_WIDTH = 200, 30, 6.8
Point = tuple[float, float | None]
Show = Callable[[float], str]


def _text(x: float, y: float, content: str, anchor: str = "start", extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {extra}>{escape(content)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, stroke: str = 'stroke="#e4e4e4"') -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" {stroke}/>'


def _figure(title: str, parts: list[str], legend: Sequence[str], y: float) -> str:
    x = float(_LEFT)
    for name, colour in zip(legend, cycle(_COLOURS)):
        width = 30 + _CHARACTER_WIDTH * len(name)
        if x + width > _WIDTH:
            x, y = _LEFT, y + 18
        parts += [f'<rect x="{x:.1f}" y="{y - 10}" width="11" height="11" fill="{colour}"/>', _text(x + 16, y, name)]
        x += width
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 14}" width="{_WIDTH}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="12" fill="#222">'
        '<rect width="100%" height="100%" fill="white"/>'
        + _text(12, 22, title, extra='font-size="14" font-weight="bold"')
        + "".join(parts)
        + "</svg>"
    )


def _even_ticks(highest: float) -> list[float]:
    """From zero, in round steps."""
    highest = highest or 1
    power = 10.0 ** floor(log10(highest / 5))
    step = next(factor * power for factor in (1, 2, 5, 10) if highest / (factor * power) <= 6)
    return [step * count for count in range(ceil(highest / step - 1e-9) + 1)]


def _log_ticks(lowest: float, highest: float) -> list[float]:
    factors = (1, 2, 5) if highest < 100 * lowest else (1,)
    ticks = [
        factor * 10.0**power
        for power in range(floor(log10(lowest)) - 1, ceil(log10(highest)) + 2)
        for factor in factors
    ]
    return [
        tick for tick in ticks if max(t for t in ticks if t <= lowest) <= tick <= min(t for t in ticks if t > highest)
    ]


def line_chart(
    title: str, series: Mapping[str, Sequence[Point]], x_label: str, show: Show, log: bool = False
) -> str | None:
    """A point with no value leaves a gap. None if there is nothing to draw."""
    values = [y for points in series.values() for _, y in points if y is not None and (y > 0 or not log)]
    if not values:
        return None
    x_ticks = _even_ticks(max(x for points in series.values() for x, _ in points))
    y_ticks = _log_ticks(min(values), max(values)) if log else _even_ticks(max(values))
    bottom, warp = _TOP + _PLOT_HEIGHT, log10 if log else float

    def across(x: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1]

    def down(y: float) -> float:
        return bottom - _PLOT_HEIGHT * (warp(y) - warp(y_ticks[0])) / (warp(y_ticks[-1]) - warp(y_ticks[0]))

    parts = [_text((_LEFT + _RIGHT) / 2, bottom + 34, x_label, "middle")]
    for tick in y_ticks:
        parts += [_line(_LEFT, down(tick), _RIGHT, down(tick)), _text(_LEFT - 6, down(tick) + 4, show(tick), "end")]
    parts += [_text(across(tick), bottom + 17, f"{tick:g}", "middle") for tick in x_ticks]
    for (name, points), colour in zip(series.items(), cycle(_COLOURS)):
        for _, stretch in groupby(points, key=lambda point: point[1] is None):
            drawn = [(across(x), down(y), show(y)) for x, y in stretch if y is not None and y >= y_ticks[0]]
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y, _ in drawn)
            parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
            for x, y, shown in drawn:
                hint = f"<title>{escape(name)}: {shown}</title>"
                parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}">{hint}</circle>')
    return _figure(title, parts, list(series), bottom + 56)


def share_chart(title: str, bars: Sequence[tuple[str, Sequence[float], float]], legend: Sequence[str]) -> str | None:
    """Each bar has a name, its shares of a whole in the legend's order, and a mark."""
    if not bars:
        return None
    left = max(_LEFT, 16 + _CHARACTER_WIDTH * max(len(name) for name, _, _ in bars))
    bottom, width, parts = _TOP + _BAR_HEIGHT * len(bars), _RIGHT - left, []
    for quarter in range(5):
        x = left + width * quarter / 4
        parts += [_line(x, _TOP, x, bottom), _text(x, bottom + 15, f"{quarter / 4:.0%}", "middle")]
    for row, (name, shares, mark) in enumerate(bars):
        x, y = left, _TOP + _BAR_HEIGHT * row
        parts.append(_text(left - 6, y + 19, name, "end"))
        for share, label, colour in zip(shares, legend, cycle(_COLOURS)):
            box = f'x="{x:.1f}" y="{y + 6}" width="{width * share:.1f}" height="18"'
            parts.append(f'<rect {box} fill="{colour}"><title>{escape(label)}: {share:.1%}</title></rect>')
            x += width * share
        parts.append(_line(left + width * mark, y + 2, left + width * mark, y + 28, 'stroke="#000" stroke-width="2"'))
    return _figure(title, parts, legend, bottom + 38)
