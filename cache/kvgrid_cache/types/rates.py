"""Measured speeds."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

import msgspec

from kvgrid_cache.types.status import TransferTotals

_HALF_LIFE_S = 2.0
_MIN_DECAY = 0.01
"""However long a meter was idle, its earlier measurements keep 1% of their weight."""
_STALL_S = 0.4
_MIN_BUSY_S = 1e-9
_MIN_BYTES_PER_S = 1.0


@dataclass(slots=True)
class Totals:
    """Sums over the transfers that have ended. `seconds` includes their time in queues."""

    transfers: int = 0
    bytes: int = 0
    seconds: float = 0.0

    def add(self, size: int, seconds: float) -> None:
        self.transfers += 1
        self.bytes += size
        self.seconds += seconds

    def status(self) -> TransferTotals:
        return {"transfers": self.transfers, "bytes": self.bytes, "seconds": self.seconds}


@dataclass(slots=True)
class Transfer:
    """One transfer that a meter is timing."""

    moved_bytes: int
    """Lower it if some of the bytes that were asked for did not move."""


class Meter:
    """The recent throughput of something that serves transfers in parallel: bytes done per second spent busy."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._bytes = 0.0
        self._busy_s = 0.0
        self.updated_at = clock()
        self.backlog_bytes = 0
        self.totals = Totals()
        self._has_stalled = False

    @contextmanager
    def transfer(self, size: int) -> Iterator[Transfer]:
        """Times one transfer. One that raises adds its time and no bytes, so a stalled source looks slow."""
        transfer = Transfer(size)
        self._advance()
        self.backlog_bytes += size
        began = self.updated_at
        done_before = self.totals.bytes
        try:
            yield transfer
            self._advance()
            self._bytes += transfer.moved_bytes
            self.totals.add(transfer.moved_bytes, self.updated_at - began)
        finally:
            self._advance()
            self.backlog_bytes -= size
            if self.totals.bytes == done_before and self.updated_at - began > _STALL_S:
                # Nothing at all came through, so the earlier speed no longer holds.
                self._bytes = 0.0
                self._has_stalled = True

    @property
    def rate(self) -> float | None:
        """Bytes per second; None before anything was measured."""
        busy_s = self._busy_s
        if self.backlog_bytes:
            busy_s += self._clock() - self.updated_at
        if not (self.totals.bytes or self._has_stalled or busy_s > _STALL_S):
            return None
        return max(_MIN_BYTES_PER_S, self._bytes / max(busy_s, _MIN_BUSY_S))

    def _advance(self) -> None:
        now = self._clock()
        elapsed_s = now - self.updated_at
        self.updated_at = now
        decay = max(0.5 ** (elapsed_s / _HALF_LIFE_S), _MIN_DECAY)
        self._bytes *= decay
        self._busy_s *= decay
        if self.backlog_bytes:
            self._busy_s += elapsed_s


class PrefillCost(msgspec.Struct, frozen=True):
    """Prefill time: a cost per token, which doubles at the context length where attention equals the rest."""

    seconds_per_token: float
    doubling_tokens: Annotated[int, msgspec.Meta(gt=0)]

    @classmethod
    def of(cls, seconds_per_token: float, hidden_size: int) -> "PrefillCost":
        """A layer spends about 26 h² operations on a token's projections, and 4 h on each token it attends to."""
        return cls(seconds_per_token, doubling_tokens=max(1, round(hidden_size * 26 / 4)))

    def seconds(self, start: int, end: int) -> float:
        """The time to compute the tokens from `start` to `end`."""
        attention_share = (start + end) / (2 * self.doubling_tokens)
        return self.seconds_per_token * (end - start) * (1 + attention_share)
