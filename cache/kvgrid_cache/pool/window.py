"""How many bytes to keep in flight on one link."""

from collections import deque

from kvgrid_cache.pool.batching import ByteBudget
from kvgrid_cache.types.rates import Meter

_UNMEASURED_BYTES = 64 << 20
_MARGIN_S = 0.2
"""Covers pauses of either event loop, and makes batches so large that a Ray call for each costs little."""
_MAX_S = 0.5
"""A busy holder answers later the more it is asked, so its delay alone would widen the window without end."""
_DELAY_SAMPLES = 16
_MIN_CHUNKS = 3
"""While one chunk crosses the link, the holder stages the next and the reader verifies the last."""
_MIN_CHUNKS_WITHIN_S = 1.0
"""On a link too slow for that, chunks go one by one: the leading ones arrive first, and giving up frees the link."""


def window_bytes(bytes_per_s: float | None, delay_s: float, chunk_bytes: int, max_bytes: int) -> int:
    """More than the product of bandwidth and delay, so a link that its window holds back gets a wider one."""
    min_bytes: float = _MIN_CHUNKS * chunk_bytes
    wanted: float = _UNMEASURED_BYTES
    if bytes_per_s is not None:
        wanted = bytes_per_s * min(_MARGIN_S + 2 * delay_s, _MAX_S)
        min_bytes = min(min_bytes, bytes_per_s * _MIN_CHUNKS_WITHIN_S)
    return int(max(min_bytes, min(wanted, max_bytes)))


class Window(ByteBudget):
    """A budget that follows a link's measured bandwidth and delay."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(window_bytes(None, delay_s=0, chunk_bytes=0, max_bytes=max_bytes))
        self._max_bytes = max_bytes
        self.meter = Meter()
        """Time each batch with it."""
        self.delays_s: deque[float] = deque(maxlen=_DELAY_SAMPLES)
        """Append how long each call to the peer took."""

    def fit(self, chunk_bytes: int) -> None:
        self.limit = window_bytes(self.meter.rate, min(self.delays_s, default=0), chunk_bytes, self._max_bytes)
