"""kvgrid's copies between the arena and a simulated GPU."""

from kvgrid.engine.connector.copiers import CpuCopier, StartedCopy
from kvgrid.engine.connector.copy_plan import CopyPlan
from kvgrid.engine.paced.gpu import SimulatedGpu


class PacedCopier(CpuCopier):
    """Takes a copy's time and moves no bytes: the paced model computes no KV, and DMA costs the CPU nothing."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        self._gpu = gpu

    def copy(self, plan: CopyPlan, load: bool) -> StartedCopy:
        tiny_bytes = int(plan.sizes.sum())
        return StartedCopy(self._gpu.copy(tiny_bytes, load), accepted=True)


def paced_copier() -> PacedCopier | None:
    """None in an engine that is not paced."""
    return PacedCopier(SimulatedGpu.current) if SimulatedGpu.current else None
