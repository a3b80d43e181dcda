"""Numbers as people read and write them."""

import re

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def parse_seconds(value: object) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)", str(value).strip().lower())
    if match is None or match[2] not in _SECONDS:
        raise ValueError(f"{value!r} is not a length of time; write it like 90s, 15m, 12h or 7d")
    return float(match[1]) * _SECONDS[match[2]]


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{number(count)} {unit}"
        count /= 1024
    return f"{number(count)} PiB"


def number(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 6):.3g}"


def seconds(value: float) -> str:
    return f"{number(value)} s" if value >= 0.1 else f"{number(value * 1000)} ms"


def percent(share: float) -> str:
    return f"{share:.1%}"
