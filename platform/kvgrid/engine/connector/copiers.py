"""Moves pages between the engine's KV cache and the arena: by DMA on a GPU, by memmove on a CPU."""

import ctypes
import logging
from typing import NamedTuple, Protocol

import torch

from kvgrid.engine.connector.copy_plan import PIECE_BYTES, CopyPlan
from kvgrid.engine.patches import cuda
from kvgrid_cache.dram.arena import Arena

_REGISTRATION_PACE = 2.0
"""After each piece, pause for twice the time that it took. Registering holds a driver lock that the engine needs."""
logger = logging.getLogger("vllm.kvgrid")


class Completion(Protocol):
    """Tells the worker's main thread when a batch of copies has ended. A CUDA event is one."""

    def query(self) -> bool:
        """Whether the copies have ended. It does not wait."""

    def synchronize(self) -> None:
        """Waits for the copies."""


class StartedCopy(NamedTuple):
    """What a copier says of a batch of copies that it was given."""

    completion: Completion | None
    """None if there is nothing to wait for."""
    accepted: bool
    """False if some copies will not be made. Others may still be under way."""


class Copier(Protocol):
    """Copies between one kind of device and the arena, for `ArenaWorker`."""

    def pin(self, arena: Arena) -> None:
        """Prepares an arena for copies. The shard link's thread calls it before the first, and may wait minutes."""

    def unpin(self, arena: Arena) -> None:
        """Waits for all copies and undoes `pin`. The shard link's thread calls it, and then unmaps the arena."""

    def copy(self, plan: CopyPlan, load: bool) -> StartedCopy:
        """Starts the copies, on the worker's main thread. The caller keeps `plan` alive until they have ended."""


class CpuCopier:
    """Copies with memmove, and has finished when `copy` returns."""

    def pin(self, arena: Arena) -> None:
        """A CPU reads pageable memory as it is."""

    def unpin(self, arena: Arena) -> None:
        """Nothing was pinned."""

    def copy(self, plan: CopyPlan, load: bool) -> StartedCopy:
        targets = plan.targets(load).tolist()
        sources = plan.sources(load).tolist()
        for target, source, size in zip(targets, sources, plan.sizes.tolist(), strict=True):
            ctypes.memmove(target, source, size)
        return StartedCopy(completion=None, accepted=True)


class CudaCopier:
    """Copies by DMA, on one stream for each direction."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._load_stream = torch.cuda.Stream(device)
        self._store_stream = torch.cuda.Stream(device)
        self._registered: list[int] = []

    def pin(self, arena: Arena) -> None:
        """Registers the whole arena or, if a piece fails, none of it. Unpinned copies are slower, not wrong."""
        with torch.cuda.device(self._device):
            self._registered = cuda.register_host_memory(
                arena.address,
                arena.ref.size,
                piece_bytes=PIECE_BYTES,
                pace=_REGISTRATION_PACE,
                should_stop=arena.is_orphaned,
            )

    def unpin(self, arena: Arena) -> None:
        from vllm.v1.kv_offload.cpu.host_register import host_unregister

        with torch.cuda.device(self._device):
            self._load_stream.synchronize()
            self._store_stream.synchronize()
            while self._registered:
                host_unregister(self._registered.pop())

    def copy(self, plan: CopyPlan, load: bool) -> StartedCopy:
        sources = torch.from_numpy(plan.sources(load))
        targets = torch.from_numpy(plan.targets(load))
        sizes = torch.from_numpy(plan.sizes)
        stream = self._load_stream if load else self._store_stream
        done = torch.cuda.Event()
        accepted = True
        # Both directions wait for compute, which may still be writing or zeroing these blocks.
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            try:
                cuda.copy_batch(sources, targets, sizes, any_source_order=load)
            except RuntimeError:
                logger.exception("A copy between the GPU and the arena failed")
                cuda.clear_device_error()
                accepted = False  # some copies may have started, so the event is still needed
            done.record(stream)
        return StartedCopy(done, accepted)
