"""Moves pages between the engine's KV cache and the arena: by DMA on a GPU, by memmove on a CPU."""

import ctypes
import logging
from typing import Any, Protocol

import torch

from kvgrid.engine.connector.copy_plan import CopyPlan
from kvgrid_cache.arena import Arena

logger = logging.getLogger("vllm.kvgrid")


class Completion(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Copier(Protocol):
    def pin(self, arena: Arena) -> None: ...

    def unpin(self, arena: Arena) -> None: ...

    def copy(self, plan: CopyPlan, load: bool) -> tuple[Completion | None, bool]:
        """Starts the copies. Returns what to wait for, if anything, and whether all were accepted."""


class CpuCopier:
    def pin(self, arena: Arena) -> None:
        """A CPU reads pageable memory as it is."""

    def unpin(self, arena: Arena) -> None:
        """Nothing was pinned."""

    def copy(self, plan: CopyPlan, load: bool) -> tuple[None, bool]:
        targets, sources = (plan.device, plan.host) if load else (plan.host, plan.device)
        for target, source, size in zip(targets.tolist(), sources.tolist(), plan.sizes.tolist(), strict=True):
            ctypes.memmove(target, source, size)
        return None, True


class CudaCopier:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._streams = {load: torch.cuda.Stream(device) for load in (True, False)}
        self._pinned = False

    def pin(self, arena: Arena) -> None:
        from vllm.v1.kv_offload.cpu.host_register import host_register

        with torch.cuda.device(self._device):
            self._pinned = host_register(arena.address, arena.ref.size)  # unpinned copies are slower, not wrong

    def unpin(self, arena: Arena) -> None:
        from vllm.v1.kv_offload.cpu.host_register import host_unregister

        with torch.cuda.device(self._device):
            for stream in self._streams.values():
                stream.synchronize()
            if self._pinned:
                host_unregister(arena.address)

    def copy(self, plan: CopyPlan, load: bool) -> tuple[Completion, bool]:
        from vllm._custom_ops import swap_blocks_batch
        from vllm.v1.kv_offload.cpu.gpu_worker import _clear_pending_device_error

        targets, sources = (plan.device, plan.host) if load else (plan.host, plan.device)
        stream, done, accepted = self._streams[load], torch.cuda.Event(), True
        # Both directions wait for compute, which may still be writing or zeroing these blocks.
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            try:
                swap_blocks_batch(*map(torch.from_numpy, (sources, targets, plan.sizes)), is_src_access_order_any=load)
            except RuntimeError:
                logger.exception("A copy between the GPU and the arena failed")
                _clear_pending_device_error()  # or the model's next kernel would raise it
                accepted = False  # some copies may have started, so the event is still needed
            done.record(stream)
        return done, accepted
