"""Simulated hardware that does one job at a time: a GPU, one direction of a PCIe link, or a drive."""

import threading
import time
from collections.abc import Callable


class Timeline:
    """Says when each job would end. Any thread may call it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self.free_at = 0.0

    def reserve(self, seconds: float, not_before: float = 0.0) -> float:
        """Queues a job behind the earlier ones, and returns the time at which it ends."""
        with self._lock:
            self.free_at = max(self.free_at, self._clock(), not_before) + seconds
            return self.free_at


def sleep_until(moment: float) -> None:
    remaining_s = moment - time.monotonic()
    if remaining_s > 0:
        time.sleep(remaining_s)
