"""The simulated GPU: a compute stream, and a PCIe link in each direction."""

import time
from typing import ClassVar

from kvgrid.paced.pace import Pace
from kvgrid.paced.steps import StepCounts
from kvgrid_cache.policy.timeline import Timeline, sleep_until


class SimulatedGpu:
    """Says when the work given to it would end. Only the engine's main thread calls it."""

    current: ClassVar["SimulatedGpu | None"] = None
    """The one in this process, if the engine is paced."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.counts = StepCounts()
        self._compute = Timeline()
        self._load_link = Timeline()
        self._store_link = Timeline()
        self._blocked_until = 0.0

    def run_step(self, seconds: float, continues: bool) -> float:
        """Returns when the step ends. One that `continues` a request of the step before should leave no gap."""
        gap_s = time.monotonic() - max(self._compute.free_at, self._blocked_until)
        if continues and gap_s > 0:
            self.counts.late_steps += 1
            self.counts.late_s += gap_s
        self.counts.steps += 1
        self.counts.busy_s += seconds
        return self._compute.reserve(seconds)

    def copy(self, tiny_bytes: int, load: bool) -> "Copy":
        """Charges for the real model's bytes. As on a GPU, a copy first waits for the steps already launched."""
        seconds = tiny_bytes * self.pace.scale / self.pace.pcie_bytes_per_s
        link = self._load_link if load else self._store_link
        ends_at = link.reserve(seconds, not_before=self._compute.free_at)
        return Copy(self, seconds, ends_at)

    def block_until(self, moment: float) -> None:
        """A real engine would wait here too, so the wait does not count as falling behind."""
        self._blocked_until = max(self._blocked_until, moment)
        sleep_until(moment)


class Copy:
    """A copy under way, with the methods of a CUDA event."""

    def __init__(self, gpu: SimulatedGpu, seconds: float, ends_at: float) -> None:
        self._gpu = gpu
        self._ends_at = ends_at
        self.seconds = seconds

    def query(self) -> bool:
        return time.monotonic() >= self._ends_at

    def synchronize(self) -> None:
        self._gpu.block_until(self._ends_at)
