"""Moves pages between the engine's KV cache and the arena: by DMA on a GPU, by memmove on a CPU."""

import ctypes
import logging
from types import SimpleNamespace
from typing import Any, Protocol

import torch

from kvgrid.engine.connector.copy_plan import PIECE_BYTES, CopyPlan
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.types.chunk import PAGE_BYTES

_REGISTRATION_PACE = 2.0
"""After each piece, pause for twice the time that it took. Registering holds a driver lock that the engine needs."""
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


def _as_offload_region(arena: Arena) -> Any:
    """The arena in the shape that vLLM's `pin_mmap_region` takes, with one row for each piece."""
    return SimpleNamespace(
        rank=0,  # it shows only in the log
        _base=SimpleNamespace(data_ptr=lambda: arena.address),
        total_size_bytes=arena.ref.size,
        _row_stride=PIECE_BYTES,
        cpu_page_size=PIECE_BYTES,
        page_size=PAGE_BYTES,
        pinned_addresses=[],
        is_pinned=False,
    )


class CudaCopier:
    """Copies by DMA, on one stream for each direction. `pin` and `unpin` run on one thread, beside the engine's."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._streams = {load: torch.cuda.Stream(device) for load in (True, False)}
        self._registered: list[int] = []

    def pin(self, arena: Arena) -> None:
        """Registers the whole arena or, if a piece fails, none of it. Unpinned copies are slower, not wrong."""
        from vllm.platforms import current_platform
        from vllm.v1.kv_offload.cpu.gpu_worker import _relax_stream_capture, pin_mmap_region

        region = _as_offload_region(arena)
        with torch.cuda.device(self._device):
            if current_platform.is_cuda():
                _relax_stream_capture()  # or this thread's calls would break a CUDA graph that the engine is capturing
            pin_mmap_region(region, should_stop=arena.is_orphaned, max_chunk_bytes=PIECE_BYTES, pace=_REGISTRATION_PACE)
        self._registered = region.pinned_addresses

    def unpin(self, arena: Arena) -> None:
        from vllm.v1.kv_offload.cpu.host_register import host_unregister

        with torch.cuda.device(self._device):
            for stream in self._streams.values():
                stream.synchronize()
            while self._registered:
                host_unregister(self._registered.pop())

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
