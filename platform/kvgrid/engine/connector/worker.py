"""The worker's half of the connector: it copies, and follows the shard from one arena to the next."""

import asyncio
import ctypes
import logging
import threading
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from kvgrid.engine.connector.copiers import Completion, Copier, CpuCopier, CudaCopier
from kvgrid.engine.connector.copy_plan import CopyPlan, plan_copies, split_at_pieces
from kvgrid.engine.connector.options import ConnectorOptions, SlotLayout
from kvgrid_cache.client.link import ShardLink, start_loop_thread
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.types.protocol import ArenaRef

logger = logging.getLogger("vllm.kvgrid")


class _Job(NamedTuple):
    completion: Completion | None
    success: bool
    plan: CopyPlan | None = None
    """Kept alive for the driver."""


class ArenaWorker(OffloadingWorker):
    """A transfer that cannot be made is reported as failed, because refusing one would kill the engine."""

    def __init__(
        self, options: ConnectorOptions, layout: SlotLayout, rank: int, kv_caches: Any, copier: Copier | None = None
    ) -> None:
        self._engine, self._layout, self._rank = options.engine, layout, rank
        self._page_bytes = [
            np.array([page.page_size_bytes for page in group], np.int64) for group in kv_caches.group_data_refs
        ]
        self.pages_fit = all(pages.sum() <= layout.block_bytes for pages in self._page_bytes)
        device = kv_caches.tensors[0].tensor.device
        self._copier = copier or (CpuCopier() if device.type == "cpu" else CudaCopier(device))
        self._jobs: dict[int, _Job] = {}
        self._arena: Arena | None = None
        self._still_pinned: list[Arena] = []
        self._arena_lock = threading.Lock()
        self._tried_mapping = threading.Event()
        link = ShardLink(options.address, options.engine, self._remap)
        self._following = asyncio.run_coroutine_threadsafe(link.run(), start_loop_thread("kvgrid-arena"))
        self._tried_mapping.wait(options.arena_wait_s)

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        return self._submit(job_id, device_ptrs, dst_spec, load=False)

    def submit_load(self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False) -> bool:
        return self._submit(job_id, device_ptrs, src_spec, load=True)

    def get_finished(self) -> list[Any]:
        done = [number for number, job in self._jobs.items() if job.completion is None or job.completion.query()]
        return [TransferResult(number, self._jobs.pop(number).success) for number in done]

    def wait(self, job_ids: set[int]) -> None:
        for number in job_ids & self._jobs.keys():
            if completion := self._jobs[number].completion:
                completion.synchronize()

    def shutdown(self) -> None:
        self.wait(set(self._jobs))
        self._following.cancel()

    def _submit(self, job_id: int, pointers: Any, spec: Any, load: bool) -> bool:
        with self._arena_lock:
            arena = self._arena
            if arena is None or arena.ref.id != spec.places.arena:
                self._jobs[job_id] = _Job(None, success=False)
                return True
            start = arena.address + self._rank * self._layout.rank_bytes
            plan = self._plan(pointers, [start + offset for offset in spec.places.offsets], load)
            plan = split_at_pieces(plan, arena.address)
            self._jobs[job_id] = _Job(*self._copier.copy(plan, load), plan)
        return True

    def _plan(self, pointers: Any, slices: list[int], load: bool) -> CopyPlan:
        """Both the pointers and the slices are ordered by KV group."""
        plans, addresses = [], pointers.ptrs.astype(np.int64)
        for group in iter_pointer_groups(pointers, self._layout.blocks_per_chunk):
            pages = addresses[group.dev_ptr_offset :][: group.n_data_refs * group.group_size]
            own, slices = slices[: group.n_chunks], slices[group.n_chunks :]
            page_bytes, per_chunk = self._page_bytes[group.group_idx], self._layout.blocks_per_chunk
            filled = int(page_bytes.sum()) * per_chunk
            for start in () if load else own:  # a smaller group leaves room, where another tenant's bytes may lie
                ctypes.memset(start + filled, 0, self._layout.rank_bytes - filled)
            plans.append(plan_copies(pages.reshape(group.n_data_refs, -1), page_bytes, own, group.skip, per_chunk))
        return CopyPlan(*map(np.concatenate, zip(*plans, strict=True)))

    def _remap(self, ref: ArenaRef | None) -> None:
        """Runs on the link's thread. A dead shard's arena is let go at once, as its successor needs the memory."""
        with self._arena_lock:
            old, self._arena = self._arena, None
        if old is not None:
            try:
                self._copier.unpin(old)
                old.close()
            except RuntimeError:
                logger.exception("Cannot unpin the old arena, which therefore stays mapped")
                self._still_pinned.append(old)
        try:
            if ref is not None:
                arena = Arena.attach(ref, self._engine)
                try:
                    self._copier.pin(arena)
                except Exception:  # vLLM raises several kinds if it cannot load CUDA's runtime
                    logger.exception("Cannot pin the arena, so copies will be slower")
                self._arena = arena
        except OSError as error:
            logger.warning("Cannot map the shard's arena, so this engine misses until it can: %s", error)
            raise  # ends this connection, and the link tries again
        finally:
            self._tried_mapping.set()
