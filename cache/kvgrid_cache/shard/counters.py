"""The one use of a private part of Ray's metrics."""

from typing import Any


def add(counter: Any, amount: float, tags: dict[str, str]) -> None:
    """Unlike Ray's own `inc` it takes 0, which starts a series, so that Prometheus sees the first step up."""
    counter._record(amount, tags)
