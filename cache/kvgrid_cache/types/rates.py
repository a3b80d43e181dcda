"""Measured speeds."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

import msgspec

from kvgrid_cache.types.status import TransferTotals

_HALF_LIFE_S = 2.0
_STALL_S = 0.4


@dataclass(slots=True)
class Totals:
    """Of the transfers that have ended. `seconds` includes their time in queues."""

    transfers: int = 0
    bytes: int = 0
    seconds: float = 0.0

    def add(self, size: int, seconds: float) -> None:
        self.transfers += 1
        self.bytes += size
        self.seconds += seconds

    def status(self) -> TransferTotals:
        return {"transfers": self.transfers, "bytes": self.bytes, "seconds": self.seconds}


class Meter:
    """The recent throughput of something that serves transfers in parallel: bytes done per second spent busy."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._bytes = self._busy_s = 0.0
        self.updated_at = clock()
        self.backlog_bytes = 0
        self.totals = Totals()
        self._has_stalled = False

    @contextmanager
    def transfer(self, size: int) -> Iterator[None]:
        """Times one transfer. One that raises adds its time and no bytes, so a stalled source looks slow."""
        self._advance()
        self.backlog_bytes += size
        began, done_before = self.updated_at, self.totals.bytes
        try:
            yield
            self._advance()
            self._bytes += size
            self.totals.add(size, self.updated_at - began)
        finally:
            self._advance()
            self.backlog_bytes -= size
            if self.totals.bytes == done_before and self.updated_at - began > _STALL_S:
                # Nothing at all came through, so the earlier speed no longer holds.
                self._bytes, self._has_stalled = 0.0, True

    @property
    def rate(self) -> float | None:
        """Bytes per second; None before anything was measured."""
        busy_s = self._busy_s + (self._clock() - self.updated_at if self.backlog_bytes else 0.0)
        if not (self.totals.bytes or self._has_stalled or busy_s > _STALL_S):
            return None
        return max(1.0, self._bytes / max(busy_s, 1e-9))

    def _advance(self) -> None:
        now = self._clock()
        elapsed, self.updated_at = now - self.updated_at, now
        kept = max(0.5 ** (elapsed / _HALF_LIFE_S), 0.01)
        self._bytes *= kept
        self._busy_s = self._busy_s * kept + (elapsed if self.backlog_bytes else 0.0)


class PrefillCost(msgspec.Struct, frozen=True):
    """Prefill time: a cost per token, which doubles at the context length where attention equals the rest."""

    seconds_per_token: float
    doubling_tokens: Annotated[int, msgspec.Meta(gt=0)]

    @classmethod
    def of(cls, seconds_per_token: float, hidden_size: int) -> "PrefillCost":
        """A layer spends about 26 h² operations on a token's projections, and 4 h on each token it attends to."""
        return cls(seconds_per_token, max(1, round(hidden_size * 26 / 4)))

    def seconds(self, start: int, end: int) -> float:
        return self.seconds_per_token * (end - start) * (1 + (start + end) / (2 * self.doubling_tokens))
