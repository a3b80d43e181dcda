"""Numbers as people read them."""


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
