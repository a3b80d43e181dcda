"""The OffloadingSpec that vLLM loads by name, and the connector that adds what a spec is not told."""

import math
from dataclasses import dataclass

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata, KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingSpec
from vllm.v1.kv_offload.config import OffloadingConfig
from vllm.v1.request import Request

from kvgrid.engine.connector.control import Control
from kvgrid.engine.connector.manager import ArenaManager
from kvgrid.engine.connector.options import (
    ADAPTER_FIELD,
    CONTROL_METHOD,
    OPTIONS_FIELD,
    ConnectorOptions,
    KvLayout,
    SlotLayout,
)
from kvgrid.engine.connector.paced_copier import paced_copier
from kvgrid.engine.connector.worker import ArenaWorker
from kvgrid.engine.patches.block_hashes import hash_adapters_by_salt, hash_text_quickly
from kvgrid.engine.patches.model_runner import fence_block_reuse
from kvgrid.engine.patches.scheduler import add_utility_call, look_for_stores_at_chunk_ends
from kvgrid_cache.types.groups import Groups


class ArenaSpec(OffloadingSpec):
    """Makes the connector's two halves: the manager in the scheduler's process, and a worker on each rank."""

    def __init__(self, config: OffloadingConfig) -> None:
        super().__init__(config)
        self._options = ConnectorOptions(*self.extra_config[OPTIONS_FIELD])
        self.layout = SlotLayout(
            block_tokens=self.tokens_per_block[0],
            blocks_per_chunk=self.blocks_per_chunk,
            block_bytes=config.worker_kv_bytes_per_block,
            ranks=config.parallel.world_size,
        )

    def get_manager(self) -> ArenaManager:
        groups = Groups(tuple(group.sliding_window_size_in_chunks for group in self.config.groups))
        return ArenaManager(self._options, self.layout, groups)

    def get_worker(self, kv_caches: CanonicalKVCaches) -> ArenaWorker:
        return ArenaWorker(self._options, self.layout, self.config.parallel.rank, kv_caches, paced_copier())


@dataclass
class _PageFormat(KVConnectorHandshakeMetadata):
    """Tells the scheduler what only a worker knows: above all, how it arranges the bytes within a page."""

    description: list[str]
    slot: SlotLayout
    usable: bool
    """Whether this worker's pages fit a slot, and its model runner waits for stores before it reuses a block."""


class ArenaConnector(OffloadingConnector):
    """vLLM's offloading connector, extended to show kvgrid's manager the requests, the block pool and the layout.

    vLLM makes one in the scheduler's process and one in each worker, and calls each on that process's main thread.
    """

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        extra = vllm_config.kv_transfer_config.kv_connector_extra_config
        options = ConnectorOptions(*extra[OPTIONS_FIELD])
        extra["blocks_per_chunk"] = _blocks_per_chunk(options.chunk_tokens, kv_cache_config)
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
            slot=self.connector_worker.spec.layout,
            usable=is_fenced and self.connector_worker.worker.pages_fit,
        )

    def get_handshake_metadata(self) -> _PageFormat:
        return self._page_format

    # In the scheduler's process.

    def set_xfer_handshake_metadata(self, metadata: dict[int, _PageFormat]) -> None:
        """vLLM calls it once, with each rank's page format, before it makes its block hasher."""
        control = Control(self._manager, self._describe_layout(metadata))
        add_utility_call(CONTROL_METHOD, control.dispatch)
        hash_adapters_by_salt(ADAPTER_FIELD)
        hash_text_quickly()
        look_for_stores_at_chunk_ends(self.scheduler)

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self._manager.hbm.watch(gpu_block_pool)

    def on_new_request(self, request: Request) -> None:
        self._manager.admit(request)
        super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """Also has vLLM keep the windows and states where this prompt parts from others, as after a system prompt."""
        loadable, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        shared = self._manager.shared_tokens(request)
        if loadable is not None and shared > num_computed_tokens + loadable:
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, shared)
        return loadable, is_async

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if not num_external_tokens:
            self._manager.on_running(request.request_id)

    @property
    def _manager(self) -> ArenaManager:
        manager: ArenaManager = self.scheduler.manager
        return manager

    def _describe_layout(self, ranks: dict[int, _PageFormat]) -> KvLayout:
        groups = self._engine_kv_config.kv_cache_groups
        kinds = {group.manager_cls.__name__ for group in groups}
        kinds.update(type(spec).__name__ for group in groups for spec in group.kv_cache_specs.values())
        kv_dtype = self._engine_config.cache_config.cache_dtype
        if kv_dtype == "auto":
            kv_dtype = self._engine_config.model_config.dtype
        return KvLayout(
            regular=self._is_regular(ranks),
            kinds=sorted(kinds),
            slot=list(self._manager.layout),
            windows=list(self._manager.groups.windows),
            layers=[list(group.layer_names) for group in groups],
            kv_dtype=str(kv_dtype).removeprefix("torch."),
            order=str(self._engine_config.cache_config.kv_cache_layout),
            pages=ranks[0].description,
        )

    def _is_regular(self, ranks: dict[int, _PageFormat]) -> bool:
        offloading = self.scheduler.config
        group_count = len(self._engine_kv_config.kv_cache_groups)
        block_sizes = [group.tokens_per_block for group in offloading.kv_group_configs]
        if block_sizes != [offloading.tokens_per_hash] * group_count or offloading.supports_partial_tail:
            return False
        return all(rank.usable and rank.slot == self._manager.layout for rank in ranks.values())


def _blocks_per_chunk(chunk_tokens: int, kv_cache_config: KVCacheConfig) -> int:
    """The fewest blocks that hold a multiple of the configured `chunk_tokens`."""
    groups = kv_cache_config.kv_cache_groups
    if any(is_mamba_group(group) for group in groups):
        return 1  # vLLM hands a recurrent state over as one block, and makes such a model's blocks large
    block_tokens: int = groups[0].block_size
    return math.lcm(chunk_tokens, block_tokens) // block_tokens
