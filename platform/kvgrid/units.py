"""Numbers as people read and write them."""

import re

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_POWER_OF_PREFIX = {"k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)


def parse_size(value: object) -> int:
    """Bytes from `4096`, `20GB` (powers of 1000) or `1.5 GiB` (powers of 1024)."""
    match = _SIZE.fullmatch(str(value).strip())
    if match is None:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB, 20GiB or 2TB")
    amount, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = _POWER_OF_PREFIX[prefix.lower()] if prefix else 0
    return int(float(amount) * base**power)


def parse_seconds(value: object) -> float:
    """Seconds from `90`, `90s`, `15m`, `12h` or `7d`."""
    match = _DURATION.fullmatch(str(value).strip().lower())
    if match is None or match[2] not in _SECONDS_PER_UNIT:
        raise ValueError(f"{value!r} is not a length of time; write it like 90s, 15m, 12h or 7d")
    amount, unit = match.groups()
    return float(amount) * _SECONDS_PER_UNIT[unit]


def size(count: float) -> str:
    """Writes a number of bytes like `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{number(count)} {unit}"
        count /= 1024
    return f"{number(count)} PiB"


def number(value: float) -> str:
    """Writes three significant digits, or from 100 on the whole number."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 6):.3g}"


def seconds(value: float) -> str:
    return f"{number(value)} s" if value >= 0.1 else f"{number(value * 1000)} ms"


def percent(share: float) -> str:
    return f"{share:.1%}"
