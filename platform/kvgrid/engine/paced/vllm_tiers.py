"""vLLM's own DRAM and `fs` tiers on the paced engine, charged as kvgrid's tiers are.

Their lookups, eviction and files are vLLM's own. Sizes and rates count the real model's bytes.
"""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any

from vllm.v1.kv_offload.base import (
    CanonicalKVCaches,
    DevicePointers,
    LoadStoreSpec,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.base import JobResult, TransferJob
from vllm.v1.kv_offload.tiering.fs.manager import FileSystemTierManager
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from kvgrid.engine.paced.gpu import Copy, SimulatedGpu
from kvgrid.paced.settings import DEFAULT_DRIVE_RATE, parse_drive_rate
from kvgrid_cache.policy.timeline import Timeline, sleep_until


def _gpu() -> SimulatedGpu:
    if SimulatedGpu.current is None:
        raise ValueError("The paced tiers need a paced model: write one with `kvgrid paced`")
    return SimulatedGpu.current


class PacedTransfers(OffloadingWorker):
    """Stands in for vLLM's CUDA copies. Like kvgrid's paced copier, it takes their time and moves no bytes."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        self._gpu = gpu
        self._copies: dict[int, Copy] = {}
        self._real_bytes: dict[int, int] = {}

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: LoadStoreSpec) -> bool:
        return self._submit(job_id, device_ptrs, load=False)

    def submit_load(
        self, job_id: int, src_spec: LoadStoreSpec, device_ptrs: DevicePointers, expedited: bool = False
    ) -> bool:
        return self._submit(job_id, device_ptrs, load=True)

    def get_finished(self) -> list[TransferResult]:
        done = [job_id for job_id, copy in self._copies.items() if copy.query()]
        return [
            TransferResult(
                job_id,
                success=True,
                transfer_size=self._real_bytes.pop(job_id),
                transfer_time=self._copies.pop(job_id).seconds,
            )
            for job_id in done
        ]

    def wait(self, job_ids: set[int]) -> None:
        for job_id in job_ids & self._copies.keys():
            self._copies[job_id].synchronize()

    def _submit(self, job_id: int, pointers: DevicePointers, load: bool) -> bool:
        tiny_bytes = int(pointers.sizes.sum())
        self._copies[job_id] = self._gpu.copy(tiny_bytes, load)
        self._real_bytes[job_id] = int(tiny_bytes * self._gpu.pace.scale)
        return True


class PacedDramSpec(CPUOffloadingSpec):
    """vLLM's DRAM tier, with a budget that is given in the real model's bytes."""

    def __init__(self, config: OffloadingConfig) -> None:
        extra = dict(config.extra_config)
        extra["cpu_bytes_to_use"] = _gpu().pace.shrink(int(extra.get("cpu_bytes_to_use", 0)))
        super().__init__(dataclasses.replace(config, extra_config=extra))

    def get_worker(self, kv_caches: CanonicalKVCaches) -> PacedTransfers:
        return PacedTransfers(_gpu())


class PacedTieringSpec(PacedDramSpec, TieringOffloadingSpec):
    """vLLM's DRAM tier with `secondary_tiers` behind it."""


class PacedFileTier(FileSystemTierManager):
    """vLLM's `fs` tier. A load ends once the real read and the simulated drive's have both ended."""

    def __init__(self, *args: Any, drive_rate: int | str = DEFAULT_DRIVE_RATE, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._chunk_s = self._block_size * _gpu().pace.scale / parse_drive_rate(drive_rate)
        self._drive = Timeline()
        self._ends_at: dict[int, float] = {}
        self._held: list[JobResult] = []
        """Loads whose real read has ended, and whose simulated read has not."""

    def submit_load(self, job_metadata: TransferJob) -> None:
        self._ends_at[job_metadata.job_id] = self._drive.reserve(len(job_metadata.keys) * self._chunk_s)
        super().submit_load(job_metadata)

    def get_finished_jobs(self) -> Iterable[JobResult]:
        results = [*self._held, *super().get_finished_jobs()]
        now = time.monotonic()
        self._ends_at = {job_id: moment for job_id, moment in self._ends_at.items() if moment > now}
        self._held = [result for result in results if result.job_id in self._ends_at]
        return [result for result in results if result.job_id not in self._ends_at]

    def drain_jobs(self) -> None:
        super().drain_jobs()
        sleep_until(self._drive.free_at)
