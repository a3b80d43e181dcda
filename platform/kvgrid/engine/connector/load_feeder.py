"""Gives the workers each of vLLM's loads as several jobs, one for each piece that the shard has leased.

vLLM allocates all blocks of a hit at once, makes one job to fill them, and never looks the request up again. That job
stays in the scheduler's process. The workers get the pieces, and vLLM hears of its job when the last piece has ended.
"""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata, TransferJob
from vllm.v1.kv_offload.base import GPULoadStoreSpec, LoadStoreSpec
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvgrid.engine.patches.scheduler import count_as_loaded
from kvgrid_cache.client.params import Places, Shape
from kvgrid_cache.client.restore import Copy, Restore
from kvgrid_cache.types.rates import Meter


@dataclass
class ArenaPlaces(LoadStoreSpec):
    """Tells the workers which slots a load reads or a store fills."""

    places: Places


@dataclass
class PlannedLoad(LoadStoreSpec):
    """The source of one of vLLM's load jobs. No worker sees it."""

    request: Request
    positions: list[int]
    """In the order of the job's blocks: by KV group, and then by token."""
    restore: Restore | None
    """None if the load has failed already."""


class _Blocks(NamedTuple):
    """The blocks that one chunk fills."""

    order: int
    """The chunk's place within the whole load."""
    kv_group: int
    first_index: int
    """Among all of the request's blocks in that KV group."""
    ids: list[int]


class _Load(NamedTuple):
    """One of vLLM's jobs."""

    source: PlannedLoad
    kv_groups: int
    blocks: dict[int, _Blocks]
    """By position."""


@dataclass(slots=True)
class _Piece:
    """One of the workers' jobs."""

    job_id: int
    restore: Restore
    copy: Copy
    timer: ExitStack = field(default_factory=ExitStack)
    has_failed: bool = False


class LoadFeeder:
    """Stands between vLLM's scheduler and the workers, on the scheduler's thread. Callers hold the session's lock."""

    def __init__(self, shape: Shape, blocks_per_chunk: int, workers: int, meter: Meter) -> None:
        self._shape = shape
        self._blocks_per_chunk = blocks_per_chunk
        self._workers = workers
        self._meter = meter
        self._loads: dict[int, _Load] = {}
        """By vLLM's job id."""
        self._pieces: dict[str, _Piece] = {}
        """By the name that stands in for a request id. vLLM reports a name once every worker has."""
        self._piece_ids = itertools.count(-1, -1)
        """vLLM's own ids count upwards from 0."""

    def __len__(self) -> int:
        return len(self._loads)

    def feed(self, new_jobs: dict[int, TransferJob]) -> dict[int, TransferJob]:
        """Takes the load jobs that vLLM has made in this step, and returns those for the workers."""
        for job_id, job in new_jobs.items():
            blocks = _blocks_by_position(job.src_spec.positions, job.dst_spec, self._blocks_per_chunk)
            self._loads[job_id] = _Load(job.src_spec, len(job.dst_spec.group_sizes), blocks)
        jobs = {}
        for job_id, load in self._loads.items():
            restore = load.source.restore
            if restore is None:
                continue
            for copy in restore.next_copies(loads=len(self._loads)):
                piece = _Piece(next(self._piece_ids), restore, copy)
                piece.timer.enter_context(self._meter.transfer(len(copy.positions) * self._shape.chunk_bytes))
                name = f"{load.source.request.request_id}\0{job_id}\0{piece.job_id}"
                self._pieces[name] = piece
                jobs[piece.job_id] = _job_for(name, copy, load)
        return jobs

    def translate(self, reports: KVConnectorOutput) -> None:
        """Takes the pieces out of what the workers have reported, and puts in the loads that have ended."""
        jobs = reports.kv_connector_worker_meta or OffloadingWorkerMetadata()
        for piece in self._pieces.values():
            piece.has_failed |= piece.job_id in jobs.failed_jobs
        for name in reports.finished_recving or ():
            piece = self._pieces.pop(name)
            piece.timer.close()
            piece.restore.end_copy(piece.copy, success=not piece.has_failed)
        jobs.completed_jobs = {job_id: count for job_id, count in jobs.completed_jobs.items() if job_id >= 0}
        reports.kv_connector_worker_meta = jobs
        reports.finished_recving = set()
        reports.failed_recving = set()

        for job_id, load in list(self._loads.items()):
            if load.source.restore is None or load.source.restore.has_ended:
                del self._loads[job_id]
                jobs.completed_jobs[job_id] = self._workers
                reports.finished_recving.add(load.source.request.request_id)
                self._report_what_is_missing(load, reports)

    def _report_what_is_missing(self, load: _Load, reports: KVConnectorOutput) -> None:
        """vLLM keeps the blocks before the first invalid one, but only if the model has one KV group."""
        request = load.source.request
        restore = load.source.restore
        if request.is_finished() or (restore is not None and restore.first_missing is None):
            return
        first_missing = restore.first_missing if restore else None
        if first_missing is None or first_missing == load.source.positions[0] or not self._shape.groups.is_single:
            reports.failed_recving.add(request.request_id)
            return
        reports.invalid_block_ids = reports.invalid_block_ids | set(load.blocks[first_missing].ids)
        count_as_loaded(request, first_missing * self._shape.chunk_tokens)


def _blocks_by_position(
    positions: Sequence[int], target: GPULoadStoreSpec, blocks_per_chunk: int
) -> dict[int, _Blocks]:
    """A KV group's blocks may begin and end within a chunk."""
    chunks: list[_Blocks] = []
    later_ids = target.block_ids.tolist()
    for kv_group, (size, first_index) in enumerate(zip(target.group_sizes, target.block_indices, strict=True)):
        ids = later_ids[:size]
        later_ids = later_ids[size:]
        skipped = first_index % blocks_per_chunk
        for chunk_end in range(blocks_per_chunk - skipped, size + blocks_per_chunk, blocks_per_chunk) if size else ():
            start = max(0, chunk_end - blocks_per_chunk)
            chunks.append(_Blocks(len(chunks), kv_group, first_index + start, ids[start:chunk_end]))
    return dict(zip(positions, chunks, strict=False))


def _job_for(name: str, copy: Copy, load: _Load) -> TransferJob:
    """A piece's chunks are consecutive in each KV group, as a job's must be."""
    chunks = sorted(zip((load.blocks[position] for position in copy.positions), copy.places.offsets, strict=True))
    block_ids: list[int] = []
    group_sizes = [0] * load.kv_groups
    first_indices = [0] * load.kv_groups
    for blocks, _ in chunks:
        if not group_sizes[blocks.kv_group]:
            first_indices[blocks.kv_group] = blocks.first_index
        group_sizes[blocks.kv_group] += len(blocks.ids)
        block_ids += blocks.ids
    source = ArenaPlaces(Places(copy.places.arena, [offset for _, offset in chunks]))
    return TransferJob(name, source, GPULoadStoreSpec(block_ids, group_sizes, first_indices))
