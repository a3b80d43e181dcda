"""Numbers as people read and write them."""

import re

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)


def parse_size(value: object) -> int:
    """Bytes from `4096`, `20GB` (powers of 1000) or `1.5 GiB` (powers of 1024)."""
    match = _SIZE.fullmatch(str(value).strip())
    if match is None:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB, 20GiB or 2TB")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (" kmgtp".index(unit.lower()) if unit else 0))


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
