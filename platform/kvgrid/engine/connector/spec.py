"""The OffloadingSpec that vLLM loads by name, and the connector that adds what a spec is not told."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata, KVConnectorRole
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingSpec
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.request import Request

from kvgrid.engine.connector.control import Control
from kvgrid.engine.connector.manager import ArenaManager
from kvgrid.engine.connector.node_parts import NodeParts
from kvgrid.engine.connector.options import (
    ADAPTER_FIELD,
    CONTROL_METHOD,
    OPTIONS_FIELD,
    ConnectorOptions,
    KvLayout,
    SlotLayout,
    SlotPart,
    StageLayout,
)
from kvgrid.engine.connector.paced_copier import paced_copier
from kvgrid.engine.connector.pipelined import PipelinedConnector
from kvgrid.engine.connector.subgroups import Subgroups
from kvgrid.engine.connector.worker import ArenaWorker
from kvgrid.engine.patches.block_hashes import hash_adapters_by_salt, hash_text_quickly
from kvgrid.engine.patches.model_runner import fence_block_reuse
from kvgrid.engine.patches.scheduler import add_utility_call, store_windows_at_chunk_ends

_STAGE_BYTES_FIELD = "kvgrid_stage_block_bytes"
"""The member of `kv_connector_extra_config` in which the connector tells its spec each pipeline stage's block size."""


class ArenaSpec(OffloadingSpec):
    """Makes the connector's two halves: the manager in the scheduler's process, and a worker on each rank."""

    def __init__(self, config: OffloadingConfig) -> None:
        super().__init__(config)
        options = ConnectorOptions(*self.extra_config[OPTIONS_FIELD])
        self._options = options._replace(engine=options.engine + config.parallel.data_parallel_index)
        self.replicated_layout = config.replicated_layout  # vLLM then gives stores to each node's first rank alone
        stage_block_bytes = self.extra_config[_STAGE_BYTES_FIELD] or [config.worker_kv_bytes_per_block]
        self.layout = SlotLayout(
            block_tokens=self.tokens_per_hash,
            blocks_per_chunk=self.blocks_per_chunk,
            block_bytes=sum(stage_block_bytes),
            ranks=config.parallel.world_size // len(stage_block_bytes),
            hashes_per_block=math.lcm(*self.tokens_per_block) // self.tokens_per_hash,
            shared_by=config.parallel.tp_size if self.replicated_layout else 1,
        )
        self.node_parts = NodeParts(self.layout, stage_block_bytes, config.parallel.local_world_size)

    def get_manager(self) -> ArenaManager:
        return ArenaManager(self._options, self.node_parts, Subgroups(self.config.groups, self.layout))

    def get_worker(self, kv_caches: CanonicalKVCaches) -> ArenaWorker:
        worker = self.config.parallel.rank
        part = self.node_parts.part(worker)
        node = self.node_parts.node_of(worker) if self.node_parts.nodes > 1 else None
        return ArenaWorker(self._options, self.blocks_per_chunk, part, kv_caches, paced_copier(), node)


@dataclass
class _PageFormat(KVConnectorHandshakeMetadata):
    """Tells the scheduler what only a worker knows: above all, how it arranges the bytes within a page."""

    description: list[str]
    layers: list[list[str]]
    """The names of this worker's layers, by KV group."""
    slot: SlotLayout
    part: SlotPart
    usable: bool
    """Whether this worker's pages fit a slot, and its model runner waits for stores before it reuses a block."""


class ArenaConnector(PipelinedConnector):
    """vLLM's offloading connector, extended to show kvgrid's manager the requests, the block pool and the layout.

    vLLM makes one in the scheduler's process and one in each worker, and calls each on that process's main thread.
    """

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        extra = vllm_config.kv_transfer_config.kv_connector_extra_config
        options = ConnectorOptions(*extra[OPTIONS_FIELD])
        extra["blocks_per_chunk"] = _blocks_per_chunk(options.chunk_tokens, kv_cache_config)
        extra[_STAGE_BYTES_FIELD] = _stage_block_bytes(kv_cache_config)
        super().__init__(vllm_config, role, kv_cache_config)
        self._engine_config = vllm_config
        self._engine_kv_config = kv_cache_config

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        super().register_kv_caches(kv_caches)
        backends = {backend.get_name() for backend in get_current_attn_backends(self._engine_config)}
        pages = {f"{tuple(pages.shape[1:])} {pages.stride()[1:]} {pages.dtype}" for pages in kv_caches.values()}
        is_fenced = fence_block_reuse(self.handle_preemptions)
        self._page_format = _PageFormat(
            description=sorted(backends | pages),
            layers=[list(group.layer_names) for group in self._engine_kv_config.kv_cache_groups],
            slot=self.connector_worker.spec.layout,
            part=self.connector_worker.worker.part,
            usable=is_fenced and self.connector_worker.worker.pages_fit,
        )

    def get_handshake_metadata(self) -> _PageFormat:
        return self._page_format

    # In the scheduler's process.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], _PageFormat]) -> None:
        """vLLM calls it once, before it makes its block hasher, with each worker's page format by stage and rank."""
        layout = self._describe_layout(metadata)
        control = Control(self._manager, layout)
        add_utility_call(CONTROL_METHOD, control.dispatch)
        hash_adapters_by_salt(ADAPTER_FIELD)
        hash_text_quickly()
        self.start_pipeline(self._engine_config.scheduler_config.get_scheduler_cls())
        if layout["regular"]:
            store_windows_at_chunk_ends(self.scheduler, self._manager.layout.chunk_tokens)

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self._manager.hbm.watch(gpu_block_pool)

    def on_new_request(self, request: Request) -> None:
        self._manager.admit(request)
        super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """Also has vLLM keep the windows and states where this prompt parts from others, as after a system prompt."""
        loadable, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if loadable and (num_computed_tokens + loadable) % self._manager.layout.chunk_tokens:
            # A window's slot may hold only the blocks that a hit to the end of its depth needs.
            loadable = 0
            is_async = False
        shared = self._manager.shared_tokens(request)
        if loadable is not None and shared > num_computed_tokens + loadable:
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, shared)
        return loadable, is_async

    def _describe_layout(self, workers: dict[tuple[int, int], _PageFormat]) -> KvLayout:
        groups = self._engine_kv_config.kv_cache_groups
        kinds = {group.manager_cls.__name__ for group in groups}
        kinds.update(type(spec).__name__ for group in groups for spec in group.distinct_specs)
        kv_dtype = self._engine_config.cache_config.cache_dtype
        if kv_dtype == "auto":
            kv_dtype = self._engine_config.model_config.dtype
        slot = self._manager.layout
        stages = [
            StageLayout(
                block_bytes=worker.part.size // slot.blocks_per_chunk, layers=worker.layers, pages=worker.description
            )
            for (_, rank), worker in sorted(workers.items())
            if rank == 0
        ]
        layout = KvLayout(
            regular=self._offers_whole_blocks() and self._fill_each_slot(workers),
            kinds=sorted(kinds),
            slot=slot.as_list(),
            windows=list(self._manager.groups.windows),
            layers=[[name for stage in stages for name in stage["layers"][group]] for group in range(len(groups))],
            kv_dtype=str(kv_dtype).removeprefix("torch."),
            order=str(self._engine_config.cache_config.kv_cache_layout),
            pages=sorted({page for stage in stages for page in stage["pages"]}),
        )
        if len(stages) > 1:
            layout["stages"] = stages
        if sizes := self._manager.node_parts.sizes:
            layout["parts"] = sizes
        return layout

    def _offers_whole_blocks(self) -> bool:
        offloading = self.scheduler.config
        groups = self._engine_kv_config.kv_cache_groups
        if len(offloading.kv_group_configs) < len(groups) or offloading.supports_partial_tail:
            return False
        # vLLM hands a recurrent state over at the ends of its own blocks, and only once.
        return self._manager.layout.hashes_per_block == 1 or not any(is_mamba_group(group) for group in groups)

    def _fill_each_slot(self, workers: dict[tuple[int, int], _PageFormat]) -> bool:
        """Whether all workers agree on the slot, and the parts of each node's workers cover its slot exactly."""
        node_parts = self._manager.node_parts
        slot = node_parts.layout
        parts_by_node: list[list[SlotPart]] = [[] for _ in range(node_parts.nodes)]
        for (stage, rank), worker in workers.items():
            if not worker.usable or worker.slot != slot:
                return False
            # The layout describes each stage's first rank, and another node's GPUs may be of another kind.
            if node_parts.nodes > 1 and worker.description != workers[stage, 0].description:
                return False
            parts_by_node[node_parts.node_of(stage * slot.ranks + rank)].append(worker.part)
        sizes = node_parts.sizes or [slot.chunk_bytes] * node_parts.nodes
        copies = slot.shared_by // node_parts.nodes or 1
        return all(_cover(parts, size, copies) for parts, size in zip(parts_by_node, sizes, strict=True))


def _cover(parts: Collection[SlotPart], size: int, copies: int) -> bool:
    """Whether `parts` fill `size` bytes with no gap and no overlap, if each is given `copies` times."""
    distinct_parts = set(parts)
    covered_bytes = 0
    for part in sorted(distinct_parts):
        if part.start != covered_bytes:
            return False
        covered_bytes += part.size
    return covered_bytes == size and len(distinct_parts) * copies == len(parts)


def _blocks_per_chunk(chunk_tokens: int, kv_cache_config: KVCacheConfig) -> int:
    """The fewest blocks with which a depth holds a multiple of the configured `chunk_tokens`."""
    if any(is_mamba_group(group) for group in kv_cache_config.kv_cache_groups):
        return 1  # vLLM hands a recurrent state over as one block, and makes such a model's blocks large
    block_tokens = math.lcm(*(group.block_size for group in kv_cache_config.prefix_cacheable_groups))
    return math.lcm(chunk_tokens, block_tokens) // block_tokens


def _stage_block_bytes(kv_cache_config: KVCacheConfig) -> list[int]:
    """Empty without pipeline parallelism. vLLM tells a spec only of one stage's block, and stages differ."""
    stages = kv_cache_config.pipeline_stages
    return [stage.bytes_per_block for stage in stages] if len(stages) > 1 else []
