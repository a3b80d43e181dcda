"""Tells an engine when its replica's event loop is short of CPU.

That one thread handles every request and every streamed token of the engine. The closer it is to full, the longer each
of them waits. Linux counts how long a thread has run, and how long it has waited for a core.
"""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_THREAD_VARIABLE = "KVGRID_REPLICA_THREAD"
_MAX_LOAD = 0.7
"""With cores to spare, the loop may run for this share of the time."""
_WAIT_WEIGHT = 4
"""If this loop waits for a core, then so do the engine, the gateway and the proxy on the same machine."""
_MAX_CREDIT_S = 0.01
_MAX_DEBT_S = 0.1
_MAX_REST_S = 0.1
"""After so long a flood gets a step, whoever loads the loop."""


class ThreadTimes(NamedTuple):
    """Since a thread began."""

    running_s: float
    waiting_s: float


def announce_loop_thread() -> None:
    """Call it on the replica's event loop, before the engine's processes start. They inherit the variable."""
    os.environ[_THREAD_VARIABLE] = str(threading.get_native_id())


def loop_thread_times() -> ThreadTimes:
    """They stay 0 for a scheduler on another node than its replica, and on a kernel that does not count them."""
    try:
        running_ns, waiting_ns, _ = Path("/proc", os.environ[_THREAD_VARIABLE], "schedstat").read_bytes().split()
    except (KeyError, OSError):
        return ThreadTimes(0.0, 0.0)
    return ThreadTimes(int(running_ns) / 1e9, int(waiting_ns) / 1e9)


class LoopLoad:
    """The loop runs up a debt while it is above its limit. A flood rests until that debt is paid."""

    def __init__(self, read_times: Callable[[], ThreadTimes], clock: Callable[[], float]) -> None:
        self._read_times = read_times
        self._clock = clock
        self._total_s = self._weighted_total_s()
        self._read_at = clock()
        self._stepped_at = clock()
        self._debt_s = 0.0

    def flood_must_rest(self) -> bool:
        """Ask once for each step in which a flood is throttled."""
        now = self._clock()
        total_s = self._weighted_total_s()
        excess_s = total_s - self._total_s - _MAX_LOAD * (now - self._read_at)
        self._debt_s = min(_MAX_DEBT_S, max(-_MAX_CREDIT_S, self._debt_s + excess_s))
        self._total_s = total_s
        self._read_at = now
        if self._debt_s > 0 and now - self._stepped_at < _MAX_REST_S:
            return True
        self._stepped_at = now
        return False

    def _weighted_total_s(self) -> float:
        times = self._read_times()
        return times.running_s + _WAIT_WEIGHT * times.waiting_s
