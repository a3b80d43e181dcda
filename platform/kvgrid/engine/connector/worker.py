"""The worker's half of the connector: it copies, and follows the shard from one arena to the next."""

import asyncio
import ctypes
import logging
import threading
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from vllm.v1.kv_offload.base import CanonicalKVCaches, DevicePointers, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from kvgrid.engine.connector.copiers import Completion, Copier, CpuCopier, CudaCopier
from kvgrid.engine.connector.copy_plan import CopyPlan, join_plans, plan_copies, split_at_pieces
from kvgrid.engine.connector.options import ConnectorOptions, SlotPart
from kvgrid_cache.client.link import ShardLink, start_loop_thread
from kvgrid_cache.client.params import Places
from kvgrid_cache.client.spanned_link import part_engine, place_on
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.types.protocol import ArenaRef

if TYPE_CHECKING:
    from kvgrid.engine.connector.load_feeder import ArenaPlaces

logger = logging.getLogger("vllm.kvgrid")


class _Job(NamedTuple):
    """One load or store, from its submission until vLLM collects its result."""

    completion: Completion | None
    success: bool
    plan: CopyPlan | None = None
    """Held here because the driver may read it until the copies have ended."""


class ArenaWorker(OffloadingWorker):
    """Copies one rank's KV between the engine's blocks and the arena's slots.

    vLLM calls the public methods on the worker's main thread. The shard link's thread maps and unmaps arenas. The
    scheduler keeps the slots leased during a copy, so nothing here releases one.

    A transfer that cannot be made is reported as failed, because refusing one would kill the engine.
    """

    def __init__(
        self,
        options: ConnectorOptions,
        blocks_per_chunk: int,
        part: SlotPart,
        kv_caches: CanonicalKVCaches,
        copier: Copier | None = None,
        node: int | None = None,
    ) -> None:
        """`node` says which of its scheduler's nodes this worker is on. It is None if there is only one."""
        self._node = node
        self._engine = part_engine(options.engine, node or 0)
        self._blocks_per_chunk = blocks_per_chunk
        self.part = part
        self._page_bytes = [
            np.array([page.page_size_bytes for page in group], np.int64) for group in kv_caches.group_data_refs
        ]
        """By KV group, each layer's page size. A pipeline stage may have no layer of a group."""
        self.pages_fit = all(pages.sum() * blocks_per_chunk <= part.size for pages in self._page_bytes)
        if copier is None:
            device = kv_caches.tensors[0].tensor.device
            copier = CpuCopier() if device.type == "cpu" else CudaCopier(device)
        self._copier = copier
        self._jobs: dict[int, _Job] = {}
        self._arena: Arena | None = None
        self._arena_lock = threading.Lock()
        self._still_pinned: list[Arena] = []
        self._tried_mapping = threading.Event()
        link = ShardLink(options.address, self._engine, self._remap)
        self._link_task = asyncio.run_coroutine_threadsafe(link.run(), start_loop_thread("kvgrid-arena"))
        self._tried_mapping.wait(options.arena_wait_s)

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: "ArenaPlaces") -> bool:
        self._jobs[job_id] = self._start(device_ptrs, dst_spec, load=False)
        return True

    def submit_load(
        self, job_id: int, src_spec: "ArenaPlaces", device_ptrs: DevicePointers, expedited: bool = False
    ) -> bool:
        self._jobs[job_id] = self._start(device_ptrs, src_spec, load=True)
        return True

    def get_finished(self) -> list[TransferResult]:
        done = [job_id for job_id, job in self._jobs.items() if job.completion is None or job.completion.query()]
        return [TransferResult(job_id, self._jobs.pop(job_id).success) for job_id in done]

    def wait(self, job_ids: set[int]) -> None:
        for job_id in job_ids & self._jobs.keys():
            completion = self._jobs[job_id].completion
            if completion is not None:
                completion.synchronize()

    def shutdown(self) -> None:
        self.wait(set(self._jobs))
        self._link_task.cancel()

    def _start(self, pointers: DevicePointers, spec: "ArenaPlaces", load: bool) -> _Job:
        with self._arena_lock:
            arena = self._arena
            offsets = None if arena is None else self._offsets_in(arena.ref.id, spec.places)
            if arena is None or offsets is None:
                return _Job(completion=None, success=False)
            part_start = arena.address + self.part.start
            slices = [part_start + offset for offset in offsets]
            plans = self._plan(pointers, slices, load)
            if not plans:
                return _Job(completion=None, success=True)
            plan = split_at_pieces(join_plans(plans), arena.address)
            completion, accepted = self._copier.copy(plan, load)
            return _Job(completion, accepted, plan)

    def _offsets_in(self, arena: int, places: Places) -> list[int] | None:
        """None unless all the slots lie in this arena."""
        if self._node is None:
            return cast(list[int], places.offsets) if places.arena == arena else None
        own_places = [place_on(self._node, offset) for offset in places.offsets]
        if {slot_arena for slot_arena, _ in own_places} != {arena}:
            return None
        return [offset for _, offset in own_places]

    def _plan(self, pointers: DevicePointers, slices: list[int], load: bool) -> list[CopyPlan]:
        """`slices` has the address of this rank's part of each slot. It is ordered by KV group, as the pointers are."""
        blocks_per_chunk = self._blocks_per_chunk
        addresses = pointers.ptrs.astype(np.int64)
        plans = []
        for group in iter_pointer_groups(pointers, blocks_per_chunk):
            page_bytes = self._page_bytes[group.group_idx]
            group_slices = slices[: group.n_chunks]
            slices = slices[group.n_chunks :]
            if not load:
                self._zero_padding(group_slices, used_bytes=int(page_bytes.sum()) * blocks_per_chunk)
            if group.n_data_refs:
                page_count = group.n_data_refs * group.group_size
                pages = addresses[group.dev_ptr_offset :][:page_count].reshape(group.n_data_refs, -1)
                plans.append(plan_copies(pages, page_bytes, group_slices, group.skip, blocks_per_chunk))
        return plans

    def _zero_padding(self, slices: list[int], used_bytes: int) -> None:
        """A smaller KV group does not fill its slot, and another tenant's bytes may lie in the rest."""
        for start in slices:
            ctypes.memset(start + used_bytes, 0, self.part.size - used_bytes)

    def _remap(self, ref: ArenaRef | None) -> None:
        """Runs on the link's thread. A dead shard's arena is unmapped at once, as the next shard needs the memory."""
        self._unmap()
        try:
            if ref is not None:
                self._map(ref)
        except OSError as error:
            logger.warning("Cannot map the shard's arena, so this engine misses until it can: %s", error)
            raise  # ends this connection, and the link tries again
        finally:
            self._tried_mapping.set()

    def _map(self, ref: ArenaRef) -> None:
        arena = Arena.attach(ref, self._engine)
        try:
            self._copier.pin(arena)
        except Exception:  # vLLM raises several kinds if it cannot load CUDA's runtime
            logger.exception("Cannot pin the arena, so copies will be slower")
        self._arena = arena

    def _unmap(self) -> None:
        with self._arena_lock:
            arena = self._arena
            self._arena = None
        if arena is None:
            return
        try:
            self._copier.unpin(arena)
            arena.close()
        except RuntimeError:
            logger.exception("Cannot unpin the old arena, which therefore stays mapped")
            self._still_pinned.append(arena)
